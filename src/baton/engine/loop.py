"""The one loop. It runs on the event loop's thread, between HTTP handlers, while steps run on the backend's."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence

from baton.core.request import Failure, Milestone, Output
from baton.core.step import StepPlan, StepResult
from baton.core.tiers import TierEffect
from baton.core.worker import Core
from baton.engine.disagg.peers import Peers
from baton.engine.hicache.controller import CacheController
from baton.engine.timings import RequestTimings
from baton.errors import RequestError
from baton.runtime.tracing import Tracer

logger = logging.getLogger(__name__)

Listener = Callable[[Output | Failure], None]

_TICK_S = 0.5
# A plan waits this long for grammars' masks. A later one misses the step, so a slow grammar slows only its own answer.
_MASK_WAIT_S = 0.01


class EngineLoop:
    """A worker has one for each replica."""

    def __init__(
        self,
        core: Core,
        submit: Callable[[StepPlan], None],
        make_peers: Callable[[Callable[[], None]], Peers],
        watchdog_s: float,
        on_failure: Callable[[str], None],
        tracer: Tracer,
    ) -> None:
        self.core = core
        self._tracer = tracer
        self.peers = make_peers(self.advance_soon)
        self.cache_controller: CacheController | None = None  # for a core that has tiers
        self.on_stop: list[Callable[[], None]] = []
        self._submit = submit
        self._watchdog_s = watchdog_s
        self._on_failure = on_failure
        self._listeners: dict[str, Listener] = {}
        self._timings: dict[str, RequestTimings] = {}
        core.on_milestone = self._on_milestone
        self._loop = asyncio.get_running_loop()
        self._advance_is_due = False
        self._mask_wait: asyncio.TimerHandle | None = None
        self._ticks_in_step = 0
        self._stop_reason: str | None = None
        self._next_tick = self._loop.call_later(_TICK_S, self._tick)

    def listen(self, request_id: str, listener: Listener, timings: RequestTimings) -> None:
        """Have `listener` hear the outputs of a request that the caller submits to the core next."""
        if self._stop_reason:
            raise RequestError(self._stop_reason, status=503)
        self._listeners[request_id] = listener
        self._timings[request_id] = timings
        self.advance_soon()

    def abort(self, request_id: str, message: str, status: int) -> None:
        if request_id in self._listeners:
            self.core.abort(request_id, message, status, time.monotonic())
            self.advance_soon()

    @property
    def request_ids(self) -> Collection[str]:
        """Of the requests that have not ended."""
        return self._listeners.keys()

    def advance_soon(self) -> None:
        """Called after each event. Events that come together are answered by one plan."""
        if not self._advance_is_due:
            self._advance_is_due = True
            self._loop.call_soon(self.advance)

    def stop(self, reason: str, status: int) -> None:
        """Fail every request and take no more."""
        self._stop_reason = reason
        self._next_tick.cancel()
        self._timings.clear()
        while self._listeners:
            request_id, listener = self._listeners.popitem()
            listener(Failure(request_id, reason, status))
        for callback in self.on_stop:
            callback()

    async def finish_saving(self, timeout_s: float) -> None:
        """Once no request is left: let the tiers have what they are due, so that it outlives this process."""
        if self.cache_controller and (tiers := self.core.tiers):
            tiers.write_everything_back()
            while tiers.effects:
                self.cache_controller.carry_out(tiers.effects.pop(0))
            await self.cache_controller.tasks.finish(timeout_s)

    def advance(self, results: Sequence[StepResult] = ()) -> None:
        self._advance_is_due = False
        if self._stop_reason:
            return
        try:
            with self._tracer.span("scheduling", "advance", finished_steps=len(results)):
                self._run_core(results)
        except Exception as error:  # the books can no longer be trusted, and a wrong answer is worse than none
            logger.exception("the engine failed")
            self._on_failure(f"the engine failed: {error}")

    def _run_core(self, results: Sequence[StepResult]) -> None:
        core, cache_controller = self.core, self.cache_controller
        if results:
            self._ticks_in_step = 0
            if cache_controller:
                cache_controller.prefill_rate.on_finished(len(results))
        for result in results:
            core.finish_step(result)
        if self._mask_wait and not core.awaits_masks:
            self._mask_wait.cancel()
            self._mask_wait = None
        elif results and not self._mask_wait and core.awaits_masks:
            self._mask_wait = self._loop.call_later(_MASK_WAIT_S, self._end_mask_wait)
        while not self._mask_wait and (plan := core.plan_step()):
            self._submit(plan)
            if cache_controller:
                cache_controller.prefill_rate.on_submitted(plan)
        for effect in core.take_effects():
            if isinstance(effect, Output) and not effect.finish:
                self._listeners[effect.request_id](effect)
            elif isinstance(effect, Output | Failure):
                del self._timings[effect.request_id]
                self._listeners.pop(effect.request_id)(effect)
            elif isinstance(effect, TierEffect):
                assert cache_controller is not None
                cache_controller.carry_out(effect)
            else:
                self.peers.carry_out(effect)
        core.check_leaks()

    def _end_mask_wait(self) -> None:
        self._mask_wait = None
        self.advance()

    def _on_milestone(self, request_id: str, milestone: Milestone) -> None:
        if timings := self._timings.get(request_id):
            timings.mark(milestone)

    def _tick(self) -> None:
        self._next_tick = self._loop.call_later(_TICK_S, self._tick)
        self.core.expire(time.monotonic())
        # Ticks, not seconds: a process that was suspended has not been stuck.
        self._ticks_in_step += self.core.steps_in_flight > 0
        self.advance()
        if (self._ticks_in_step - 1) * _TICK_S >= self._watchdog_s:
            self._on_failure(
                f"a step has run for over {self._watchdog_s:g} s; if that is expected, raise --watchdog-timeout"
            )
