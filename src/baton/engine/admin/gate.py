"""Drains a worker, and keeps new requests out, while its weights change or its memory is released."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from baton.core.request import ABORTED
from baton.engine.choice import Choice
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.errors import RequestError
from baton.runtime.gate import Gate
from baton.runtime.notifier import Notifier

_DRAIN_TIMEOUT_S = 600.0  # for running requests
_FLUSH_TIMEOUT_S = 60.0  # for their handoffs and copies
_HOLD_TIMEOUT_S = 900.0


class WorkerGate:
    def __init__(
        self,
        model: LoadedModel,
        loops: list[EngineLoop],
        progress: Notifier,
        steps_paused: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self.released: set[str] = set()  # the tags of the memory that has been given back
        self.is_paused = False  # if so, a drain does not wait for running requests
        self._model = model
        self._loops = loops
        self._progress = progress
        self._steps_paused = steps_paused
        self._gate = Gate(_HOLD_TIMEOUT_S, f"the worker has been changing its weights for {_HOLD_TIMEOUT_S:.0f} s")
        self._entering = 0
        self._calls: dict[int, Sequence[Choice]] = {}

    def check(self, is_split: bool = False) -> None:
        if self.released:
            tags = " and ".join(sorted(self.released))
            raise RequestError(f"the memory of {tags} is released; call /resume_memory_occupation", status=503)
        # A split request is refused and not held: two workers that each held the other's half would deadlock.
        if is_split and not self._gate.is_open:
            raise RequestError("the worker is changing its weights or its memory", status=503)

    @asynccontextmanager
    async def entering(self, choices: Sequence[Choice]) -> AsyncIterator[None]:
        """Wait until the gate is open. Submit the choices within the block, and call `forget` when they end."""
        await self._gate.wait_until_open(len(choices))
        self.check()
        self._calls[id(choices)] = choices
        self._set_weight_version(choices)
        self._entering += 1
        try:
            yield
        finally:
            self._entering -= 1
            self._progress.notify()

    def forget(self, choices: Sequence[Choice]) -> None:
        self._calls.pop(id(choices), None)

    @asynccontextmanager
    async def drained(self, *, aborts_all: bool = False) -> AsyncIterator[None]:
        """Within the block no step runs and the KV pool is empty. Only a paused worker may still have calls queued."""
        with self._gate.closed():
            await self._until(
                lambda: not self._entering and (aborts_all or self.is_paused or not self.queued_requests),
                _DRAIN_TIMEOUT_S,
                "requests are still running; wait for them, or abort them",
            )
            async with self._steps_paused():
                self.abort_calls(spares_unstarted=not aborts_all)
                await self._until(self._try_to_flush, _FLUSH_TIMEOUT_S, "a handoff or a tier still holds KV pages")
                await asyncio.sleep(0)  # lets the aborted requests receive their failures
                try:
                    yield
                finally:
                    for choices in self._unstarted_calls():
                        self._set_weight_version(choices)

    @property
    def held_requests(self) -> int:
        return self._gate.held_requests

    @property
    def queued_requests(self) -> int:
        return sum(len(loop.request_ids) for loop in self._loops)

    def abort_calls(self, *, spares_unstarted: bool = False) -> None:
        spared = {choice.request.id for call in self._unstarted_calls() if spares_unstarted for choice in call}
        for loop in self._loops:
            for request_id in set(loop.request_ids) - spared:
                loop.abort(request_id, "the request was aborted", ABORTED)

    def _unstarted_calls(self) -> list[Sequence[Choice]]:
        """A reply reports one weight version, so a call counts as started once any of its choices has."""
        unstarted = {request_id for loop in self._loops for request_id in loop.core.unstarted_requests()}
        return [call for call in self._calls.values() if all(choice.request.id in unstarted for choice in call)]

    def _set_weight_version(self, choices: Sequence[Choice]) -> None:
        for choice in choices:
            choice.weight_version = self._model.weight_version

    def _try_to_flush(self) -> bool:
        return all(loop.core.flush_cache() for loop in self._loops)

    async def _until(self, condition: Callable[[], bool], timeout_s: float, failure: str) -> None:
        if not await self._progress.wait_until(condition, timeout_s):
            raise RequestError(f"nothing has changed, because after {timeout_s:.0f} s {failure}")
