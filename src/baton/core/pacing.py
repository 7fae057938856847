"""Sizes steps by time, and orders prompts by their deadlines. Nothing here can change an answer.

A stream's gap is the time of one step. So a step takes as many prompt tokens as its streams' gap allows, and a full
chunk when nothing is streaming.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

from baton.core.costs import CostModel, StepCosts, StepWork, prefill_seconds
from baton.core.queue import on_time_first
from baton.core.sequence import Sequence
from baton.core.slo import Slo
from baton.core.step import MOST_CORE_WEIGHT, USUAL_CORE_WEIGHT

PAUSE_STEPS = 5  # with no SLO, a step with prompt tokens takes as long as this many without
_GAP_MARGIN = 0.92  # for what lies between the end of a step and the client
_LEAST_SPARE_SHARE = 0.02
_LATE_ROOM = 0.7  # a late prompt waits while the streams take more of their gap than this
_STEPS_IN_FIRST_TOKEN = 10
_OVERLAPPED_STEPS_IN_FIRST_TOKEN = 20
_LONE_STEP = StepWork.decoding(1, 1)
_MOST_HOPEFUL = 128  # each costs time in every step, and those further back are not yet needed
_LONGEST_DEADLINE_S = 60.0
_MOST_OWED_GAPS = 10  # catching up on more would shut out prompts for long, to save one stream
# After this many arrivals or seconds, the oldest late prompt goes first, and gets this share of a step at least.
_PROMOTION_ARRIVALS, _PROMOTION_S, _PROMOTED_STEP = 16, 10.0, 1.25


class StepBudget(NamedTuple):
    prompt_tokens: int
    limit_s: float = math.inf  # by an SLO
    core_weight: int = USUAL_CORE_WEIGHT
    is_full: bool = False  # the streams take most of the limit


def step_limit_s(costs: CostModel, overrun: float, gap_s: float) -> float | None:
    """What to plan a step for, so that it seldom outlasts the gap. None if even the least step would."""
    limit_s = gap_s * _GAP_MARGIN / overrun
    return limit_s if costs.seconds(_LONE_STEP) < limit_s else None


def responsive_step_s(costs: CostModel, slo: Slo, decode_s: float = 0) -> float:
    """The longest step for late prompts, or beside a handoff. A first token may have to wait for it."""
    return max(slo.first_token_s / _STEPS_IN_FIRST_TOKEN, PAUSE_STEPS * costs.seconds(_LONE_STEP), 2 * decode_s)


def spare_share(decode_s: float, limit_s: float) -> float:
    """How much of a worker's time is left for prompts, if its streams take `decode_s` of each step."""
    return max(1 - decode_s / limit_s, _LEAST_SPARE_SHARE)


class Pacer:
    def __init__(
        self, costs: StepCosts, chunk_tokens: int, is_chunk_given: bool, stages: int, cached: Callable[[Sequence], int]
    ) -> None:
        """`cached` tells how many tokens of a waiting sequence are in the cache."""
        self._costs = costs
        self._chunk_tokens = chunk_tokens
        self._is_chunk_given = is_chunk_given
        self._stages = stages  # a stream in a pipeline gets a token once in this many steps
        self._cached = cached
        self._promoted: Sequence | None = None
        self._arrivals, self._promoted_s = 0, -math.inf  # since the latest promotion, and its time
        self._prompt_pressure = 0.0

    def on_arrival(self) -> None:
        self._arrivals += 1

    def triage(self, running: list[Sequence], waiting: Iterable[Sequence], now_s: float) -> None:
        """Marks as late the fewest prompts that let the others meet their deadlines (Moore and Hodgson's rule).

        Here and in `budget`, `now_s` is when the next step will start.
        """
        prompts = [each for each in (*running, *waiting) if each.request.slo and each.awaits_prefill]
        handoffs = [each for each in waiting if each.request.slo and each.awaits_peer]
        self._prompt_pressure = 0.0
        if not ((prompts or handoffs) and self._costs.is_measured):
            return
        self._promote(prompts + handoffs, now_s)
        for each in handoffs:  # their time on the prefill worker is not known here
            each.is_late = _deadline_s(each) <= now_s and not self._is_urgent(each)
        streams = [each for each in running if each.is_streaming]
        limit_s = self._slo_limit_s(streams, now_s)
        share = spare_share(self._costs.seconds(self._decode_work(streams)), limit_s) if streams and limit_s else 1
        accepted: list[tuple[float, int, Sequence]] = []  # the longest first
        busy_s = 0.0
        hopeful = [each for each in prompts if _deadline_s(each) > now_s or self._is_urgent(each)][:_MOST_HOPEFUL]
        for each in prompts:
            each.is_late = True
        for number, each in enumerate(sorted(hopeful, key=lambda each: (not self._is_urgent(each), _deadline_s(each)))):
            start = each.planned if each.lease else self._expected_start(each)
            needed_s = prefill_seconds(self._costs, start, len(each.tokens), self._chunk_tokens) / share
            busy_s, each.is_late = busy_s + needed_s, False
            if not self._is_urgent(each):
                heapq.heappush(accepted, (-needed_s, number, each))
                if now_s + busy_s > _deadline_s(each):
                    negated_s, _, longest = heapq.heappop(accepted)
                    busy_s, longest.is_late = busy_s + negated_s, True
                self._prompt_pressure = max(self._prompt_pressure, busy_s / (_deadline_s(each) - now_s))

    def budget(self, running: list[Sequence], waiting: int, now_s: float) -> StepBudget:
        """`waiting` is how many more sequences are about to join the batch."""
        streams = [each for each in running if each.is_streaming]
        prompts = on_time_first([each for each in running if each.awaits_prefill])
        limit_s, has_deadlines = self._slo_limit_s(streams, now_s), any(each.request.slo for each in prompts)
        if not (limit_s or has_deadlines or (streams and prompts and not self._is_chunk_given)):
            return StepBudget(self._chunk_tokens)
        work = self._decode_work(streams)
        decode_s = self._costs.seconds(work)
        if not streams:
            tokens = self._chunk_tokens
        elif limit_s is None or not all(each.request.slo for each in prompts):  # which has no deadline to protect it
            # By the steps that the streams will have, once these prompts have joined them.
            joining = (sum(each.will_grow for each in prompts) + waiting) // self._stages
            own_step_s = self._costs.seconds(work.with_drafts(joining, work.context_tokens // work.rows))
            tokens = max(self._tokens_within(work, prompts, PAUSE_STEPS * own_step_s), 1)
        elif not prompts or (prompts[0].is_late and decode_s > _LATE_ROOM * limit_s):
            tokens = 0
        elif self._is_urgent(prompts[0]):
            tokens = max(self._tokens_within(work, prompts, max(limit_s, _PROMOTED_STEP * decode_s)), 1)
        else:
            tokens = self._tokens_within(work, prompts, limit_s)
        if not (limit_s or has_deadlines):
            return StepBudget(tokens)
        if prompts and (slo := prompts[0].request.slo) and self._costs.is_measured:
            has_handoffs = any(each.awaits_peer for each in running)
            on_time = sum(len(each.tokens) - each.planned for each in prompts if not (each.is_late or has_handoffs))
            if on_time < tokens:
                short = self._tokens_within(work, prompts, responsive_step_s(self._costs, slo, decode_s))
                tokens = min(tokens, max(short, on_time, 1))
        limit_s = limit_s or math.inf
        tokens, gap_pressure = self._in_time(tokens, work, prompts, now_s), decode_s / limit_s
        return StepBudget(tokens, limit_s, self._weight(gap_pressure), gap_pressure > _LATE_ROOM)

    def is_too_long_to_overlap(self, work: StepWork, running: list[Sequence]) -> bool:
        """Planning behind a long step saves little time, and makes a prompt that arrives meanwhile wait for both."""
        limit_s = min((each.request.slo.first_token_s for each in running if each.request.slo), default=math.inf)
        return self._costs.is_measured and self._costs.seconds(work) > limit_s / _OVERLAPPED_STEPS_IN_FIRST_TOKEN

    def _in_time(self, tokens: int, work: StepWork, prompts: list[Sequence], now_s: float) -> int:
        """As many of these tokens as do not make a prompt miss its deadline, by following its end in the same step."""
        through = 0
        for each in prompts if self._costs.is_measured else ():
            if (through := through + len(each.tokens) - each.planned) >= tokens:
                break
            if each.request.slo and not each.is_late and (left_s := _deadline_s(each) - now_s) > 0:
                tokens = min(tokens, max(self._tokens_within(work, prompts, left_s / self._costs.overrun), through))
        return tokens

    def _slo_limit_s(self, streams: list[Sequence], now_s: float) -> float | None:
        """None if no stream has an SLO that this worker could keep."""
        if not (self._costs.is_measured and (limited := [each for each in streams if each.request.slo])):
            return None
        lone_s, overrun = self._costs.seconds(_LONE_STEP) * self._stages, self._costs.overrun
        kept = {each.request.slo for each in limited}
        kept = {slo for slo in kept if slo and step_limit_s(self._costs, overrun, slo.gap_s / self._stages)}
        decode_s = self._costs.seconds(self._decode_work(streams)) * self._stages
        least_s = _PROMOTED_STEP * decode_s * overrun / _GAP_MARGIN
        gaps_s = [_allowed_gap_s(each, now_s, lone_s, least_s) for each in limited if each.request.slo in kept]
        return min(gaps_s) * _GAP_MARGIN / overrun / self._stages if gaps_s else None

    def _decode_work(self, streams: list[Sequence]) -> StepWork:
        context_tokens = sum(len(each.tokens) for each in streams)
        return StepWork.decoding(-(-len(streams) // self._stages), context_tokens // self._stages)

    def _tokens_within(self, work: StepWork, prompts: list[Sequence], limit_s: float) -> int:
        """The prompts take the tokens in turn. One whose end is reached has a sample row too."""

        def seconds(tokens: int) -> float:
            step = work
            for each in prompts:
                count = min(left := len(each.tokens) - each.planned, tokens)
                step, tokens = step.with_chunk(each.planned, count), tokens - count
                if count == left:
                    step = step._replace(sample_rows=step.sample_rows + 1)
                if not tokens:
                    break
            return self._costs.seconds(step)

        most = min(self._chunk_tokens, sum(len(each.tokens) - each.planned for each in prompts))
        return bisect_right(range(1, most + 1), limit_s, key=seconds)

    def _weight(self, gap_pressure: float) -> int:
        """A pressure of 1 is on the edge of a miss."""
        return 1 + round((MOST_CORE_WEIGHT - 1) * min(max(gap_pressure, self._prompt_pressure), 1))

    def _expected_start(self, sequence: Sequence) -> int:
        if sequence.expected_cached_tokens is None:  # once, since it walks the prefix tree
            sequence.expected_cached_tokens = self._cached(sequence)
        return sequence.expected_cached_tokens

    def _is_urgent(self, sequence: Sequence) -> bool:
        """It has waited its turn, or its client is in the middle of an answer."""
        return sequence is self._promoted or len(sequence.tokens) > len(sequence.request.prompt)

    def _promote(self, prompts: list[Sequence], now_s: float) -> None:
        if self._promoted in prompts:
            return
        oldest = min(prompts, key=_deadline_s)
        self._promoted = None
        if _deadline_s(oldest) > now_s:
            self._arrivals, self._promoted_s = 0, now_s
        elif self._arrivals >= _PROMOTION_ARRIVALS or now_s - self._promoted_s >= _PROMOTION_S:
            self._promoted, self._arrivals, self._promoted_s = oldest, 0, now_s


def _deadline_s(sequence: Sequence) -> float:
    assert sequence.request.slo is not None
    return sequence.request.arrival_s + min(sequence.request.slo.first_token_s, _LONGEST_DEADLINE_S)


def _allowed_gap_s(stream: Sequence, now_s: float, lone_step_s: float, least_by_total_s: float) -> float:
    """A mean gap and a total time leave slack, which a stream has earned by being early."""
    slo = stream.request.slo
    assert slo is not None
    if stream.streaming_since is None:
        stream.streaming_since = now_s, len(stream.tokens)
    since_s, known_tokens = stream.streaming_since
    by_mean_s = slo.tpot_s * (len(stream.tokens) - known_tokens + 1) - (now_s - since_s)
    if by_mean_s < -_MOST_OWED_GAPS * slo.tpot_s:  # as after a pause or a retraction
        stream.streaming_since, by_mean_s = (now_s, len(stream.tokens)), slo.tpot_s
    by_total_s = (stream.request.arrival_s + slo.e2e_s - now_s) / max(stream.final_length - len(stream.tokens), 1)
    # A total that leaves no room may only mean that the token limit is loose.
    # Half of the slack is kept for later steps.
    slack_s = (by_mean_s + slo.tpot_s) / 2
    return max(min(slo.itl_s, slack_s, by_total_s if by_total_s > least_by_total_s else math.inf), lone_step_s / 2)
