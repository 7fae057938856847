"""What the router has placed on a worker, and what that predicts for one more request. It reads no clock."""

import math
from dataclasses import dataclass

from msgspec import Struct

from baton.core.costs import CostReport, StepWork, prefill_seconds
from baton.core.pacing import PAUSE_STEPS, responsive_step_s, spare_share, step_limit_s
from baton.core.slo import Slo

_LONE_STEPS_IN_LIMIT = 2


class WorkerSpeed(Struct, frozen=True):
    """The part of a worker's `/server_info` that predictions need."""

    costs: CostReport | None = None  # None until it has run a step
    chunk_tokens: int = 1
    replicas: int = 1
    kv_bytes_per_token: int = 0
    shared_cores: str | None = None  # equal on workers that run on the same cores


class Workload:
    """One worker's. A request that is on time counts as a stream from its placement, since it will soon be one."""

    def __init__(self) -> None:
        self.speed = WorkerSpeed()
        self.requests = self.streaming = self.context_tokens = 0
        self.placed_prompt_s = 0.0  # in all, for the balance of roles
        self._prompts: dict[PlacedRequest, None] = {}  # those that may still be on time, oldest first
        self._late_s = 0.0
        self._worked_since_s = 0.0  # on the oldest

    def decode_s(self, more_requests: int = 0, more_tokens: int = 0) -> float:
        assert self.speed.costs is not None
        count, tokens = self.requests + more_requests, self.context_tokens + more_tokens
        replicas = self.speed.replicas
        return self.speed.costs.seconds(StepWork.decoding(-(-count // replicas), tokens // replicas))

    def prefill_s(self, start: int, end: int) -> float:
        assert self.speed.costs is not None
        return prefill_seconds(self.speed.costs, start, end, self.speed.chunk_tokens)

    def limit_s(self, slo: Slo | None) -> float | None:
        """What its streams may take of a step. None without an SLO."""
        if not (slo and (costs := self.speed.costs)):
            return None
        return min(_gap_limit_s(costs, slo), responsive_step_s(costs, slo))

    def prompt_share(self, slo: Slo | None) -> float:
        """Of its time."""
        if not self.requests:
            return 1
        if not (slo and (costs := self.speed.costs)):
            return 1 - 1 / PAUSE_STEPS
        decode_s, chunk_s = self.decode_s(), self.prefill_s(0, self.speed.chunk_tokens)
        return spare_share(decode_s, min(_gap_limit_s(costs, slo), decode_s + chunk_s))

    def backlog_s(self, now_s: float, share: float, with_late: bool = False) -> float:
        """Until the prompts that it has are computed. Late ones give way to those that are not."""
        for placed in [each for each in self._prompts if each.deadline_s < now_s]:
            self._late_s += placed.prompt_s
            placed.count_as_stream(False)
            del self._prompts[placed]
        work_s = sum(each.prompt_s for each in self._prompts) + self._late_s * with_late
        oldest_s = next((each.prompt_s for each in self._prompts), 0.0)
        return (work_s / share - min(now_s - self._worked_since_s, oldest_s / share)) / self.speed.replicas

    def add_prompt(self, placed: "PlacedRequest", now_s: float) -> None:
        if not self._prompts:
            self._worked_since_s = now_s
        self._prompts[placed] = None
        self.placed_prompt_s += placed.prompt_s

    def end_prompt(self, placed: "PlacedRequest", now_s: float) -> None:
        if placed in self._prompts:
            del self._prompts[placed]
        else:
            self._late_s = max(self._late_s - placed.prompt_s, 0)
        self._worked_since_s = now_s


def _gap_limit_s(costs: CostReport, slo: Slo) -> float:
    """A worker that cannot keep the SLO may only be overloaded. With no limit, it would seem to have endless room."""
    least_s = _LONE_STEPS_IN_LIMIT * costs.seconds(StepWork.decoding(1, 1))
    return step_limit_s(costs, costs.overrun, slo.gap_s) or least_s


@dataclass(eq=False)
class PlacedRequest:
    """Keeps its workers' workloads up to date, from `start` to `end`."""

    generator: Workload
    prefiller: Workload
    tokens: int  # an estimate for its prompt, and then its output
    prompt_s: float = 0.0
    deadline_s: float = math.inf  # of its first token
    _is_streaming: bool = False
    _is_counted: bool = False

    def start(self, now_s: float) -> None:
        self.prefiller.add_prompt(self, now_s)
        self.count_as_stream(self.deadline_s >= now_s)

    def count_as_stream(self, is_counted: bool) -> None:
        change, self._is_counted = is_counted - self._is_counted, is_counted
        self.generator.requests += change
        self.generator.context_tokens += change * self.tokens

    def note_token(self, now_s: float) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            self.prefiller.end_prompt(self, now_s)
            self.count_as_stream(True)
            self.generator.streaming += 1
        self.tokens += 1
        self.generator.context_tokens += 1

    def end(self, now_s: float) -> None:
        if not self._is_streaming:  # it was refused or abandoned, and is no demand
            self.prefiller.end_prompt(self, now_s)
            self.prefiller.placed_prompt_s -= self.prompt_s
        self.generator.streaming -= self._is_streaming
        self.count_as_stream(False)
