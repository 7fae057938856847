"""Counts and durations of this router's recent requests, for the dashboard. No client's text is kept."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from baton.config import Role
from baton.core.request import ABORTED
from baton.core.slo import Slo
from baton.http import frames

KEPT_SECONDS = 60
KEPT_RECORDS = 512
_BINS_PER_DOUBLING = 8  # a percentile is within 5% of the truth
_SHORTEST_S = 1e-5


@dataclass
class WorkerShare:
    """One worker's part in a request. `report` is None until the worker has sent it."""

    url: str
    role: Role
    report: frames.WorkerReport | None = None


@dataclass(eq=False)
class RequestRecord:
    path: str = ""
    started_s: float = 0.0
    ended_s: float = 0.0
    number: int = 0
    status: int = ABORTED  # unless it ends before its client leaves
    first_token_s: float | None = None  # from `started_s`
    output_tokens: int = 0
    latest_token_s: dict[int, float] = field(default_factory=dict)  # by choice
    gaps: int = 0
    long_gaps: int = 0  # over the SLO's itl
    meets_slo: bool | None = None  # None without an SLO, or if the request was at fault or was left in time
    retries: int = 0
    failovers: int = 0  # the retries that followed a lost worker
    generator_url: str = ""  # of its latest attempt
    prefill_url: str = ""  # the same, if that was given a prefill worker
    # The workers of the attempt that succeeded. The prefill worker's report may arrive after the request has ended.
    decode_share: WorkerShare | None = None  # the decode worker, or the only one
    prefill_share: WorkerShare | None = None  # the prefill worker of a split request


class Durations:
    """A log-scale histogram of durations, whose size does not grow with the traffic."""

    def __init__(self) -> None:
        self._counts = Counter[int]()

    def add(self, seconds: float) -> None:
        self._counts[round(math.log2(max(seconds, _SHORTEST_S)) * _BINS_PER_DOUBLING)] += 1

    def merge(self, other: "Durations") -> None:
        self._counts.update(other._counts)

    def percentile(self, share: float) -> float | None:
        left = share * self._counts.total()
        for index, count in sorted(self._counts.items()):
            if (left := left - count) <= 0:
                return math.exp2(index / _BINS_PER_DOUBLING)
        return None


@dataclass
class Second:
    number: int  # on the monotonic clock
    output_tokens: int = 0
    first_tokens: Durations = field(default_factory=Durations)
    gaps: Durations = field(default_factory=Durations)


class History:
    """Per-second totals and per-request records. There is no timer, so a second with no tokens has no entry."""

    def __init__(self, slo: Slo | None = None) -> None:
        self.slo = slo
        self.active: set[RequestRecord] = set()
        self.seconds: deque[Second] = deque(maxlen=KEPT_SECONDS + 1)  # one more for the current second
        self.records: deque[RequestRecord] = deque(maxlen=KEPT_RECORDS)  # in the order of their ends

    def note_part(self, record: RequestRecord, part: frames.Part, now_s: float) -> None:
        if part.token is None:
            return
        if not self.seconds or self.seconds[-1].number != int(now_s):
            self.seconds.append(Second(int(now_s)))
        second = self.seconds[-1]
        second.output_tokens += 1
        record.output_tokens += 1
        if (latest_s := record.latest_token_s.get(part.choice)) is not None:
            second.gaps.add(now_s - latest_s)
            record.gaps += 1
            record.long_gaps += self.slo is not None and now_s - latest_s > self.slo.itl_s
        elif record.first_token_s is None:
            record.first_token_s = now_s - record.started_s
            second.first_tokens.add(record.first_token_s)
        record.latest_token_s[part.choice] = now_s

    def note_end(self, record: RequestRecord, now_s: float) -> None:
        record.ended_s, record.number = now_s, self.records[-1].number + 1 if self.records else 1
        record.meets_slo = _meets(record, self.slo) if self.slo else None
        record.latest_token_s.clear()
        self.active.discard(record)
        self.records.append(record)


def _meets(record: RequestRecord, slo: Slo) -> bool | None:
    """As `baton bench` judges it. A client that leaves counts only if a limit was broken by then."""
    total_s = record.ended_s - record.started_s
    first_token_s = total_s if record.first_token_s is None else record.first_token_s
    latest_s = max(record.latest_token_s.values(), default=math.inf)
    left_in_stall = record.status == ABORTED and record.ended_s - latest_s > slo.itl_s
    has_long_p99 = record.long_gaps + left_in_stall > record.gaps // 100
    mean_gap_s = (total_s - first_token_s) / record.gaps if record.gaps else 0
    if record.status >= 500 or slo.miss(first_token_s, math.inf if has_long_p99 else 0, mean_gap_s, total_s):
        return False
    return True if record.status == 200 else None
