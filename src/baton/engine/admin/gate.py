"""Keeps requests out of a worker while its weights change or its memory is released."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from baton.core.request import ABORTED
from baton.engine.choice import Choice
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.errors import RequestError

_POLL_S = 0.005
_FINISH_S = 600.0  # for running requests
_LET_GO_S = 60.0  # for their handoffs and copies
_HOLD_S = 900.0


class WorkerGate:
    def __init__(
        self, model: LoadedModel, loops: list[EngineLoop], steps_paused: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        self.released: set[str] = set()  # the tags of the memory that has been given back
        self.is_paused = False  # so running requests would never finish
        self.held_requests = 0
        self._model = model
        self._loops = loops
        self._steps_paused = steps_paused
        self._is_open = asyncio.Event()
        self._is_open.set()
        self._entering = 0
        self._calls: dict[int, Sequence[Choice]] = {}

    def check(self, is_split: bool = False) -> None:
        if self.released:
            tags = " and ".join(sorted(self.released))
            raise RequestError(f"the memory of {tags} is released; call /resume_memory_occupation", status=503)
        # If two workers each held half of a request that the other waits to finish, neither could go on.
        if is_split and not self._is_open.is_set():
            raise RequestError("the worker is changing its weights or its memory", status=503)

    @asynccontextmanager
    async def entering(self, choices: Sequence[Choice]) -> AsyncIterator[None]:
        """The choices are to be submitted within the block, and `forget` is to be called when they have ended."""
        if not self._is_open.is_set():
            await self._hold(len(choices))
        self.check()
        self._calls[id(choices)] = choices
        self._stamp(choices)
        self._entering += 1
        try:
            yield
        finally:
            self._entering -= 1

    def forget(self, choices: Sequence[Choice]) -> None:
        self._calls.pop(id(choices), None)

    @asynccontextmanager
    async def emptied(self, *, aborts_all: bool = False) -> AsyncIterator[None]:
        """Within the block nothing steps and the pool is empty. Only a paused worker's queue may still hold calls."""
        self._is_open.clear()
        try:
            await self._until(
                lambda: not self._entering and (aborts_all or self.is_paused or not self.queued_requests),
                _FINISH_S,
                "requests are still running; wait for them, or abort them",
            )
            async with self._steps_paused():
                self.abort_calls(spares_unstarted=not aborts_all)
                await self._until(self._try_to_flush, _LET_GO_S, "a handoff or a tier still holds KV pages")
                await asyncio.sleep(0)  # for the aborted to hear of it
                try:
                    yield
                finally:
                    for choices in self._unstarted_calls():
                        self._stamp(choices)
        finally:
            self._is_open.set()

    @property
    def queued_requests(self) -> int:
        return sum(len(loop.request_ids) for loop in self._loops)

    def abort_calls(self, *, spares_unstarted: bool = False) -> None:
        spared = {choice.request.id for call in self._unstarted_calls() if spares_unstarted for choice in call}
        for loop in self._loops:
            for request_id in set(loop.request_ids) - spared:
                loop.abort(request_id, "the request was aborted", ABORTED)

    def _unstarted_calls(self) -> list[Sequence[Choice]]:
        """A reply has one version, so a call counts as begun with any of its choices."""
        unstarted = {request_id for loop in self._loops for request_id in loop.core.unstarted_requests()}
        return [call for call in self._calls.values() if all(choice.request.id in unstarted for choice in call)]

    def _stamp(self, choices: Sequence[Choice]) -> None:
        for choice in choices:
            choice.weight_version = self._model.weight_version

    def _try_to_flush(self) -> bool:
        return all(loop.core.flush_cache() for loop in self._loops)

    async def _hold(self, count: int) -> None:
        self.held_requests += count
        try:
            async with asyncio.timeout(_HOLD_S):
                while not self._is_open.is_set():
                    await self._is_open.wait()
        except TimeoutError:
            raise RequestError(f"the worker has been changing its weights for {_HOLD_S:.0f} s", status=503) from None
        finally:
            self.held_requests -= count

    async def _until(self, condition: Callable[[], bool], timeout_s: float, failure: str) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() >= deadline:
                raise RequestError(f"nothing has changed, because after {timeout_s:.0f} s {failure}")
            await asyncio.sleep(_POLL_S)
