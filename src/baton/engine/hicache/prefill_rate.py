"""A moving average of a replica's prefill time per token, to weigh loading a prefix against recomputing it."""

import time
from collections import deque

from baton.core.step import StepPlan

_LEAST_ROWS = 32  # a smaller step is bound by reading the weights
_NEWEST_WEIGHT = 0.25


class PrefillRate:
    def __init__(self) -> None:
        self._rows_in_flight: deque[int] = deque()
        self._started_s = 0.0
        self._token_s: float | None = None

    @property
    def is_stepping(self) -> bool:
        return bool(self._rows_in_flight)

    def seconds_for(self, token_count: int) -> float | None:
        """None until a prompt has been computed."""
        return self._token_s and self._token_s * token_count

    def on_submitted(self, plan: StepPlan) -> None:
        if not self._rows_in_flight:
            self._started_s = time.monotonic()
        self._rows_in_flight.append(plan.rows)

    def on_finished(self, step_count: int) -> None:
        rows, now_s = sum(self._rows_in_flight.popleft() for _ in range(step_count)), time.monotonic()
        if rows >= _LEAST_ROWS * step_count:
            token_s = (now_s - self._started_s) / rows
            self._token_s = token_s * _NEWEST_WEIGHT + (self._token_s or token_s) * (1 - _NEWEST_WEIGHT)
        self._started_s = now_s
