"""Changes to a worker that must not be left half made."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from baton.errors import RequestError, SetupError
from baton.transport.channel import ChannelError

Result = TypeVar("Result")

_MAX_WAITING = 128


class SerialQueue:
    """Runs them one at a time, and each to its end even if its caller leaves."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[object]] = set()

    async def run(self, work: Callable[[], Awaitable[Result]]) -> Result:
        if len(self._tasks) >= _MAX_WAITING:
            raise RequestError(f"{_MAX_WAITING} such calls are waiting already; try again later", status=429)
        return await asyncio.shield(self.start(work))

    def start(self, work: Callable[[], Awaitable[Result]]) -> asyncio.Task[Result]:
        task = asyncio.create_task(self._in_turn(work))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def _in_turn(self, work: Callable[[], Awaitable[Result]]) -> Result:
        try:
            async with self._turn:
                return await work()
        except SetupError as error:
            raise RequestError(str(error)) from error
        except ChannelError as error:
            raise RequestError(f"a rank was lost: {error}", status=503) from error

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have left
