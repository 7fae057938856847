"""The engine loop, which drives continuous batching: it feeds results to the core, and submits the steps that it plans.

It runs on the asyncio thread, between HTTP handlers. Forward passes run on the backend's threads meanwhile.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

from baton.core.request import Failure, MilestoneReached, Output
from baton.core.step import DraftStep, StepMasks, StepPlan, StepResult
from baton.core.tiers import TierEffect
from baton.core.worker import Core, CoreEffect
from baton.engine.disagg.peers import Peers
from baton.engine.draft_runner import DraftRunner
from baton.engine.hicache.controller import CacheController
from baton.engine.timings import RequestTimings
from baton.errors import RequestError
from baton.runtime.notifier import Notifier
from baton.runtime.tracing import Tracer

logger = logging.getLogger(__name__)

OutputListener = Callable[[Output | Failure], None]

_TICK_S = 0.5
# Planning waits this long for grammar masks. A request whose mask is later skips the step, and delays no other.
_MASK_WAIT_S = 0.01
# A step that has started without a fast grammar's mask waits this long for it. Then that request is retracted.
_PENDING_MASK_WAIT_S = 0.1


class _StepTimer:
    """Times the steps of one runner, which runs them one after another."""

    def __init__(self) -> None:
        self._steps_in_flight = 0
        self._started_s = 0.0

    def on_submitted(self) -> None:
        if not self._steps_in_flight:
            self._started_s = time.monotonic()
        self._steps_in_flight += 1

    def on_finished(self, step_count: int) -> float | None:
        """The step's seconds. None if several are reported at once, since their own times are not known."""
        started_s, self._started_s = self._started_s, time.monotonic()
        self._steps_in_flight -= step_count
        return self._started_s - started_s if step_count == 1 else None


class EngineLoop:
    """A worker has one for each data-parallel replica. It notifies `progress` whenever the core may have changed."""

    def __init__(
        self,
        core: Core,
        peers: Peers,
        cache_controller: CacheController | None,
        *,
        submit: Callable[[StepPlan], None],
        submit_masks: Callable[[list[bytes]], None],
        draft_runner: DraftRunner | None,
        watchdog_s: float,
        on_failure: Callable[[str], None],
        progress: Notifier,
        tracer: Tracer,
    ) -> None:
        self.core = core
        self.peers = peers
        self.cache_controller = cache_controller  # None without the hierarchical cache
        self._progress = progress
        self._tracer = tracer
        self._submit, self._submit_masks = submit, submit_masks
        self._are_for_draft_head = deque[bool]()  # of the submitted steps whose results have yet to come
        self._draft_runner = draft_runner
        self._timer, self._draft_timer = _StepTimer(), _StepTimer()
        if draft_runner:
            draft_runner.listen(lambda results: self.advance(draft_results=results), on_failure)
        self._watchdog_s = watchdog_s
        self._on_failure = on_failure
        self._listeners: dict[str, OutputListener] = {}
        self._timings: dict[str, RequestTimings] = {}
        self._full_s_on_arrival: dict[str, float] = {}  # of the requests that have yet to be admitted
        self._earlier_full_s, self._full_since_s = 0.0, math.inf
        self._loop = asyncio.get_running_loop()
        self._advance_is_due = False
        self._mask_wait: asyncio.TimerHandle | None = None
        self._pending_mask_wait: asyncio.TimerHandle | None = None
        self._ticks_in_step = 0
        self._stop_reason: str | None = None
        self._next_tick = self._loop.call_later(_TICK_S, self._tick)

    def listen(self, request_id: str, listener: OutputListener, timings: RequestTimings) -> None:
        """Register `listener` for the outputs of a request. The caller submits that request to the core next."""
        if self._stop_reason:
            raise RequestError(self._stop_reason, status=503)
        self._listeners[request_id] = listener
        self._timings[request_id] = timings
        self._full_s_on_arrival[request_id] = self._full_s()
        self.advance_soon()

    def abort(self, request_id: str, message: str, status: int) -> None:
        if request_id in self._listeners:
            self.core.abort(request_id, message, status, time.monotonic())
            self.advance_soon()

    @property
    def request_ids(self) -> Collection[str]:
        """The ids of the unfinished requests."""
        return self._listeners.keys()

    def advance_soon(self) -> None:
        """Call this after each event. Events that arrive together share one scheduling pass."""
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
        self._progress.notify()

    async def finish_saving(self, timeout_s: float) -> None:
        """At shutdown, write cached pages back to the tiers, so that they outlive this process."""
        if self.cache_controller and (tiers := self.core.tiers):
            tiers.write_everything_back()
            while tiers.effects:
                self.cache_controller.carry_out(tiers.effects.pop(0))
            await self.cache_controller.tasks.finish(timeout_s)

    def advance(self, results: Sequence[StepResult] = (), draft_results: Sequence[StepResult] = ()) -> None:
        self._advance_is_due = False
        if self._stop_reason:
            return
        try:
            with self._tracer.span("scheduling", "advance", finished_steps=len(results)):
                self._run_core(results, draft_results)
        except Exception as error:  # the core's state may be corrupt, and a wrong answer is worse than none
            logger.exception("the engine failed")
            self._on_failure(f"the engine failed: {error}")
        self._progress.notify()

    def _run_core(self, results: Sequence[StepResult], draft_results: Sequence[StepResult]) -> None:
        core, cache_controller = self.core, self.cache_controller
        own_results, draft_results = list[StepResult](), list(draft_results)
        for result in results:
            (draft_results if self._are_for_draft_head.popleft() else own_results).append(result)
        if own_results:
            self._ticks_in_step, seconds = 0, self._timer.on_finished(len(own_results))
            if cache_controller:
                cache_controller.prefill_rate.on_finished(len(own_results))
            for result in own_results:
                core.finish_step(result, seconds)
        if draft_results:
            self._ticks_in_step, seconds = 0, self._draft_timer.on_finished(len(draft_results))
            for result in draft_results:
                core.finish_draft_step(result, seconds)
        self._wait_for_masks(has_new_tokens=bool(results or draft_results))
        while not self._mask_wait and (plan := core.plan_step(time.monotonic())):
            self._timer.on_submitted()
            self._submit_step(plan)
            if cache_controller:
                cache_controller.prefill_rate.on_submitted(plan)
        for effect in core.take_effects():
            self._carry_out(effect)
        self._earlier_full_s, self._full_since_s = self._full_s(), time.monotonic() if core.is_full else math.inf
        core.check_leaks()

    def _full_s(self) -> float:
        """The total time for which requests have been waiting for room in the core."""
        return self._earlier_full_s + max(time.monotonic() - self._full_since_s, 0)

    def _submit_step(self, plan: StepPlan) -> None:
        self._are_for_draft_head.append(plan.is_for_draft_head)
        self._submit(plan)

    def _carry_out(self, effect: CoreEffect) -> None:
        if isinstance(effect, Output) and not effect.finish:
            self._listeners[effect.request_id](effect)
        elif isinstance(effect, Output | Failure):
            del self._timings[effect.request_id]
            self._full_s_on_arrival.pop(effect.request_id, None)
            self._listeners.pop(effect.request_id)(effect)
        elif isinstance(effect, MilestoneReached):
            if timings := self._timings.get(effect.request_id):
                timings.mark(effect.milestone)
                if (on_arrival_s := self._full_s_on_arrival.pop(effect.request_id, None)) is not None:
                    timings.full_s = self._full_s() - on_arrival_s
        elif isinstance(effect, StepMasks):
            self._submit_masks(effect.masks)
        elif isinstance(effect, DraftStep):
            self._draft_timer.on_submitted()
            (self._draft_runner.submit if self._draft_runner else self._submit_step)(effect.plan)
        elif isinstance(effect, TierEffect):
            assert self.cache_controller is not None
            self.cache_controller.carry_out(effect)
        else:
            self.peers.carry_out(effect)

    def _wait_for_masks(self, has_new_tokens: bool) -> None:
        core = self.core
        core.poll_grammars()
        if self._mask_wait and not core.awaits_masks:
            self._mask_wait.cancel()
            self._mask_wait = None
        elif has_new_tokens and not self._mask_wait and core.awaits_masks:
            self._mask_wait = self._loop.call_later(_MASK_WAIT_S, self._end_mask_wait)
        if self._pending_mask_wait and not core.step_awaits_masks:
            self._pending_mask_wait.cancel()
            self._pending_mask_wait = None
        elif not self._pending_mask_wait and core.step_awaits_masks:
            self._pending_mask_wait = self._loop.call_later(_PENDING_MASK_WAIT_S, self._end_pending_mask_wait)

    def _end_mask_wait(self) -> None:
        self._mask_wait = None
        self.advance()

    def _end_pending_mask_wait(self) -> None:
        self._pending_mask_wait = None
        if not self._stop_reason:
            self.core.give_up_masks()
            self.advance()

    def _tick(self) -> None:
        self._next_tick = self._loop.call_later(_TICK_S, self._tick)
        self.core.expire(time.monotonic())
        # The watchdog counts ticks and not seconds, so that suspending the process does not trip it.
        self._ticks_in_step += self.core.steps_in_flight > 0
        self.advance()
        if (self._ticks_in_step - 1) * _TICK_S >= self._watchdog_s:
            self._on_failure(
                f"a step has run for over {self._watchdog_s:g} s; if that is expected, raise --watchdog-timeout"
            )
