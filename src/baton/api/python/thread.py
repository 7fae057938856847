"""An event loop on a thread of its own, and the ways for any other thread or loop to give it work."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, TypeVar

from baton.errors import RequestError

Result = TypeVar("Result")

SHUT_DOWN = "the engine has been shut down"


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._entered = AsyncExitStack()
        self._is_stopped = False
        self._submit_lock = threading.RLock()  # work is submitted before the shutdown, or refused
        self._thread = threading.Thread(target=self._loop.run_forever, name="baton-engine", daemon=True)
        self._thread.start()

    def enter(self, context: AbstractAsyncContextManager[Result]) -> Result:
        """Enters `context` on the loop. `stop` exits it."""
        return self.wait(self._entered.enter_async_context(context))

    def wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C aborts the work

    async def wait_async(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await asyncio.wrap_future(self._submit(work))

    def call(self, function: Callable[[], Result]) -> Result:
        async def call() -> Result:
            return function()

        return self.wait(call())

    def iterate(self, items: AsyncGenerator[Result, None]) -> Generator[Result, None, None]:
        try:
            while (item := self.wait(_next(items))) is not None:
                yield item
        finally:
            self._abandon(items)

    async def iterate_async(self, items: AsyncGenerator[Result, None]) -> AsyncGenerator[Result, None]:
        try:
            while (item := await self.wait_async(_next(items))) is not None:
                yield item
        finally:
            self._abandon(items)

    def stop(self) -> None:
        """Stops the loop once its submitted work has finished. Call it once."""
        with self._submit_lock:
            self._is_stopped = True
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self._loop.close()

    async def _shut_down(self) -> None:
        try:
            await self._entered.aclose()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        finally:  # as the interpreter exits, no thread takes work any more
            self._loop.call_soon(self._loop.stop)

    def _submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._submit_lock:
            if not self._is_stopped:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise RequestError(SHUT_DOWN, status=503)

    def _abandon(self, items: AsyncGenerator[Any, None]) -> None:
        async def close() -> None:
            with suppress(RuntimeError):  # it is being cancelled, which ends it too
                await items.aclose()

        with suppress(RequestError):
            self._submit(close())


async def _next(items: AsyncGenerator[Result, None]) -> Result | None:
    return await anext(items, None)
