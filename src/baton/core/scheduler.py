"""Continuous batching with chunked prefill: which tokens of which sequences each step computes.

Every step mixes decode tokens, and any drafts after them, with a chunk of prompt tokens. With overlap scheduling, a
step is planned while the one before it still runs. When pages run out, the youngest sequence is retracted (preempted,
and later recomputed).
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice
from typing import NamedTuple

from baton.core.admission import Admission, cached_prefix
from baton.core.costs import StepCosts, StepWork
from baton.core.held_outputs import HeldOutputs
from baton.core.pacing import Pacer
from baton.core.pages import Lease, PagePool
from baton.core.queue import SchedulePolicy, WaitingQueue, on_time_first
from baton.core.request import DraftCounts, Output
from baton.core.sequence import Sequence
from baton.core.speculation.speculator import Speculator, StepLoad
from baton.core.step import Logprobs, SampleRow, Segment, StepMasks, StepPlan, StepResult, Tile, pending_token
from baton.core.tiers import Tiers


@dataclass(frozen=True)
class SchedulerLimits:
    max_running_requests: int
    chunk_tokens: int  # prompt tokens in one step; decode tokens do not count
    steps_in_flight: int  # 1 is synchronous, 2 plans each step while the one before it runs
    policy: SchedulePolicy = "fcfs"
    # With pipeline parallelism a sampled token cannot feed the very next step, so the steps in flight are micro-batches
    # that divide the decoding sequences among them.
    is_pipelined: bool = False
    max_adapters: int = 8  # distinct LoRA adapters among the running requests
    # No chunked prefill, as for an encoder. A step's first prompt may then exceed its budget.
    has_whole_prompts: bool = False
    is_chunk_given: bool = True  # or else steps are sized by time even with no SLO


class _Work(NamedTuple):
    """What a step is to compute of one sequence, before any drafts."""

    sequence: Sequence
    lease: Lease
    tokens: "array[int]"
    is_pending: bool  # its one token is a placeholder


class _ScheduledSequence(NamedTuple):
    """One sequence's share of a step."""

    sequence: Sequence
    lease: Lease
    end: int  # before its drafts
    rows: range  # of the step, without the drafts' rows, which follow
    scores: range  # the indices of its sample rows that give prompt logprobs
    drafts: list[int]


@dataclass
class _Step:
    parts: list[_ScheduledSequence] = field(default_factory=list)
    samples: dict[Sequence, int] = field(default_factory=dict)  # the index of each one's first row for a new token
    pending_masks: list[_ScheduledSequence] = field(default_factory=list)  # until the runner has been sent them
    has_drafts: bool = False
    is_too_long_to_overlap: bool = False
    rows: int = 0
    work: StepWork | None = None  # None if its time says nothing of other steps'
    first_outputs: list[tuple[Sequence, Output]] = field(default_factory=list)  # to give out when it ends

    @property
    def blocks_planning(self) -> bool:
        """After drafts the next position is unknown, and a sequence whose mask comes too late does not go on."""
        return self.has_drafts or self.is_too_long_to_overlap or bool(self.pending_masks)

    def accepted_drafts(self, part: _ScheduledSequence, result: StepResult) -> int:
        """Those that equal what the model drew, up to the first that does not or that ends the sequence."""
        stops = part.sequence.request.stop_token_ids
        for index, draft in enumerate(part.drafts):
            if result.tokens[self.samples[part.sequence] + index] != draft or draft in stops:
                return index
        return len(part.drafts)


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        limits: SchedulerLimits,
        costs: StepCosts,
        tiers: Tiers | None,
        speculator: Speculator | None,
    ) -> None:
        self._tiers = tiers
        self._speculator = speculator
        self._pool = pool
        self._limits = limits
        self._steps: deque[_Step] = deque()
        self._held = HeldOutputs()
        self.waiting = WaitingQueue(limits.policy, lambda sequence: len(cached_prefix(pool, sequence).path))
        self.running: list[Sequence] = []  # those with a lease, oldest first
        self._admission = Admission(
            self.running,
            pool,
            tiers,
            max_running_requests=limits.max_running_requests,
            chunk_tokens=limits.chunk_tokens,
            max_adapters=limits.max_adapters,
        )
        stages = limits.steps_in_flight if limits.is_pipelined else 1
        self._costs = costs
        self._pacer = Pacer(costs, limits.chunk_tokens, limits.is_chunk_given, stages, self.cached_tokens)
        self._has_had_slo = False
        self._is_step_full = False
        self.is_paused = False
        self.computed_tokens = 0
        self.retractions = 0
        self.draft_counts = DraftCounts()

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps) + (self._speculator.steps_in_flight if self._speculator else 0)

    @property
    def awaits_masks(self) -> bool:
        return self._held.awaits_masks

    @property
    def step_awaits_masks(self) -> bool:
        return bool(self._steps and self._steps[0].pending_masks)

    @property
    def is_full(self) -> bool:
        """Whether requests wait for pages, for a place in the batch, or for time that the streams leave in a step."""
        return bool(self.waiting) and (self._admission.is_full or self._is_step_full)

    def add(self, sequence: Sequence) -> None:
        self._has_had_slo |= sequence.request.slo is not None
        self._pacer.on_arrival()
        self.waiting.add(sequence)
        if self._tiers:
            self._tiers.on_queued(sequence)

    def find(self, request_id: str) -> Sequence | None:
        return next((found for found in chain(self.running, self.waiting) if found.request.id == request_id), None)

    def remove(self, sequence: Sequence) -> None:
        """Remove a running or waiting sequence. Steps in flight keep its pages until they end."""
        if constraint := sequence.request.constraint:
            constraint.release()
            self._held.pop(sequence)
        if self._speculator:
            self._speculator.forget(sequence)
        if sequence.lease is not None:
            if self._tiers:
                self._tiers.on_leaving(sequence.lease)
            self.running.remove(sequence)
            self._pool.release(sequence.lease)
            sequence.lease = None
        else:
            self.waiting.discard(sequence)
            if self._tiers:
                self._tiers.forget(sequence)

    def admit(self, now_s: float) -> list[Sequence]:
        """Start as many waiting sequences as there is room for, and return them."""
        if self._has_had_slo and len(self._steps) < self._limits.steps_in_flight:
            self._pacer.triage(self.running, self.waiting, self._next_start_s(now_s))
        if self._tiers:
            self._tiers.write_back(len(self.running))  # early, because decoding evicts pages without waiting
        return self._admission.admit(self.waiting) if self.waiting and not self.is_paused else []

    def plan_step(self, now_s: float) -> StepPlan | None:
        """The next step, if there is room in flight and anything can be computed."""
        if self.is_paused or len(self._steps) >= self._limits.steps_in_flight:
            return None
        if self._steps and self._steps[-1].blocks_planning and not self._limits.is_pipelined:
            return None
        if self._speculator and self._speculator.steps_in_flight:
            return None
        budget = self._pacer.budget(
            self.running, self._joining, self._next_start_s(now_s) if self._has_had_slo else now_s
        )
        self._is_step_full = budget.is_full
        work = self._choose_work(budget.prompt_tokens)
        if not (work or budget.prompt_tokens or self._steps):
            work = self._choose_work(1)  # the streams cannot advance, and may be waiting for a prompt's pages
        if not work or (drafts := self._choose_drafts(work, budget.limit_s)) is None:
            return None
        step = _Step()
        sample_rows: list[SampleRow] = []
        segments = [self._schedule(each, drafts.get(each.sequence, []), step, sample_rows) for each in work]
        self._steps.append(step)
        plan = StepPlan(tuple(segments), tuple(sample_rows), core_weight=budget.core_weight)
        step.work = None if any(segment.tiles for segment in segments) else StepWork.of(plan)
        if self._has_had_slo and step.work:
            step.is_too_long_to_overlap = self._pacer.is_too_long_to_overlap(step.work, self.running)
        return plan

    def _choose_work(self, budget_tokens: int) -> list[_Work]:
        """A token of each decoding sequence and a chunk of prompt tokens, as far as the pool has pages for them."""
        work, decode_rows, has_prompt = [], len(self.running), False
        if self._limits.is_pipelined:
            decode_rows = -(-sum(not each.awaits_peer for each in self.running) // self._limits.steps_in_flight)
        for sequence in on_time_first(self.running):
            lease, start = sequence.lease, sequence.planned
            assert lease is not None
            if not sequence.awaits_peer and sequence.awaits_grammar():
                continue
            pending = self._pending_token(sequence)
            tokens = array("i", (pending,)) if pending is not None else self._chunk(sequence, budget_tokens, has_prompt)
            end = start + len(tokens)
            is_prompt = len(sequence.tokens) - start > 1
            if not tokens or not (is_prompt or decode_rows) or not self._pool.prepare(lease, start, end):
                continue
            work.append(_Work(sequence, lease, tokens, pending is not None))
            if is_prompt:
                # A tile is encoded whole, however few of its tokens the step has.
                tile_tokens = sum(tile.token_count for tile in sequence.tiles(start, end))
                budget_tokens -= min(max(len(tokens), tile_tokens), budget_tokens)
                has_prompt = True
            else:
                decode_rows -= 1
        return work

    def _choose_drafts(self, work: list[_Work], limit_s: float) -> dict[Sequence, list[int]] | None:
        """None if the step is to wait: for the tokens that drafts would follow, or for the draft model."""
        if (speculator := self._speculator) is None:
            return {}
        decoding = [each.sequence for each in work if each.sequence.is_decoding]
        lone = [each.sequence.planned + 1 for each in work if len(each.tokens) == 1]
        step_work = StepWork.decoding(len(lone), sum(lone))
        for chunk in (each for each in work if len(each.tokens) > 1):
            step_work = step_work.with_chunk(chunk.sequence.planned, len(chunk.tokens))
        load = StepLoad(decoding, step_work, limit_s, self._joining)
        if self._steps and not self._limits.is_pipelined:
            return None if speculator.would_draft(load, self.running) else {}
        if speculator.start_round(load, self.running):
            return None
        chosen = {}
        for sequence, wanted in speculator.choose(load).items():
            drafts = wanted[: self._pool.draft_room(len(wanted))]
            if sequence.lease and self._pool.prepare_drafts(sequence.lease, len(sequence.tokens), len(drafts)):
                chosen[sequence] = drafts
        return chosen

    def _schedule(self, work: _Work, drafts: list[int], step: _Step, sample_rows: list[SampleRow]) -> Segment:
        """Adds one sequence to the step, and its rows to `sample_rows`."""
        sequence, lease, tokens, is_pending = work
        request, start, first_score = sequence.request, sequence.planned, len(sample_rows)
        end, rows = start + len(tokens), range(step.rows, step.rows + len(tokens))
        embeddings = b""
        tiles: tuple[Tile, ...] = ()
        if start < sequence.given_length:
            embeddings, tiles = sequence.embeddings(start, end), sequence.tiles(start, end)
            sample_rows += sequence.scoring_rows(start, end, rows.start)
        scores = range(first_score, len(sample_rows))
        step.parts.append(_ScheduledSequence(sequence, lease.hold(), end, rows, scores, drafts))
        if end >= len(sequence.tokens):
            step.samples[sequence] = len(sample_rows)
            step.has_drafts |= bool(drafts)
            if is_pending and request.constraint:
                step.pending_masks.append(step.parts[-1])
            for count in range(len(drafts) + 1):
                unknown = tokens if is_pending else array("i", drafts[:count])
                sample_rows.append(sequence.next_sample_row(rows[-1] + count, unknown))
        step.rows += len(tokens) + len(drafts)
        self.computed_tokens += len(tokens)
        sequence.planned = end + len(drafts)
        return Segment(
            start,
            tokens + array("i", drafts) if drafts else tokens,
            lease.pages[:],
            embeddings,
            lease.state.pages[:],
            request.adapter,
            tiles,
            sequence.rotary_positions(start, sequence.planned),
            request.token_types[start:end],
            draft_state_pages=tuple(lease.state.draft_pages),
        )

    def retract(self) -> bool:
        """Preempt the youngest running sequence to free its pages. Returns whether it did.

        The sequence keeps its tokens and later recomputes their KV, so its output does not change.
        """
        stalled = [sequence for sequence in self.running if not sequence.awaits_peer]
        if self.steps_in_flight or not stalled:
            return False
        youngest = stalled[-1]
        if not self.is_paused and any(sequence.awaits_grammar() for sequence in stalled):
            return False  # that sequence can run as soon as its mask comes
        self._retract(youngest)
        return True

    def take_masks(self) -> StepMasks | None:
        """The pending masks of the step that is running, once all have come. Call `release_outputs` first."""
        if not self.step_awaits_masks or self._late_for_masks():
            return None
        step, masks = self._steps[0], []
        for part in step.pending_masks:
            constraint = part.sequence.request.constraint
            masks.append(constraint.allowed() if constraint and part.sequence.lease is part.lease else b"")
        step.pending_masks = []
        return StepMasks(masks)

    def give_up_masks(self) -> None:
        """Retracts those whose masks hold up the running step. It has advanced their recurrent state already."""
        for sequence in self._late_for_masks() if self._steps else ():
            self._retract(sequence)

    def non_finite_sequences(self, result: StepResult) -> list[Sequence]:
        """The running sequences that have such a row in the oldest step. A rejected draft's row does not count."""
        step, rows = self._steps[0], set(result.non_finite_rows)
        return [
            part.sequence
            for part in step.parts
            if part.sequence.lease is part.lease
            and not rows.isdisjoint(range(part.rows.start, part.rows.stop + step.accepted_drafts(part, result)))
        ]

    def finish_step(
        self, result: StepResult, seconds: float | None, on_progress: Callable[[Sequence, Output | None], None]
    ) -> None:
        """Apply the oldest step's result. `on_progress` sees each sequence while it still has its pages."""
        step = self._steps.popleft()
        self._held.on_step_finished()
        if seconds and step.work:
            self._costs.record(step.work, seconds)
        self._costs.count_step()
        if self._speculator:
            self._speculator.finish_step()
        for sequence, first_output in step.first_outputs:
            if sequence.lease is not None:
                on_progress(sequence, first_output)
        for part in step.parts:
            sequence, lease, end, _, scores, drafts = part
            if sequence.lease is lease:  # or else it ended while the step ran
                accepted, output = step.accepted_drafts(part, result), None
                if scores:
                    sequence.prompt_logprobs += filter(None, result.logprobs[scores.start : scores.stop])
                index = step.samples.get(sequence)
                if index is not None and drafts:
                    self._rewind(part, accepted)
                    for row in range(index, index + accepted):  # no grammar ends on these, so none is held
                        on_progress(sequence, sequence.accept(result.tokens[row], result.logprobs[row]))
                self.mark_computed(sequence, end + accepted)
                if index is not None:
                    output = self.accept(
                        sequence, result.tokens[index + accepted], result.logprobs[index + accepted], accepted
                    )
                on_progress(sequence, output)
                if output is not None and output.finish:
                    self.remove(sequence)
            self._pool.release(lease)

    def finish_draft_step(self, result: StepResult, seconds: float | None) -> None:
        assert self._speculator is not None
        for sequence in self._speculator.finish_draft_step(result, seconds):
            self._held.on_drafted(sequence)

    def accept(
        self, sequence: Sequence, token: int | None, logprobs: Logprobs | None, accepted_drafts: int = 0
    ) -> Output | None:
        """Give a sequence its next token. Under a grammar, the output comes later, from `release_outputs`."""
        output = sequence.accept(token, logprobs)
        if self._speculator and not output.finish:
            self._speculator.on_tokens(sequence, accepted_drafts + 1)
        if sequence.request.constraint is None or sequence.first_token_only:
            return output
        self._held.hold(sequence, output)
        return None

    def accept_from_peer(self, sequence: Sequence, token: int | None, logprobs: Logprobs | None) -> Output | None:
        """Under an SLO the token waits for the steps in flight, which would otherwise all count as its first gap."""
        output = self.accept(sequence, token, logprobs)
        if output and not output.finish and sequence.request.slo and self._steps:
            self._steps[-1].first_outputs.append((sequence, output))
            return None
        return output

    def release_outputs(self) -> list[Output]:
        """The held outputs whose grammars have caught up. Call this before planning each step."""
        outputs = []
        for sequence, output in self._held.take_ready():
            if output.finish:
                self.remove(sequence)
            outputs.append(output)
        return outputs

    def mark_computed(self, sequence: Sequence, token_count: int) -> None:
        assert sequence.lease is not None
        sequence.computed = token_count
        sequence.planned = max(sequence.planned, token_count)
        published_pages = len(sequence.lease.path)
        self._pool.publish(sequence.lease, sequence.content, token_count)
        if self._tiers:
            self._tiers.on_published(sequence.lease, published_pages)

    def can_prefill(self, sequences: Iterable[Sequence], max_tokens: int) -> bool:
        """Whether, with these added, this worker would have at most that many prompt tokens left to compute."""
        backlog = sum(len(other.tokens) - other.computed - 1 for other in self.running if not other.awaits_peer)
        unstarted = chain(sequences, (other for other in self.waiting if not other.awaits_peer))
        uncached = (len(each.tokens) - self.cached_tokens(each) for each in unstarted)
        return all(total <= max_tokens for total in accumulate(uncached, initial=backlog))

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(cached_prefix(self._pool, sequence).path) * self._pool.page_size

    def holds(self) -> Iterator[Lease]:
        yield from (sequence.lease for sequence in self.running if sequence.lease is not None)
        yield from (part.lease for step in self._steps for part in step.parts)

    @property
    def _joining(self) -> int:
        """The waiting sequences that will soon be streams."""
        if not self.waiting or self._admission.is_full:
            return 0
        return sum(
            each.will_grow for each in islice(self.waiting, self._limits.max_running_requests - len(self.running))
        )

    def _next_start_s(self, now_s: float) -> float:
        """A step is mostly planned as the one before it starts."""
        queued = self._steps if self._costs.is_measured else ()
        return now_s + sum(self._costs.seconds(step.work) for step in queued if step.work)

    def _late_for_masks(self) -> list[Sequence]:
        parts = self._steps[0].pending_masks
        return [part.sequence for part in parts if part.sequence.lease is part.lease and part.sequence.awaits_grammar()]

    def _retract(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.remove(sequence)
        if held:
            self._held.put_back(sequence, held)
        self.waiting.put_back(sequence)
        if self._tiers:
            self._tiers.on_retracted(sequence)
        sequence.retractions += 1
        self.retractions += 1

    def _rewind(self, part: _ScheduledSequence, accepted: int) -> None:
        self._pool.rewind(part.lease, part.end, accepted)
        part.sequence.planned = part.end + accepted
        part.sequence.draft_counts = part.sequence.draft_counts.after_step(len(part.drafts), accepted)
        self.draft_counts = self.draft_counts.after_step(len(part.drafts), accepted)
        self.computed_tokens += accepted

    def _pending_token(self, sequence: Sequence) -> int | None:
        """A placeholder for the sequence's next token, if the latest step is still sampling it and it needs KV."""
        if self._limits.is_pipelined or ((constraint := sequence.request.constraint) and not constraint.is_fast):
            return None
        if self._steps and sequence.planned == len(sequence.tokens) and sequence.will_grow:
            index = self._steps[-1].samples.get(sequence)
            return None if index is None else pending_token(index)
        return None

    def _chunk(self, sequence: Sequence, budget_tokens: int, follows_prompt: bool) -> "array[int]":
        """The known tokens to compute next. A lone token, as in decoding, needs no budget."""
        if sequence.awaits_peer:
            return array("i")
        start = sequence.planned
        if self._limits.has_whole_prompts:
            fits = len(sequence.tokens) <= budget_tokens or not follows_prompt
            return sequence.tokens[start:] if fits else array("i")
        count = 1 if len(sequence.tokens) - start == 1 else budget_tokens
        return sequence.tokens[start : start + count]
