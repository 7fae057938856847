"""Continuous batching with chunked prefill: which tokens of which sequences each step computes.

Every step mixes decode tokens with a chunk of prompt tokens. With overlap scheduling, a step is planned while the one
before it still runs. When pages run out, the youngest sequence is retracted (preempted, and later recomputed).
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

from baton.core.admission import Admission, cached_prefix
from baton.core.held_outputs import HeldOutputs
from baton.core.pages import Lease, PagePool
from baton.core.queue import SchedulePolicy, WaitingQueue
from baton.core.request import Output
from baton.core.sequence import Sequence
from baton.core.step import Logprobs, SampleRow, Segment, StepPlan, StepResult, Tile, pending_token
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
    # No chunked prefill, as for an encoder. A step's first prompt may then exceed `chunk_tokens`.
    has_whole_prompts: bool = False


class _ScheduledSequence(NamedTuple):
    """One sequence's share of a step."""

    sequence: Sequence
    lease: Lease
    end: int
    rows: range  # of the step
    scores: range  # the indices of its sample rows that give prompt logprobs


@dataclass
class _Step:
    parts: list[_ScheduledSequence] = field(default_factory=list)
    samples: dict[Sequence, int] = field(default_factory=dict)  # the index of the sample row of each new token
    blocks_planning: bool = False  # a grammar needs this step's token to compute the next mask


class Scheduler:
    def __init__(self, pool: PagePool, limits: SchedulerLimits, tiers: Tiers | None = None) -> None:
        self._tiers = tiers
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
        self.is_paused = False
        self.computed_tokens = 0
        self.retractions = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def awaits_masks(self) -> bool:
        return self._held.awaits_masks

    def add(self, sequence: Sequence) -> None:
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

    def admit(self) -> list[Sequence]:
        """Start as many waiting sequences as there is room for, and return them."""
        if self._tiers:
            self._tiers.write_back(len(self.running))  # early, because decoding evicts pages without waiting
        return self._admission.admit(self.waiting) if self.waiting and not self.is_paused else []

    def plan_step(self) -> StepPlan | None:
        """The next step, if there is room in flight and anything can be computed."""
        if self.is_paused or len(self._steps) >= self._limits.steps_in_flight:
            return None
        if self._steps and self._steps[-1].blocks_planning:  # or a constrained sequence would miss every other step
            return None
        step = _Step()
        segments: list[Segment] = []
        sample_rows: list[SampleRow] = []
        rows, budget_tokens = 0, self._limits.chunk_tokens
        decode_rows = len(self.running)
        if self._limits.is_pipelined:
            decode_rows = -(-sum(not each.awaits_peer for each in self.running) // self._limits.steps_in_flight)
        for sequence in self.running:
            lease, start = sequence.lease, sequence.planned
            assert lease is not None
            if not sequence.awaits_peer and sequence.awaits_grammar():
                continue
            pending = self._pending_token(sequence)
            tokens = array("i", (pending,)) if pending is not None else self._chunk(sequence, budget_tokens)
            end = start + len(tokens)
            is_prompt = len(sequence.tokens) - start > 1
            if not tokens or not (is_prompt or decode_rows) or not self._pool.prepare(lease, start, end):
                continue
            first_score, embeddings = len(sample_rows), b""
            tiles: tuple[Tile, ...] = ()
            if start < sequence.given_length:
                embeddings, tiles = sequence.embeddings(start, end), sequence.tiles(start, end)
                sample_rows += sequence.scoring_rows(start, end, rows)
            scores = range(first_score, len(sample_rows))
            step.parts.append(_ScheduledSequence(sequence, lease.hold(), end, range(rows, rows + len(tokens)), scores))
            rows += len(tokens)
            if end >= len(sequence.tokens):
                step.samples[sequence] = len(sample_rows)
                step.blocks_planning |= sequence.request.constraint is not None and not self._limits.is_pipelined
                sample_rows.append(sequence.next_sample_row(rows - 1, pending))
            if is_prompt:
                # A tile is encoded whole, however few of its tokens the step has.
                budget_tokens -= min(max(len(tokens), sum(tile.token_count for tile in tiles)), budget_tokens)
            else:
                decode_rows -= 1
            request, tables = sequence.request, (lease.pages[:], lease.state.pages[:])
            segments.append(
                Segment(
                    start,
                    tokens,
                    tables[0],
                    embeddings,
                    tables[1],
                    request.adapter,
                    tiles,
                    sequence.rotary_positions(start, end),
                    request.token_types[start:end],
                )
            )
            sequence.planned = end
        if not segments:
            return None
        self._steps.append(step)
        self.computed_tokens += rows
        return StepPlan(tuple(segments), tuple(sample_rows))

    def retract(self) -> bool:
        """Preempt the youngest running sequence to free its pages. Returns whether it did.

        The sequence keeps its tokens and later recomputes their KV, so its output does not change.
        """
        stalled = [sequence for sequence in self.running if not sequence.awaits_peer]
        if self._steps or not stalled:
            return False
        youngest = stalled[-1]
        if not self.is_paused and any(sequence.awaits_grammar() for sequence in stalled):
            return False  # that sequence can run as soon as its mask comes
        held = self._held.pop(youngest)
        self.remove(youngest)
        if held:
            self._held.put_back(youngest, held)
        self.waiting.put_back(youngest)
        if self._tiers:
            self._tiers.on_retracted(youngest)
        youngest.retractions += 1
        self.retractions += 1
        return True

    def sequences_at(self, rows: list[int]) -> list[Sequence]:
        """The running sequences that own any of these rows of the oldest step."""
        parts = (part for part in self._steps[0].parts if part.sequence.lease is part.lease)
        return [part.sequence for part in parts if not set(part.rows).isdisjoint(rows)]

    def finish_step(self, result: StepResult, on_progress: Callable[[Sequence, Output | None], None]) -> None:
        """Apply the oldest step's result. `on_progress` sees each sequence while it still has its pages."""
        step = self._steps.popleft()
        self._held.on_step_finished()
        for sequence, lease, end, _, scores in step.parts:
            if sequence.lease is lease:  # or else it ended while the step ran
                self.mark_computed(sequence, end)
                if scores:
                    sequence.prompt_logprobs += filter(None, result.logprobs[scores.start : scores.stop])
                output = None
                if (index := step.samples.get(sequence)) is not None:
                    output = self.accept(sequence, result.tokens[index], result.logprobs[index])
                on_progress(sequence, output)
                if output is not None and output.finish:
                    self.remove(sequence)
            self._pool.release(lease)

    def accept(self, sequence: Sequence, token: int | None, logprobs: Logprobs | None) -> Output | None:
        """Give a sequence its next token. Under a grammar, the output comes later, from `release_outputs`."""
        output = sequence.accept(token, logprobs)
        if sequence.request.constraint is None or sequence.first_token_only:
            return output
        self._held.hold(sequence, output)
        return None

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

    def _pending_token(self, sequence: Sequence) -> int | None:
        """A placeholder for the sequence's next token, if the latest step is still sampling it and it needs KV."""
        if self._limits.is_pipelined:
            return None
        if self._steps and sequence.planned == len(sequence.tokens) and sequence.will_grow:
            index = self._steps[-1].samples.get(sequence)
            return None if index is None else pending_token(index)
        return None

    def _chunk(self, sequence: Sequence, budget_tokens: int) -> "array[int]":
        """The known tokens to compute next. A lone token, as in decoding, needs no budget."""
        if sequence.awaits_peer:
            return array("i")
        start = sequence.planned
        if self._limits.has_whole_prompts:
            fits = len(sequence.tokens) <= budget_tokens or budget_tokens == self._limits.chunk_tokens
            return sequence.tokens[start:] if fits else array("i")
        count = 1 if len(sequence.tokens) - start == 1 else budget_tokens
        return sequence.tokens[start : start + count]
