"""Which layouts to simulate, and on how much of the trace."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from baton.bench.goodput import Summary
from baton.config import Role

MOST_SIMULATED_WORKERS = 16
_MOST_TO_TRY_ALL = 32
_MARGIN = 1.02  # disaggregation has more failure modes, so it must win by this margin


class WorkerMix(NamedTuple):
    prefill: int
    decode: int
    unified: int
    chunk_tokens: int  # -1 for whole prompts

    @classmethod
    def usual(cls, workers: int, chunk_tokens: int) -> "WorkerMix":
        """Half for each role, as `baton up` starts with two."""
        return cls(workers // 2, workers - workers // 2, 0, chunk_tokens) if workers > 1 else cls(0, 0, 1, chunk_tokens)

    @property
    def roles(self) -> list[Role]:
        counts: dict[Role, int] = {"prefill": self.prefill, "decode": self.decode, "unified": self.unified}
        return [role for role, count in counts.items() for _ in range(count)]

    @property
    def can_serve(self) -> bool:
        return min(self.prefill, self.decode, self.unified) >= 0 and bool(self.prefill) == bool(self.decode)

    def scaled_to(self, workers: int) -> "WorkerMix":
        """The same proportions."""
        factor = workers / len(self.roles)
        prefill, unified = round(self.prefill * factor), round(self.unified * factor)
        return WorkerMix(prefill, workers - prefill - unified, unified, self.chunk_tokens)


Estimates = dict[WorkerMix, Summary]


def search(workers: int, chunk_sizes: Sequence[int], estimate: Callable[[WorkerMix], Summary]) -> Estimates:
    """Tries every layout if they are few. Otherwise it tries a coarse grid, and refines around the best."""
    found: Estimates = {}

    def best_of(layouts: Iterable[WorkerMix]) -> WorkerMix:
        candidates = [layout for layout in layouts if layout.can_serve]
        found.update((layout, estimate(layout)) for layout in candidates if layout not in found)
        return max(candidates, key=lambda layout: _merit(found[layout]))

    def mix(prefill: int, unified: int, chunk_tokens: int) -> WorkerMix:
        return WorkerMix(prefill, workers - prefill - unified, unified, chunk_tokens)

    everything = [mix(*each) for each in product(range(workers), range(workers + 1), chunk_sizes)]
    if sum(layout.can_serve for layout in everything) <= _MOST_TO_TRY_ALL or workers == 1:
        best_of(everything)
        return found
    best_of(mix(0, workers, size) for size in chunk_sizes)
    stride = max(workers // 4, 1)
    best = best_of(mix(prefill, 0, chunk_sizes[len(chunk_sizes) // 2]) for prefill in range(stride, workers, stride))
    best = best_of(best._replace(chunk_tokens=size) for size in chunk_sizes)
    while stride:
        stride //= 2
        move = max(stride, 1)
        moves = [(0, 0), (move, 0), (-move, 0), (0, move), (0, -move), (-move, move)]
        nearby = (mix(best.prefill + more, best.unified + whole, best.chunk_tokens) for more, whole in moves)
        best = best_of(layout for layout in nearby if layout.prefill)
    return found


def ranked(estimates: Estimates) -> list[WorkerMix]:
    """The best first."""

    def merit(layout: WorkerMix) -> tuple[float, ...]:
        return tuple(figure / (_MARGIN if layout.prefill else 1) for figure in _merit(estimates[layout]))

    return sorted(estimates, key=merit, reverse=True)


def with_rates_scaled(summary: Summary, factor: float) -> Summary:
    rates = ("requests_per_s", "prompt_tokens_per_s", "output_tokens_per_s", "goodput_requests_per_s")
    return replace(summary, **{name: getattr(summary, name) * factor for name in rates})


def _merit(summary: Summary) -> tuple[float, float]:
    return summary.goodput_requests_per_s, summary.output_tokens_per_s
