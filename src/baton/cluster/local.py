"""A router in this process, and its workers beside it on this host."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence

import aiohttp

from baton import net
from baton.cluster.process import WorkerProcess
from baton.config import Role, RouterConfig
from baton.errors import SetupError
from baton.router.app import routing
from baton.router.fleet import Fleet
from baton.router.member import Member

logger = logging.getLogger(__name__)

_POLL_S = 0.01
_START_TIMEOUT_S = 1800.0


async def run_deployment(
    workers: Sequence[tuple[Role, Sequence[str]]],
    config: RouterConfig,
    sock: socket.socket,
    on_ready: Callable[[], None],
) -> None:
    """Serve until cancelled, or until no worker is left. Each worker is given as its role and its flags."""
    processes: list[WorkerProcess] = []
    try:
        for role, flags in workers:
            processes.append(await WorkerProcess.start(role, flags))
        fleet = Fleet([Member(process.url, process.role) for process in processes], config)
        async with routing(fleet, config, sock):
            await _supervise(processes, fleet, net.local_url(sock), on_ready)
    finally:
        await asyncio.gather(*(process.stop() for process in processes))


async def _supervise(processes: list[WorkerProcess], fleet: Fleet, url: str, on_ready: Callable[[], None]) -> None:
    endings = [asyncio.create_task(process.ended()) for process in processes]
    check = asyncio.create_task(_check_serving(fleet, url))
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


async def _check_serving(fleet: Fleet, url: str) -> None:
    """Wait for every worker, then send real requests through the router until one has been handed over."""
    request = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}}
    is_split = any(member.role == "decode" for member in fleet.members)
    try:
        async with asyncio.timeout(_START_TIMEOUT_S), aiohttp.ClientSession() as http:
            while not all(member.healthy for member in fleet.members):
                await asyncio.sleep(_POLL_S)
            while True:  # unified workers take their turns too
                async with http.post(f"{url}/generate", json=request) as reply:
                    answer = await reply.json()
                if reply.status != 200:
                    raise SetupError(f"the first request failed: {answer['error']['message']}")
                if answer["meta_info"]["transferred_tokens"] or not is_split:
                    return
    except TimeoutError:
        raise SetupError(f"the workers were not ready in {_START_TIMEOUT_S:.0f} s; try `baton serve` alone") from None
