"""How long a step takes, as a formula that is fitted to a few timed steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from baton.core.costs import StepWork

_KNEES_ROWS = [2 ** (half / 2) for half in range(-2, 21)]


@dataclass(frozen=True)
class StepCost:
    fixed_s: float = 0.0
    row_s: float = 0.0
    sample_row_s: float = 0.0
    pair_s: float = 0.0
    context_token_s: float = 0.0
    # Reading the weights takes as long as multiplying this many rows. The two overlap, so fewer rows are no faster.
    knee_rows: float = 0.0

    def seconds(self, work: StepWork) -> float:
        _, rows, sample_rows, pairs, context_tokens = _terms(work, self.knee_rows)
        products_s = self.row_s * rows + self.sample_row_s * sample_rows
        return self.fixed_s + products_s + self.pair_s * pairs + self.context_token_s * context_tokens


@dataclass(frozen=True)
class Costs:
    """Step costs at the thread counts that were measured, and what a deployment spends beside its steps."""

    by_threads: Mapping[int, StepCost]
    # These are CPU times that are assumed, and not measured on each machine. Those of a step are large because the
    # weights have pushed Python out of the caches by the time it wakes.
    python_step_s: float = 900e-6
    python_token_s: float = 50e-6
    router_step_s: float = 350e-6  # for a step that makes any token
    router_token_s: float = 120e-6
    request_s: float = 5e-3  # in the router and one worker
    link_bytes_per_s: float = math.inf

    def step_s(self, work: StepWork, threads: float) -> float:
        """Between two measured counts, time is linear in 1 / threads. Below the least, threads share cores."""
        counts = sorted(self.by_threads)
        if threads <= counts[0]:
            return self.by_threads[counts[0]].seconds(work) * counts[0] / threads
        for fewer, more in pairwise(counts):
            if threads < more:
                share = (1 / threads - 1 / more) / (1 / fewer - 1 / more)
                return share * self.by_threads[fewer].seconds(work) + (1 - share) * self.by_threads[more].seconds(work)
        return self.by_threads[counts[-1]].seconds(work)


def fit(timings_s: Mapping[StepWork, float]) -> StepCost:
    """The cost with the least squared relative error."""

    def fit_at(knee_rows: float) -> StepCost:
        terms = np.array([np.divide(_terms(work, knee_rows), seconds) for work, seconds in timings_s.items()])
        return StepCost(*_weights_that_sum_to_one(terms), knee_rows=knee_rows)  # type: ignore[misc]

    return min(map(fit_at, _KNEES_ROWS), key=lambda cost: fit_error(cost, timings_s))


def fit_error(cost: StepCost, timings_s: Mapping[StepWork, float]) -> float:
    """The root mean square of the relative errors."""
    errors = [cost.seconds(work) / seconds - 1 for work, seconds in timings_s.items()]
    return math.hypot(*errors) / math.sqrt(len(errors))


def _terms(work: StepWork, knee_rows: float) -> Sequence[float]:
    sample_rows = work.sample_rows and math.hypot(work.sample_rows, knee_rows)  # without any, the head is not read
    return 1, math.hypot(work.rows, knee_rows), sample_rows, work.attended_pairs, work.context_tokens


def _weights_that_sum_to_one(terms: NDArray[np.float64]) -> list[float]:
    """Non-negative least squares. A negative weight could give an untimed step a negative duration."""
    scales = np.maximum(terms.max(axis=0), 1e-30)
    scaled = terms / scales
    while (weights := np.linalg.lstsq(scaled, np.ones(len(terms)), rcond=None)[0]).min() < -1e-9:
        scaled[:, weights.argmin()] = 0
    return [max(float(weight), 0.0) for weight in weights / scales]
