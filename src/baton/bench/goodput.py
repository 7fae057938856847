"""Goodput: the outcome of each request, and how many met the SLO."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from baton.bench.measure import percentiles_ms
from baton.core.slo import Slo


@dataclass(frozen=True)
class Outcome:
    """Times count from the start of the replay."""

    arrival_s: float  # when the trace says that it arrives, however late it was sent
    prompt_tokens: int
    output_tokens: int
    token_times_s: Sequence[float]
    failure: str | None = None  # the cause, worded so that similar failures compare equal
    failed_s: float = 0.0

    @property
    def first_token_s(self) -> float:
        return self.token_times_s[0] - self.arrival_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.token_times_s)]

    @property
    def p99_gap_s(self) -> float:
        return percentiles_ms(self.gaps_s).get("p99", 0.0) / 1000

    @property
    def mean_gap_s(self) -> float:
        return (self.token_times_s[-1] - self.token_times_s[0]) / max(self.output_tokens - 1, 1)

    @property
    def end_s(self) -> float:
        return max(self.arrival_s, self.failed_s, *self.token_times_s[-1:])

    def miss(self, slo: Slo) -> str | None:
        """Its failure or the first limit that it broke, or None if it was served well."""
        if self.failure is not None:
            return self.failure
        return slo.miss(self.first_token_s, self.p99_gap_s, self.mean_gap_s, self.end_s - self.arrival_s)


@dataclass(frozen=True)
class Summary:
    """Rates and percentiles are of completed requests, over the time from the first arrival to the last end."""

    requests: int
    completed: int
    within_slo: int
    duration_s: float
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    goodput_requests_per_s: float
    within_slo_share: float  # of all requests, failed ones too
    first_token_ms: dict[str, float]
    token_gap_ms: dict[str, float]
    end_to_end_ms: dict[str, float]
    misses: dict[str, int]  # by cause; each request counts once


def summarise(outcomes: Sequence[Outcome], slo: Slo) -> Summary:
    completed = [outcome for outcome in outcomes if outcome.failure is None]
    misses = Counter(cause for outcome in outcomes if (cause := outcome.miss(slo)) is not None)
    within_slo = len(outcomes) - misses.total()
    start_s = min((outcome.arrival_s for outcome in outcomes), default=0.0)
    duration_s = max((outcome.end_s for outcome in outcomes), default=0.0) - start_s
    per_s = 1 / duration_s if duration_s else 0.0
    return Summary(
        requests=len(outcomes),
        completed=len(completed),
        within_slo=within_slo,
        duration_s=duration_s,
        requests_per_s=len(completed) * per_s,
        prompt_tokens_per_s=sum(outcome.prompt_tokens for outcome in completed) * per_s,
        output_tokens_per_s=sum(outcome.output_tokens for outcome in completed) * per_s,
        goodput_requests_per_s=within_slo * per_s,
        within_slo_share=within_slo / max(len(outcomes), 1),
        first_token_ms=percentiles_ms([outcome.first_token_s for outcome in completed]),
        token_gap_ms=percentiles_ms([gap_s for outcome in completed for gap_s in outcome.gaps_s]),
        end_to_end_ms=percentiles_ms([outcome.end_s - outcome.arrival_s for outcome in completed]),
        misses=dict(misses.most_common()),
    )
