"""Hands each replica's plans to its ranks, and their results back."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from baton.core.step import StepPlan, StepResult
from baton.engine.ranks.rank import Rank

OnResults = Callable[[list[StepResult]], None]

_NO_WORK = StepPlan((), ())


class Dispatcher:
    """For replicas that have nothing to do with each other."""

    def __init__(self, replicas: Sequence[Sequence[Rank]]) -> None:
        self._replicas = replicas
        self.listeners: dict[int, OnResults] = {}

    def submit(self, replica: int, plan: StepPlan) -> None:
        for rank in reversed(self._replicas[replica]):  # the leader's own last, since it hears at once
            rank.submit(plan)

    def finish(self, replica: int, results: list[StepResult]) -> None:
        self.listeners[replica](results)


class LockstepDispatcher(Dispatcher):
    """For replicas that share experts. Each takes part in every step, with no rows if it has none."""

    def __init__(self, replicas: Sequence[Sequence[Rank]], steps_in_flight: int) -> None:
        super().__init__(replicas)
        self._most_in_flight = steps_in_flight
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
                if plan is not _NO_WORK:
                    super().finish(each, [result])
        self._start()

    def _start(self) -> None:
        while any(self._planned) and len(self._running) < self._most_in_flight:
            self._running.append([plans.popleft() if plans else _NO_WORK for plans in self._planned])
            for replica, plan in enumerate(self._running[-1]):
                super().submit(replica, plan)
