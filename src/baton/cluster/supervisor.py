"""Runs a router in this process, and restarts its workers when they exit, whether they are local or on Ray."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Protocol

from baton.cluster.keys import KeyedWorkerHandle
from baton.cluster.launch import LaunchFlags
from baton.config import Role, RouterSettings
from baton.errors import RequestError, SetupError
from baton.router.app import routing
from baton.router.fleet.desired_state import DesiredState
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.worker_handle import WorkerHandle
from baton.router.proxy.inference import InferenceRoutes
from baton.runtime import net

logger = logging.getLogger(__name__)

_START_TIMEOUT_S = 1800.0
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 30.0
_BACKOFF_RESET_S = 30.0  # a worker that has run this long restarts with the first back-off again


class SupervisedWorker(Protocol):
    role: Role
    url: str  # may change with each start

    async def start(self, flags: Sequence[str]) -> None:
        """Start or restart the worker. Raise `SetupError` if no node has room for it."""

    async def ended(self) -> str:
        """Wait for the worker to exit, and return the reason."""

    async def stop(self) -> None: ...


async def run_deployment(
    workers: Sequence[SupervisedWorker],
    launches: Sequence[LaunchFlags],
    settings: RouterSettings,
    sock: socket.socket,
    on_ready: Callable[[], None],
    terminated: asyncio.Event,
    worker_key: str | None = None,
) -> None:
    """Serve until cancelled, or until `terminated` is set and the requests in flight have drained."""
    tasks: list[asyncio.Task[object]] = []
    try:
        for worker, launch in zip(workers, launches, strict=True):
            await worker.start(launch.first_flags())
        handles = [
            KeyedWorkerHandle(worker.url, worker.role, worker_key)
            if worker_key
            else WorkerHandle(worker.url, worker.role)
            for worker in workers
        ]
        fleet = Fleet(handles, settings.routing)
        async with routing(fleet, settings, sock) as inference:
            tasks = [asyncio.create_task(_supervise(workers, launches, fleet, inference, on_ready))]
            tasks.append(asyncio.create_task(terminated.wait()))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not terminated.is_set():
                tasks[0].result()
            # A service manager signals the workers too. They then drain and exit, and must not be restarted.
            tasks[0].cancel()
            for handle in fleet.workers:
                handle.is_quiet = True
            await inference.drain.finish(settings.drain_timeout_s)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in workers))


async def _supervise(
    workers: Sequence[SupervisedWorker],
    launches: Sequence[LaunchFlags],
    fleet: Fleet,
    inference: InferenceRoutes,
    on_ready: Callable[[], None],
) -> None:
    handles = list(fleet.workers)
    endings = [asyncio.create_task(worker.ended()) for worker in workers]
    check = asyncio.create_task(_check_serving(fleet, inference))
    try:
        first, _ = await asyncio.wait([check, *endings], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in (check, *endings):
            task.cancel()
        await asyncio.gather(check, *endings, return_exceptions=True)
    if ended := [ending for ending in endings if ending in first]:
        raise SetupError(ended[0].result())  # a failed first start would only fail again
    check.result()
    on_ready()
    await asyncio.gather(*map(partial(_restart_on_exit, fleet.desired), workers, launches, handles))


async def _check_serving(fleet: Fleet, inference: InferenceRoutes) -> None:
    handles = list(fleet.workers)
    try:
        async with asyncio.timeout(_START_TIMEOUT_S):
            await fleet.changed.wait_until(lambda: all(handle.is_up for handle in handles))
            await inference.make_one_token(must_split=any(handle.role == "decode" for handle in handles))
    except RequestError as error:
        raise SetupError(error.message) from None
    except TimeoutError:
        raise SetupError(f"the workers were not ready in {_START_TIMEOUT_S:.0f} s; try `baton serve` alone") from None


async def _restart_on_exit(
    desired: DesiredState, worker: SupervisedWorker, launch: LaunchFlags, handle: WorkerHandle
) -> NoReturn:
    backoff_s, is_running, earlier_instance = _FIRST_BACKOFF_S, True, ""
    while True:
        has_failed_to_start = False
        if is_running:
            started_s = time.monotonic()
            reason = await worker.ended()
            handle.is_restarting = True
            handle.mark_down("it is being restarted")
            has_failed_to_start = handle.info.instance_id == earlier_instance
            earlier_instance = handle.info.instance_id
            if time.monotonic() - started_s > _BACKOFF_RESET_S:
                backoff_s = _FIRST_BACKOFF_S
        logger.error("%s; restarting it in %.1f s", reason, backoff_s)
        await asyncio.sleep(backoff_s)
        backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
        worker.role = handle.given_role = handle.role  # /set_role may have changed it
        try:
            await worker.start(launch.restart_flags(handle, desired, has_failed_to_start))
        except SetupError as error:
            is_running, reason = False, str(error)
        else:
            is_running, handle.url, handle.host = True, worker.url, net.host_of(worker.url)
