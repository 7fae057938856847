"""Runs admin operations one at a time, and each to its end, so that none is left half applied."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from baton.errors import RequestError
from baton.runtime.tasks import Tasks, ignore_failure

Result = TypeVar("Result")


class SerialQueue:
    def __init__(self, max_pending: int = 128, full_status: int = 429) -> None:
        self._max_pending = max_pending
        self._full_status = full_status
        self._lock = asyncio.Lock()
        self._tasks = Tasks()

    async def run(self, work: Callable[[], Awaitable[Result]], cleanup: Callable[[], None] = lambda: None) -> Result:
        """Queue `work` and return its result. If the caller is cancelled, the work still runs.

        `cleanup` is called once: when the work has ended, or when a full queue refuses it.
        """
        if self._tasks.count >= self._max_pending:
            cleanup()
            message = f"{self._max_pending} admin calls are waiting already; try again later"
            raise RequestError(message, status=self._full_status)
        task = self.start(work)
        task.add_done_callback(lambda _: cleanup())
        await asyncio.wait([task])  # unlike `await task`, this does not pass a cancellation on
        return task.result()

    def start(self, work: Callable[[], Awaitable[Result]]) -> asyncio.Task[Result]:
        """Queue the server's own work, which is never refused. Only whoever awaits the task learns of a failure."""
        task = self._tasks.spawn(self._run_locked(work))
        ignore_failure(task)
        return task

    async def close(self) -> None:
        """Cancel the running and the queued work, at shutdown."""
        await self._tasks.close()

    async def _run_locked(self, work: Callable[[], Awaitable[Result]]) -> Result:
        async with self._lock:
            return await work()
