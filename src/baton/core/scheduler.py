"""Which requests get pages, and which of their tokens each step computes."""

from array import array
from bisect import bisect_left
from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

from msgspec.structs import replace

from baton.core.pages import Headroom, Lease, PagePool, Prefix
from baton.core.queue import SchedulePolicy, WaitingQueue
from baton.core.request import Output
from baton.core.sequence import Sequence
from baton.core.step import Logprobs, SampleRow, Segment, StepPlan, StepResult, Tile, pending_token
from baton.core.tiers import Tiers

_MAX_MATCHED_PAGES = 2**14  # in one round of admission, which all streams wait for


@dataclass(frozen=True)
class SchedulerLimits:
    max_running_requests: int
    chunk_tokens: int  # prompt tokens in one step; rows that decode come on top
    steps_in_flight: int  # 1 is synchronous, 2 plans each step while the one before it runs
    policy: SchedulePolicy = "fcfs"
    # A step's tokens are then sampled far from where the next one starts, so each has its own share of the answers.
    is_pipelined: bool = False
    max_adapters: int = 8  # among the running requests


class _ScheduledSequence(NamedTuple):
    """One generation's share of a step."""

    sequence: Sequence
    lease: Lease
    end: int
    rows: range  # of the step
    scores: range  # its readouts that score the prompt


@dataclass
class _Step:
    parts: list[_ScheduledSequence] = field(default_factory=list)
    samples: dict[Sequence, int] = field(default_factory=dict)  # the readout of each new token
    blocks_planning: bool = False  # a grammar needs its token before it can say what may follow


class Scheduler:
    def __init__(self, pool: PagePool, limits: SchedulerLimits, tiers: Tiers | None = None) -> None:
        self._tiers = tiers
        self._pool = pool
        self._limits = limits
        self._steps: deque[_Step] = deque()
        self._held: dict[Sequence, Output] = {}  # until a grammar has said whether their token ends the answer
        self._held_by_last_step: list[Sequence] = []
        self.waiting = WaitingQueue(limits.policy, lambda sequence: len(self._cached_prefix(sequence).path))
        self.is_paused = False
        self.running: list[Sequence] = []  # those with a lease, oldest first
        self.computed_tokens = 0
        self.retractions = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def awaits_masks(self) -> bool:
        """Whether a step that was planned now would leave out answers of the last one, for want of their masks."""
        return any(each in self._held and each.awaits_grammar() for each in self._held_by_last_step)

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        if self._tiers:
            self._tiers.on_queued(sequence)

    def find(self, request_id: str) -> Sequence | None:
        return next((found for found in chain(self.running, self.waiting) if found.request.id == request_id), None)

    def remove(self, sequence: Sequence) -> None:
        """Forget a generation, wherever it is. Steps in flight keep its pages until they end."""
        if constraint := sequence.request.constraint:
            constraint.release()
            self._held.pop(sequence, None)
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
        """Give pages to waiting generations, in order, and return those that got them."""
        tiers = self._tiers
        if tiers:
            tiers.has_written_back(len(self.running))  # ahead of the answers, which do not wait for it
        is_full = len(self.running) >= self._limits.max_running_requests
        if not self.waiting or self.is_paused or (is_full and not tiers):
            return []
        admitted: list[Sequence] = []
        # Admitting no more than the next step can start on lets the others find a fuller cache.
        backlog_tokens = sum(self._unplanned_prompt_tokens(other) for other in self.running)
        # A page for each answer under way, or a newcomer would be retracted at once.
        headroom_pages = sum(other.will_grow for other in self.running)
        headroom_states = (
            sum(self._missing_states(other, other.planned) for other in self.running) if self._pool.states else 0
        )
        queue, matched_pages = self.waiting.in_order(), 0
        if tiers:
            tiers.start_loads(queue, Headroom(headroom_pages, headroom_states))
        for sequence in queue:
            if tiers and tiers.is_fetching(sequence):
                continue
            if len(self.running) >= self._limits.max_running_requests or (tiers and tiers.awaits_room(sequence)):
                break
            if backlog_tokens >= self._limits.chunk_tokens and not sequence.awaits_peer:
                break
            if not self._has_room_for(sequence.request.adapter):
                break  # letting others pass it could keep it out for good
            if _is_still_waiting(sequence):
                continue
            if matched_pages > _MAX_MATCHED_PAGES:
                break
            prefix = self._cached_prefix(sequence)
            matched_pages += prefix.known_pages
            if any(self._waits_for_page(sequence, index) for index in {len(prefix.path), prefix.known_pages}):
                continue
            if tiers and tiers.looks_again(sequence, len(prefix.path)):
                continue
            if tiers and not tiers.has_written_back(self._pool.pages_for(len(sequence.tokens)) - len(prefix.path)):
                break
            cached_tokens = len(prefix.path) * self._pool.page_size
            headroom = Headroom(headroom_pages, headroom_states + self._missing_states(sequence, cached_tokens))
            sequence.lease = self._pool.lease(prefix, len(sequence.tokens), sequence.resume_at, headroom)
            if sequence.lease is None:
                break
            sequence.computed = sequence.planned = cached_tokens
            if not sequence.retractions:
                sequence.cached_tokens = cached_tokens
            if tiers:
                tiers.on_admitted(sequence, sequence.lease)
            backlog_tokens += self._unplanned_prompt_tokens(sequence)
            headroom_pages += sequence.will_grow
            headroom_states += self._missing_states(sequence, cached_tokens)
            self.running.append(sequence)
            admitted.append(sequence)
        self.waiting.take(admitted)
        return admitted

    def plan_step(self) -> StepPlan | None:
        """The next step, if there is room in flight and anything can be computed."""
        if self.is_paused or len(self._steps) >= self._limits.steps_in_flight:
            return None
        if self._steps and self._steps[-1].blocks_planning:  # or that answer would get only every other step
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
                budget_tokens -= len(tokens)
            else:
                decode_rows -= 1
            adapter = sequence.request.adapter
            segments.append(Segment(start, tokens, lease.pages[:], embeddings, lease.state.pages[:], adapter, tiles))
            sequence.planned = end
        if not segments:
            return None
        self._steps.append(step)
        self.computed_tokens += rows
        return StepPlan(tuple(segments), tuple(sample_rows))

    def retract(self) -> bool:
        """When nothing can move for want of pages, take back those of the youngest generation.

        It keeps its tokens and later computes their KV again, so its answer does not change.
        """
        stalled = [sequence for sequence in self.running if not sequence.awaits_peer]
        if self._steps or not stalled:
            return False
        youngest = stalled[-1]
        if not self.is_paused and any(sequence.awaits_grammar() for sequence in stalled):
            return False  # that one is about to move
        held = self._held.get(youngest)
        self.remove(youngest)
        if held:
            self._hold(youngest, held)
        self.waiting.put_back(youngest)
        if self._tiers:
            self._tiers.on_retracted(youngest)
        youngest.retractions += 1
        self.retractions += 1
        return True

    def sequences_at(self, rows: abc.Sequence[int]) -> list[Sequence]:
        """Those that have any of these rows of the oldest step, and have not ended."""
        parts = (part for part in self._steps[0].parts if part.sequence.lease is part.lease)
        return [part.sequence for part in parts if not set(part.rows).isdisjoint(rows)]

    def finish_step(self, result: StepResult, on_progress: Callable[[Sequence, Output | None], None]) -> None:
        """Apply the oldest step's result. `on_progress` sees each generation while it still has its pages."""
        step = self._steps.popleft()
        self._held_by_last_step = []
        for sequence, lease, end, _, scores in step.parts:
            if sequence.lease is lease:  # or else it ended while the step ran
                self.mark_computed(sequence, end)
                if scores:
                    sequence.prompt_logprobs += filter(None, result.logprobs[scores.start : scores.stop])
                output = None
                if (sample_row := step.samples.get(sequence)) is not None:
                    output = self.accept(sequence, result.tokens[sample_row], result.logprobs[sample_row])
                on_progress(sequence, output)
                if output is not None and output.finish:
                    self.remove(sequence)
            self._pool.release(lease)

    def accept(self, sequence: Sequence, token: int | None, logprobs: Logprobs | None) -> Output | None:
        """Give a generation its next token. Under a grammar, the output comes later, from `release_outputs`."""
        output = sequence.accept(token, logprobs)
        if sequence.request.constraint is None or sequence.first_token_only:
            return output
        self._hold(sequence, output)
        self._held_by_last_step.append(sequence)
        return None

    def release_outputs(self) -> list[Output]:
        """Those whose grammars have caught up. It must come before each plan."""
        outputs = []
        for sequence in [each for each in self._held if not each.awaits_grammar()]:
            output, constraint = self._held.pop(sequence), sequence.request.constraint
            if constraint and constraint.is_complete:
                output = replace(output, finish="stop")
            if output.finish:
                self.remove(sequence)
            outputs.append(output)
        return outputs

    def mark_computed(self, sequence: Sequence, token_count: int) -> None:
        assert sequence.lease is not None
        sequence.computed = token_count
        sequence.planned = max(sequence.planned, token_count)
        published_pages = len(sequence.lease.path)
        self._pool.publish(sequence.lease, sequence.request.namespace, sequence.tokens, token_count)
        if self._tiers:
            self._tiers.on_published(sequence.lease, published_pages)

    def can_read(self, sequences: Iterable[Sequence], most_tokens: int) -> bool:
        """Whether, with these added, this worker would have at most that many prompt tokens left to compute."""
        backlog = sum(len(other.tokens) - other.computed - 1 for other in self.running if not other.awaits_peer)
        unstarted = chain(sequences, (other for other in self.waiting if not other.awaits_peer))
        uncached = (len(each.tokens) - self.cached_tokens(each) for each in unstarted)
        return all(total <= most_tokens for total in accumulate(uncached, initial=backlog))

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._cached_prefix(sequence).path) * self._pool.page_size

    def holds(self) -> Iterator[Lease]:
        yield from (sequence.lease for sequence in self.running if sequence.lease is not None)
        yield from (part.lease for step in self._steps for part in step.parts)

    def _hold(self, sequence: Sequence, output: Output) -> None:
        assert sequence.request.constraint is not None
        self._held[sequence] = output
        sequence.request.constraint.poll()

    def _cached_prefix(self, sequence: Sequence) -> Prefix:
        namespace = sequence.request.namespace
        return self._pool.match(namespace, sequence.tokens, sequence.reusable_tokens, sequence.resume_at)

    def _has_room_for(self, adapter: int) -> bool:
        if not adapter:
            return True
        return len({adapter, *(other.request.adapter for other in self.running)} - {0}) <= self._limits.max_adapters

    def _missing_states(self, sequence: Sequence, planned: int) -> int:
        """How many more state pages the generation may need at once, before it has a new token's."""
        if not self._pool.states:
            return 0
        known = len(sequence.tokens)
        step_tokens = 1 if sequence.awaits_peer else min(max(known - planned, 1), self._limits.chunk_tokens)
        most = self._pool.states.shape.most_pages(known + sequence.will_grow, step_tokens)
        return max(most - (sequence.lease.state.held if sequence.lease else 0), 0)

    def _pending_token(self, sequence: Sequence) -> int | None:
        """A stand-in for the generation's next token, if the latest step is choosing it and it needs KV."""
        if self._limits.is_pipelined:
            return None
        if self._steps and sequence.planned == len(sequence.tokens) and sequence.will_grow:
            sample_row = self._steps[-1].samples.get(sequence)
            return None if sample_row is None else pending_token(sample_row)
        return None

    @staticmethod
    def _chunk(sequence: Sequence, budget_tokens: int) -> "array[int]":
        """The known tokens to compute next. A lone token, as in decoding, needs no budget."""
        if sequence.awaits_peer:
            return array("i")
        start = sequence.planned
        count = 1 if len(sequence.tokens) - start == 1 else budget_tokens
        return sequence.tokens[start : start + count]

    @staticmethod
    def _unplanned_prompt_tokens(sequence: Sequence) -> int:
        unplanned = len(sequence.tokens) - sequence.planned
        return unplanned if unplanned > 1 and not sequence.awaits_peer else 0

    def _waits_for_page(self, sequence: Sequence, index: int) -> bool:
        """Whether a running generation is about to publish this page of a waiting one, which then notes that."""
        cached_tokens = index * self._pool.page_size
        end = cached_tokens + self._pool.page_size
        if not self._pool.caching or end > sequence.reusable_tokens:
            return False
        for other in self.running:
            # Pages from a peer are published all at once, which is worth the wait only if most are shared.
            shared_end = max(end, (cached_tokens + len(other.tokens)) // 2) if other.awaits_peer else end
            is_computing = other.computed < end and other.request.namespace == sequence.request.namespace
            if is_computing and other.tokens[:shared_end] == sequence.tokens[:shared_end]:
                assert other.lease is not None
                shared_tokens = _shared_length(other, sequence) // self._pool.page_size * self._pool.page_size
                sequence.waits_for = other, other.lease, shared_tokens
                return True
        return False


def _is_still_waiting(sequence: Sequence) -> bool:
    """Spares each waiting generation a walk of the prefix tree at every step."""
    if sequence.waits_for:
        other, lease, tokens = sequence.waits_for
        if other.lease is lease and other.computed < tokens:
            return True
        sequence.waits_for = None
    return False


def _shared_length(running: Sequence, waiting: Sequence) -> int:
    lengths = range(1, min(len(running.tokens), waiting.reusable_tokens) + 1)
    return bisect_left(lengths, True, key=lambda length: running.tokens[:length] != waiting.tokens[:length])
