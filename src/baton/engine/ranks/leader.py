"""Where ranks report to their leader."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from baton.core.step import StepResult
from baton.errors import SetupError


class Leader:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.on_results: Callable[[int, list[StepResult]], None] = lambda replica, results: None
        self.failure: asyncio.Future[str] = loop.create_future()  # resolves to the first reason
        self._notes: defaultdict[str, asyncio.Future[bytes]] = defaultdict(loop.create_future)

    def finish_steps(self, replica: int, results: list[StepResult]) -> None:
        self.on_results(replica, results)

    def fail(self, reason: str) -> None:
        if not self.failure.done():
            self.failure.set_result(reason)

    def put(self, key: str, value: bytes) -> None:
        self._notes[key].set_result(value)

    async def wait_for(self, key: str) -> bytes:
        await asyncio.wait([self._notes[key], self.failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not self._notes[key].done():
            raise SetupError(self.failure.result())
        return self._notes[key].result()
