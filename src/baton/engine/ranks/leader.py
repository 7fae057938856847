"""The leader's RPC target: it takes the ranks' step results and failures, and keeps their start-up key-value store."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from baton.core.step import StepResult
from baton.errors import SetupError

OnResults = Callable[[int, list[StepResult]], None]  # takes the replica and its results


class Leader:
    def __init__(self, on_results: OnResults) -> None:
        loop = asyncio.get_running_loop()
        self._on_results = on_results
        self.failure: asyncio.Future[str] = loop.create_future()  # resolves to the first reason
        self._store: defaultdict[str, asyncio.Future[bytes]] = defaultdict(loop.create_future)

    def finish_steps(self, replica: int, results: list[StepResult]) -> None:
        self._on_results(replica, results)

    def fail(self, reason: str) -> None:
        if not self.failure.done():
            self.failure.set_result(reason)

    def put(self, key: str, value: bytes) -> None:
        self._store[key].set_result(value)

    async def wait_for(self, key: str) -> bytes:
        await asyncio.wait([self._store[key], self.failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not self._store[key].done():
            raise SetupError(self.failure.result())
        return self._store[key].result()
