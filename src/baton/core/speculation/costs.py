"""What a step costs by its number of rows, learnt from the steps that have run."""

from bisect import bisect_left
from dataclasses import dataclass

_EXACT_ROWS = 16  # kernels work in tiles of a few rows, so each small count is measured by itself
_SCALE_WEIGHT, _LEAST_FACTOR_WEIGHT = 0.3, 0.15
_MOST_SURPRISE = 1.5  # one step that was held up must not move the estimates far
# An estimate sinks while it is not measured, so that a size which once ran badly is tried again.
_OPTIMISM_PER_STEP, _MOST_OPTIMISM = 0.0005, 0.5


@dataclass
class _Measured:
    factor: float  # of the roofline
    at_step: int
    comparisons: int = 1


class StepCosts:
    """A roofline, times a measured factor for each size of step, times a scale that follows load and context length."""

    def __init__(self, free_rows: float) -> None:
        """A step is assumed to be bound by memory up to about `free_rows`, and by arithmetic beyond."""
        self._free_rows = free_rows
        self._scale_s = 0.0
        self._sizes: list[int] = []
        self._measured: dict[int, _Measured] = {}
        self._latest_size = 0
        self._step = 0

    @property
    def is_measured(self) -> bool:
        return bool(self._sizes)

    def seconds(self, rows: int) -> float:
        """In arbitrary units until a step has been recorded."""
        return self._roofline(rows) * (self._scale_s * self._factor(rows, _OPTIMISM_PER_STEP) if self._sizes else 1)

    def count_step(self) -> None:
        self._step += 1

    def record(self, rows: int, seconds: float) -> None:
        size = rows if rows <= _EXACT_ROWS else rows + -rows % (1 << rows.bit_length() - 3)  # four to a doubling
        if not self._sizes:
            self._scale_s = seconds / self._roofline(rows)
        factor = self._factor(rows) if self._sizes else 1
        surprise = seconds / (self._scale_s * self._roofline(rows) * factor)
        if (measured := self._measured.get(size)) is None:
            self._measured[size] = _Measured(factor * surprise, self._step)
            self._sizes = sorted(self._measured)
        else:
            surprise = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
            if size != self._latest_size:  # only neighbouring steps of two sizes tell a size's cost from a drift
                measured.comparisons += 1
                change = surprise ** max(1 / measured.comparisons, _LEAST_FACTOR_WEIGHT)
                measured.factor, surprise = measured.factor * change, surprise / change
            measured.at_step = self._step
            self._scale_s *= surprise**_SCALE_WEIGHT
        self._latest_size = size

    def _roofline(self, rows: int) -> float:
        return float((1 + (rows / self._free_rows) ** 3) ** (1 / 3))

    def _factor(self, rows: int, optimism_per_step: float = 0) -> float:
        def at(size: int) -> float:
            measured = self._measured[size]
            return measured.factor * (1 - min(optimism_per_step * (self._step - measured.at_step), _MOST_OPTIMISM))

        place = bisect_left(self._sizes, rows)
        below, above = self._sizes[max(place - 1, 0)], self._sizes[min(place, len(self._sizes) - 1)]
        share = (rows - below) / (above - below) if above != below else 0
        return at(below) * (1 - share) + at(above) * share
