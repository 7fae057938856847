"""Converts the native runner's per-op timestamps into Chrome trace events."""

from collections.abc import Sequence
from itertools import pairwise

from baton.backends.cpu.activations import View
from baton.backends.cpu.recorder import NativeCall
from baton.runtime import tracing
from baton.runtime.tracing import Event, complete_event

OpStarts = list[tuple[int, int]]  # each op's index and start in nanoseconds, and then the step's end


class CpuProfile:
    """Events are made at the end, so that taking a profile slows the steps as little as it can."""

    def __init__(self, calls: Sequence[NativeCall], records_shapes: bool) -> None:
        self._records_shapes = records_shapes
        self._calls = calls
        self._steps: list[tuple[int, OpStarts]] = []
        self._event_count = 0

    @property
    def is_full(self) -> bool:
        return self._event_count >= tracing.MAX_EVENTS

    def add_step(self, rows: int, op_starts_ns: OpStarts) -> None:
        self._steps.append((rows, op_starts_ns))
        self._event_count += len(op_starts_ns)

    def events(self) -> list[Event]:
        names = list(map(_name, self._calls))
        details = [{"shapes": _shapes(call)} if self._records_shapes else {} for call in self._calls]
        events = []
        for rows, op_starts_ns in self._steps:
            starts_us = [(op, start_ns / 1000) for op, start_ns in op_starts_ns]
            events.append(complete_event("ops", "step", starts_us[0][1], starts_us[-1][1], rows=rows))
            for (op, start_us), (_, end_us) in pairwise(starts_us):
                events.append(complete_event("ops", names[op], start_us, end_us, rows=rows, **details[op]))
        return events[: tracing.MAX_EVENTS]


def _name(call: NativeCall) -> str:
    """The op's name, with its shape if it is a GEMM."""
    return " ".join([call.op, *(f"{matrix.depth}x{matrix.outputs}" for matrix in call.matrices[:1])])


def _shapes(call: NativeCall) -> dict[str, list[object]]:
    return {
        "widths": [each.width for each in call.arguments if isinstance(each, View)],
        "weights": [part.shape for matrix in call.matrices[:1] for part in matrix.parts],
    }
