"""What a step costs, learnt from the steps that have run. Speculation, step sizes and the router's placement use it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec import Struct

from baton.core.step import StepPlan

_EXACT_ROWS = 16  # kernels work in tiles of a few rows, so each small count is measured by itself
_SCALE_WEIGHT, _LEAST_FACTOR_WEIGHT = 0.3, 0.15
_MOST_SURPRISE = 1.5  # one step that was held up must not move the estimates far
# An estimate sinks while it is not measured, so that a size which once ran badly is tried again.
_OPTIMISM_PER_STEP, _MOST_OPTIMISM = 0.0005, 0.5
# A few timings of a small step may all have met busy memory. Large steps are bound by arithmetic, and vary less.
_FIRST_OPTIMISM, _SMALL_ROWS = 0.35, 8
_CURRENT_TIMINGS, _CURRENT_STEPS = 4, 32
# These rates make `overrun` settle where about one step in two hundred exceeds it.
_FIRST_OVERRUN, _MOST_OVERRUN, _OVERRUN_RISE, _OVERRUN_FALL = 1.15, 1.6, 1.04, 0.9998


class StepWork(NamedTuple):
    """The counts that a step's time depends on."""

    rows: int = 0
    sample_rows: int = 0
    attended_pairs: int = 0  # query-key pairs, which set attention's arithmetic
    context_tokens: int = 0  # whose KV is read

    @classmethod
    def of(cls, plan: StepPlan) -> "StepWork":
        rows = pairs = context_tokens = 0
        for segment in plan.segments:
            count = len(segment.tokens)
            rows += count
            pairs += count * segment.start + count * (count + 1) // 2
            context_tokens += segment.start + count
        return cls(rows, len(plan.sample_rows), pairs, context_tokens)

    @classmethod
    def decoding(cls, sequences: int, context_tokens: int) -> "StepWork":
        """One token for each. `context_tokens` is the sum of their lengths."""
        return cls(sequences, sequences, context_tokens, context_tokens)

    def with_chunk(self, start: int, count: int) -> "StepWork":
        pairs = self.attended_pairs + count * start + count * (count + 1) // 2
        return StepWork(self.rows + count, self.sample_rows, pairs, self.context_tokens + start + count)

    def with_drafts(self, count: int, context_tokens: int) -> "StepWork":
        """After a sequence of this length, whose KV is read anyway."""
        pairs = self.attended_pairs + count * context_tokens
        return StepWork(self.rows + count, self.sample_rows + count, pairs, self.context_tokens)


class CostShape(Struct, frozen=True):
    """First guesses from a model's sizes, which measured steps correct. A unit is one read of the weights."""

    free_rows: float = 4  # a step is bound by memory up to about this many rows, and by arithmetic beyond
    head_share: float = 0  # of a row's arithmetic, which only sample rows do
    rows_per_pair: float = 0
    units_per_context_token: float = 0

    def size(self, work: StepWork) -> float:
        return work.rows - (work.rows - work.sample_rows) * self.head_share

    def units(self, work: StepWork) -> float:
        roofline = math.cbrt(1 + (self.size(work) / self.free_rows) ** 3)
        attention = work.attended_pairs * self.rows_per_pair / self.free_rows
        return roofline + attention + work.context_tokens * self.units_per_context_token


class CostModel(Protocol):
    def seconds(self, work: StepWork) -> float: ...


class CostReport(Struct, frozen=True):
    """A worker's costs as it tells them to a router."""

    shape: CostShape
    sizes: list[int]
    unit_s: list[float]  # at each size
    overrun: float

    def seconds(self, work: StepWork) -> float:
        return self.shape.units(work) * _interpolate(self.sizes, self.shape.size(work), self.unit_s.__getitem__)


@dataclass
class _Measured:
    factor: float  # of the shape's units
    at_step: int
    comparisons: int = 1
    timings: int = 1


class StepCosts:
    """The shape's units, times a measured factor for each size of step, times a scale that follows the host's load."""

    def __init__(self, shape: CostShape) -> None:
        self.overrun = _FIRST_OVERRUN  # the factor over its estimate that a step seldom exceeds
        self._shape = shape
        self._scale_s = 0.0
        self._sizes: list[int] = []
        self._measured: list[_Measured] = []
        self._latest_size = 0
        self._step = 0

    @property
    def is_measured(self) -> bool:
        return bool(self._sizes)

    def seconds(self, work: StepWork) -> float:
        """In arbitrary units until a step has been recorded."""
        return self._seconds(work, lambda index: self._measured[index].factor)

    def hoped_seconds(self, work: StepWork) -> float:
        """For deciding what to try."""

        def factor(index: int) -> float:
            measured = self._measured[index]
            optimism = _OPTIMISM_PER_STEP * (self._step - measured.at_step)
            if self._sizes[index] <= _SMALL_ROWS:
                optimism += _FIRST_OPTIMISM / measured.timings
            return measured.factor * (1 - min(optimism, _MOST_OPTIMISM))

        return self._seconds(work, factor)

    def needs_timing(self, work: StepWork) -> bool:
        """Whether a large step's cost rests on too few or too old timings. Optimism retries the small ones."""
        size = self._size_of(work)
        if size <= _SMALL_ROWS or not self._sizes:
            return False
        if size not in self._sizes:
            return True
        measured = self._measured[self._sizes.index(size)]
        return measured.timings < _CURRENT_TIMINGS or self._step - measured.at_step > _CURRENT_STEPS

    def report(self) -> CostReport | None:
        unit_s = [each.factor * self._scale_s for each in self._measured]
        return CostReport(self._shape, self._sizes[:], unit_s, self.overrun) if unit_s else None

    def count_step(self) -> None:
        self._step += 1

    def record(self, work: StepWork, seconds: float) -> None:
        size, units = self._size_of(work), self._shape.units(work)
        if not self._sizes:
            self._scale_s = seconds / units
        surprise, index = seconds / self.seconds(work) if self._sizes else 1, bisect_left(self._sizes, size)
        if self._sizes[index : index + 1] != [size]:
            self._measured.insert(index, _Measured(seconds / (self._scale_s * units), self._step))
            self._sizes.insert(index, size)
        else:
            rate = _OVERRUN_RISE if surprise > self.overrun else _OVERRUN_FALL
            self.overrun = min(max(self.overrun * rate, 1), _MOST_OVERRUN)
            measured = self._measured[index]
            if size > _SMALL_ROWS and measured.timings < _CURRENT_TIMINGS and surprise < 1:  # it began held up
                measured.factor, surprise = measured.factor * surprise, 1
            surprise = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
            if size != self._latest_size:  # only neighbouring steps of two sizes tell a size's cost from a drift
                measured.comparisons += 1
                change = surprise ** max(1 / measured.comparisons, _LEAST_FACTOR_WEIGHT)
                measured.factor, surprise = measured.factor * change, surprise / change
            measured.at_step, measured.timings = self._step, measured.timings + 1
            self._scale_s *= surprise**_SCALE_WEIGHT
        self._latest_size = size

    def _size_of(self, work: StepWork) -> int:
        rows = max(round(self._shape.size(work)), 1)
        return rows if rows <= _EXACT_ROWS else rows + -rows % (1 << rows.bit_length() - 3)  # four to a doubling

    def _seconds(self, work: StepWork, factor: Callable[[int], float]) -> float:
        units = self._shape.units(work)
        return (
            units * self._scale_s * _interpolate(self._sizes, self._shape.size(work), factor) if self._sizes else units
        )


def prefill_seconds(costs: CostModel, start: int, end: int, chunk_tokens: int) -> float:
    """To compute the tokens at [start, end) with nothing beside them."""
    count = max(min(end - start, chunk_tokens), 1)
    return costs.seconds(StepWork().with_chunk((start + end - count) // 2, count)) * max((end - start) / count, 1)


def _interpolate(sizes: list[int], size: float, value_at: Callable[[int], float]) -> float:
    place = bisect_left(sizes, size)
    below, above = max(place - 1, 0), min(place, len(sizes) - 1)
    if below == above:
        return value_at(below)
    share = (size - sizes[below]) / (sizes[above] - sizes[below])
    return value_at(below) * (1 - share) + value_at(above) * share
