"""Sends each replica's step plans to its ranks, and passes the results back."""

import asyncio
from collections import deque
from collections.abc import Sequence

from baton.core.step import StepPlan, StepResult
from baton.engine.ranks.executor import RankHandle
from baton.engine.ranks.leader import OnResults


class Dispatcher:
    """For independent replicas."""

    def __init__(self, replicas: Sequence[Sequence[RankHandle]], on_results: OnResults) -> None:
        self._replicas = replicas
        self._on_results = on_results

    def submit(self, replica: int, plan: StepPlan) -> None:
        for handle in reversed(self._replicas[replica]):  # the local rank last, since it needs no RPC
            if handle.shard.is_last_stage or not plan.is_for_draft_head:
                handle.rank.submit(plan)

    def submit_masks(self, replica: int, masks: list[bytes]) -> None:
        """Only steps with pending tokens have pending masks, so there is one pipeline stage."""
        for handle in reversed(self._replicas[replica]):
            handle.rank.submit_masks(masks)

    def finish(self, replica: int, results: list[StepResult]) -> None:
        self._on_results(replica, results)


class LockstepDispatcher(Dispatcher):
    """For DP attention, where replicas share the MoE experts. An idle replica joins each step with an empty batch."""

    def __init__(self, replicas: Sequence[Sequence[RankHandle]], on_results: OnResults, steps_in_flight: int) -> None:
        super().__init__(replicas, on_results)
        self._max_in_flight = steps_in_flight
        self._planned: list[deque[StepPlan]] = [deque() for _ in replicas]
        self._running: deque[list[StepPlan]] = deque()
        self._results: list[deque[StepResult]] = [deque() for _ in replicas]

    def submit(self, replica: int, plan: StepPlan) -> None:
        self._planned[replica].append(plan)
        asyncio.get_running_loop().call_soon(self._start)  # once the others have planned too

    def finish(self, replica: int, results: list[StepResult]) -> None:
        self._results[replica] += results
        while all(self._results):
            for each, plan in enumerate(self._running.popleft()):
                result = self._results[each].popleft()
                if plan.segments:
                    super().finish(each, [result])
        self._start()

    def _start(self) -> None:
        while any(self._planned) and len(self._running) < self._max_in_flight:
            is_draft = any(plans[0].is_for_draft_head for plans in self._planned if plans)  # all run the same experts
            self._running.append(
                [
                    plans.popleft() if plans and plans[0].is_for_draft_head == is_draft else StepPlan((), (), is_draft)
                    for plans in self._planned
                ]
            )
            for replica, plan in enumerate(self._running[-1]):
                super().submit(replica, plan)
