"""When one choice reached each stage of its life on this worker."""

import time
from typing import Literal

from baton.core.request import Milestone
from baton.http.frames import StageDurations

Mark = Milestone | Literal["first_output", "last_output"]


class RequestTimings:
    def __init__(self) -> None:
        self._marks_s: dict[Mark, float] = {}
        self.full_s = 0.0  # the part of its time in the queue in which the worker had no room for it

    def mark(self, mark: Mark) -> None:
        """Only the first time counts, since a retracted (preempted) choice is admitted again."""
        self._marks_s.setdefault(mark, time.monotonic())

    def timing(self, arrived_s: float) -> StageDurations | None:
        """None for a choice that ended while it waited."""
        marks_s = self._marks_s
        if "admitted" not in marks_s or "last_output" not in marks_s:
            return None
        admitted_s, first_s = marks_s["admitted"], marks_s["first_output"]
        computed_s = marks_s.get("computed", first_s)
        return StageDurations(
            admitted_s - arrived_s, computed_s - admitted_s, first_s - computed_s, marks_s["last_output"] - first_s
        )
