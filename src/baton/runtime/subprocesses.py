"""Signals for asyncio's subprocesses."""

import os
from asyncio.subprocess import Process
from contextlib import suppress


def send_signal(process: Process, number: int) -> None:
    """Does nothing if the process has ended.

    `Process.send_signal` may reap one that is just ending. asyncio then logs a warning and reports status 255.
    """
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
