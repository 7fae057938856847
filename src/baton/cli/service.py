"""Running a server as a process: its log, its event loop and its signals."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop

_WANTED_DESCRIPTORS = 65536


def start_logging(level: str, process_name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process_name} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("baton").setLevel(level.upper())


def run_until_signalled(service: Coroutine[Any, Any, None]) -> None:
    """SIGINT, SIGTERM or SIGHUP cancels the service, once, so that nothing interrupts its clean-up."""

    async def main() -> None:
        task = asyncio.create_task(service)
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(signal_number, lambda: task.cancelling() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    _allow_many_connections()
    gc.freeze()  # or each full collection would walk every imported module, and pause all streams
    uvloop.run(main())


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
