"""The outputs of one call, from when the core makes them until its handler takes them."""

import asyncio
from collections.abc import Callable, Sequence

from baton.core.request import Failure, Output
from baton.engine.choice import Choice
from baton.runtime.tasks import TimeSlice

_BAD_REQUEST = 400


class OutputQueue:
    """Outputs are charged to the budget as they arrive, so the limits hold while a client is not reading."""

    def __init__(self, choices: Sequence[Choice], end: Callable[[str, str, int], None]) -> None:
        """`end` stops a request in the core, given its id, a message and a status."""
        self._queue: asyncio.Queue[Output | Failure] = asyncio.Queue()
        self._choices = choices
        self._end = end
        self._budgeted = {choice.request.id: choice for choice in choices if choice.budget}
        self._time_slice = TimeSlice()

    def put_nowait(self, output: Output | Failure) -> None:
        if (choice := self._budgeted.get(output.request_id)) and isinstance(output, Output):
            self._charge(choice, output)
        self._queue.put_nowait(output)

    async def get(self) -> Output | Failure:
        if not self._queue.empty():  # a backlog would be handled without ever waiting
            await self._time_slice.yield_if_spent()
            return self._queue.get_nowait()
        output = await self._queue.get()
        self._time_slice.restart()
        return output

    def _charge(self, choice: Choice, output: Output) -> None:
        assert choice.budget and choice.request.logprobs
        if message := choice.budget.charge(choice.request.logprobs, output.token is not None):
            self._budgeted.clear()
            self._queue.put_nowait(Failure(output.request_id, message, _BAD_REQUEST))
            for each in self._choices:
                self._end(each.request.id, message, _BAD_REQUEST)
