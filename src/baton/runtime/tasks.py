"""Helpers for asyncio: groups of background tasks, cancellation, and time-slicing of long work."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TIME_SLICE_S = 0.002


class TimeSlice:
    """Lets long work on the event loop give way to other tasks. Unlike work on a thread, it can be cancelled."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._deadline_s = time.monotonic() + _TIME_SLICE_S

    async def yield_if_spent(self) -> None:
        if time.monotonic() > self._deadline_s:
            await asyncio.sleep(0)
            self.restart()


class Tasks:
    """Background tasks that one owner keeps alive, and cancels together."""

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        """`on_error` is called for each task that fails, after the failure is logged."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_error = on_error

    @property
    def count(self) -> int:
        return len(self._tasks)

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def finish(self, timeout_s: float) -> None:
        """Wait this long for the tasks to end, and then cancel the rest."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)
        await self.close()

    async def close(self) -> None:
        while self._tasks:  # one that ends may start another, to clean up
            self.cancel()
            await asyncio.wait(self._tasks)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if self._on_error and not task.cancelled() and (error := task.exception()):
            logger.error("a background task failed", exc_info=error)
            self._on_error(error)


def ignore_failure(task: asyncio.Future[Any]) -> None:
    """Keeps asyncio from logging an error that nobody awaits."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())


async def all_of(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Like `asyncio.gather`, but it raises only after all have ended, so none is still using its arguments."""
    if len(pending := list(work)) == 1:  # the usual case needs no task
        return [await pending[0]]
    outcomes = await asyncio.gather(*pending, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast(list[Result], outcomes)


@contextmanager
def cancelled_by(event: asyncio.Event) -> Iterator[None]:
    """Cancel the current task if `event` is set within the block."""
    task, waiting = asyncio.current_task(), asyncio.create_task(event.wait())
    assert task is not None
    waiting.add_done_callback(lambda _: waiting.cancelled() or task.cancel())
    try:
        yield
    finally:
        waiting.cancel()
