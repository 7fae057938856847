"""Goodput: the outcome of each request, and how many met the SLO."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from baton.bench.measure import percentiles_ms

_LIMIT = re.compile(r"(ttft|itl|tpot|e2e)\s*[=:]\s*(\d+\.?\d*|\.\d+)\s*(ms|s)")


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


@dataclass(frozen=True)
class Slo:
    """The service-level objective: latency limits for each request. One that is not named is infinite."""

    ttft_s: float = math.inf  # from arrival to the first token
    itl_s: float = math.inf  # the request's 99th-percentile gap between tokens
    tpot_s: float = math.inf  # its mean gap
    e2e_s: float = math.inf  # from arrival to the last token

    @classmethod
    def parse(cls, text: str) -> "Slo":
        limits_s: dict[str, float] = {}
        for part in text.lower().split(","):
            if not (match := _LIMIT.fullmatch(part.strip())) or not float(match[2]):
                remedy = f"give ttft, itl, tpot or e2e a time above 0 in s or ms, as in {DEFAULT_SLO}"
                raise ValueError(f"{part!r} is not a limit; {remedy}")
            if (name := f"{match[1]}_s") in limits_s:
                raise ValueError(f"{match[1]} has two limits; give one")
            limits_s[name] = float(match[2]) / (1000 if match[3] == "ms" else 1)
        return cls(**limits_s)

    def __str__(self) -> str:
        return ",".join(
            f"{name.removesuffix('_s')}=" + (f"{limit_s:g}s" if limit_s >= 1 else f"{1000 * limit_s:g}ms")
            for name, limit_s in vars(self).items()
            if limit_s < math.inf
        )

    def miss(self, outcome: Outcome) -> str | None:
        """The request's failure or the first limit that it broke, or None if it was served well."""
        if outcome.failure is not None:
            return outcome.failure
        if outcome.first_token_s > self.ttft_s:
            return "over the ttft limit"
        if outcome.p99_gap_s > self.itl_s:
            return "over the itl limit"
        if outcome.mean_gap_s > self.tpot_s:
            return "over the tpot limit"
        return "over the e2e limit" if outcome.end_s - outcome.arrival_s > self.e2e_s else None


DEFAULT_SLO = Slo(ttft_s=2.0, itl_s=0.1)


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
    misses = Counter(cause for outcome in outcomes if (cause := slo.miss(outcome)) is not None)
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
