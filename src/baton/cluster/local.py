"""A router in this process, and its workers beside it on this host."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence

from baton.cluster.process import WorkerProcess
from baton.config import Role
from baton.errors import RequestError, SetupError
from baton.router.app import RouterSettings, routing
from baton.router.fleet import Fleet
from baton.router.inference import Inference
from baton.router.member import Member

logger = logging.getLogger(__name__)

_POLL_S = 0.01
_START_TIMEOUT_S = 1800.0


async def run_deployment(
    workers: Sequence[tuple[Role, Sequence[str]]],
    settings: RouterSettings,
    sock: socket.socket,
    on_ready: Callable[[], None],
) -> None:
    """Serve until cancelled, or until no worker is left. Each worker is given as its role and its flags."""
    processes: list[WorkerProcess] = []
    try:
        for role, flags in workers:
            processes.append(await WorkerProcess.start(role, flags))
        fleet = Fleet([Member(process.url, process.role) for process in processes], settings.routing)
        async with routing(fleet, settings, sock) as inference:
            await _supervise(processes, fleet, inference, on_ready)
    finally:
        await asyncio.gather(*(process.stop() for process in processes))


async def _supervise(
    processes: list[WorkerProcess], fleet: Fleet, inference: Inference, on_ready: Callable[[], None]
) -> None:
    endings = [asyncio.create_task(process.ended()) for process in processes]
    check = asyncio.create_task(_check_serving(fleet, inference))
    try:
        first, _ = await asyncio.wait([check, *endings], return_when=asyncio.FIRST_COMPLETED)
        if ended := [ending for ending in endings if ending in first]:
            raise SetupError(ended[0].result())
        check.result()
        on_ready()
        for ending in asyncio.as_completed(endings):
            logger.error("%s", await ending)
        raise SetupError("every worker has ended; the lines above say why")
    finally:
        for task in (check, *endings):
            task.cancel()


async def _check_serving(fleet: Fleet, inference: Inference) -> None:
    """Wait for every worker, then make real requests until one has been handed over."""
    is_split = any(member.role == "decode" for member in fleet.members)
    try:
        async with asyncio.timeout(_START_TIMEOUT_S):
            while not all(member.healthy for member in fleet.members):
                await asyncio.sleep(_POLL_S)
            while not (await inference.make_one_token())["meta_info"]["transferred_tokens"] and is_split:
                pass  # unified workers take their turns too
    except RequestError as error:
        raise SetupError(error.message) from None
    except TimeoutError:
        raise SetupError(f"the workers were not ready in {_START_TIMEOUT_S:.0f} s; try `baton serve` alone") from None
