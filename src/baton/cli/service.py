"""Running a server as a process: its log, its event loop and its signals."""

import argparse
import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop

from baton.runtime import logs

logger = logging.getLogger(__name__)

_WANTED_DESCRIPTORS = 2**18


def start_logging(arguments: argparse.Namespace, process_name: str) -> None:
    logs.start_logging(arguments.log_level, process_name, arguments.log_format)
    for note in arguments.notes:
        logger.warning("%s", note)


def defer_garbage_collection() -> None:
    """Until `run_until_signalled`. Imports leave little garbage, and looking for it takes a sixth of their time."""
    gc.disable()


def run_until_signalled(service: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
    """A first SIGTERM sets the service's event, so that it drains. Any other signal cancels it, once."""

    async def main() -> None:
        terminated = asyncio.Event()
        task = asyncio.create_task(service(terminated))

        def on_signal(number: int) -> None:
            if number == signal.SIGTERM and not terminated.is_set():
                terminated.set()
            elif not task.cancelling():
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        with suppress(asyncio.CancelledError):
            await task

    _allow_many_connections()
    gc.freeze()  # otherwise each full collection would walk every imported module, and pause all streams
    gc.enable()
    uvloop.run(main())


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
