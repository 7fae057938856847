"""Which requests get pages, and which of their tokens each step computes."""

from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

from msgspec.structs import replace

from baton.core.generation import Generation
from baton.core.pages import Lease, PagePool, Prefix, Spare
from baton.core.queue import SchedulePolicy, WaitingQueue
from baton.core.request import Output
from baton.core.step import Logprobs, Readout, Segment, StepPlan, StepResult, Tile, pending_token
from baton.core.tiers import Tiers

_MAX_MATCHED_PAGES = 2**14  # in one round of admission, which all streams wait for


@dataclass(frozen=True)
class Limits:
    max_running_requests: int
    chunk_tokens: int  # prompt tokens in one step; rows that decode come on top
    steps_in_flight: int  # 1 is synchronous, 2 plans each step while the one before it runs
    policy: SchedulePolicy = "fcfs"
    # A step's tokens are then sampled far from where the next one starts, so each has its own share of the answers.
    is_pipelined: bool = False
    max_adapters: int = 8  # among the running requests


class _Part(NamedTuple):
    """One generation's share of a step."""

    generation: Generation
    lease: Lease
    end: int
    rows: range  # of the step
    scores: range  # its readouts that score the prompt


@dataclass
class _Step:
    parts: list[_Part] = field(default_factory=list)
    samples: dict[Generation, int] = field(default_factory=dict)  # the readout of each new token
    blocks_planning: bool = False  # a grammar needs its token before it can say what may follow


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits, tiers: Tiers | None = None) -> None:
        self._tiers = tiers
        self._pool = pool
        self._limits = limits
        self._steps: deque[_Step] = deque()
        self._held: dict[Generation, Output] = {}  # until a grammar has said whether their token ends the answer
        self._held_by_last_step: list[Generation] = []
        self.waiting = WaitingQueue(limits.policy, lambda generation: len(self._cached_prefix(generation).path))
        self.is_paused = False
        self.running: list[Generation] = []  # those with a lease, oldest first
        self.computed_tokens = 0
        self.retractions = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def awaits_masks(self) -> bool:
        """Whether a step that was planned now would leave out answers of the last one, for want of their masks."""
        return any(each in self._held and each.awaits_grammar() for each in self._held_by_last_step)

    def add(self, generation: Generation) -> None:
        self.waiting.add(generation)
        if self._tiers:
            self._tiers.on_queued(generation)

    def find(self, request_id: str) -> Generation | None:
        return next((found for found in chain(self.running, self.waiting) if found.request.id == request_id), None)

    def remove(self, generation: Generation) -> None:
        """Forget a generation, wherever it is. Steps in flight keep its pages until they end."""
        if constraint := generation.request.constraint:
            constraint.release()
            self._held.pop(generation, None)
        if generation.lease is not None:
            if self._tiers:
                self._tiers.on_leaving(generation.lease)
            self.running.remove(generation)
            self._pool.release(generation.lease)
            generation.lease = None
        else:
            self.waiting.discard(generation)
            if self._tiers:
                self._tiers.forget(generation)

    def admit(self) -> list[Generation]:
        """Give pages to waiting generations, in order, and return those that got them."""
        tiers = self._tiers
        if tiers:
            tiers.has_written_back(len(self.running))  # ahead of the answers, which do not wait for it
        is_full = len(self.running) >= self._limits.max_running_requests
        if not self.waiting or self.is_paused or (is_full and not tiers):
            return []
        admitted: list[Generation] = []
        # Admitting no more than the next step can start on lets the others find a fuller cache.
        backlog_tokens = sum(self._unplanned_prompt_tokens(other) for other in self.running)
        # A page for each answer under way, or a newcomer would be retracted at once.
        spare_pages = sum(other.will_grow for other in self.running)
        spare_tails = (
            sum(self._missing_tails(other, other.planned) for other in self.running) if self._pool.tails else 0
        )
        queue, matched_pages = self.waiting.in_order(), 0
        if tiers:
            tiers.start_loads(queue, Spare(spare_pages, spare_tails))
        for generation in queue:
            if tiers and tiers.is_fetching(generation):
                continue
            if len(self.running) >= self._limits.max_running_requests or (tiers and tiers.awaits_room(generation)):
                break
            if backlog_tokens >= self._limits.chunk_tokens and not generation.awaits_peer:
                break
            if not self._has_room_for(generation.request.adapter):
                break  # letting others pass it could keep it out for good
            if _is_still_waiting(generation):
                continue
            if matched_pages > _MAX_MATCHED_PAGES:
                break
            prefix = self._cached_prefix(generation)
            matched_pages += prefix.known_pages
            if any(self._waits_for_page(generation, index) for index in {len(prefix.path), prefix.known_pages}):
                continue
            if tiers and tiers.looks_again(generation, len(prefix.path)):
                continue
            if tiers and not tiers.has_written_back(self._pool.pages_for(len(generation.tokens)) - len(prefix.path)):
                break
            cached_tokens = len(prefix.path) * self._pool.page_size
            spare = Spare(spare_pages, spare_tails + self._missing_tails(generation, cached_tokens))
            generation.lease = self._pool.lease(prefix, len(generation.tokens), generation.resume_at, spare)
            if generation.lease is None:
                break
            generation.computed = generation.planned = cached_tokens
            if not generation.retractions:
                generation.cached_tokens = cached_tokens
            if tiers:
                tiers.on_admitted(generation, generation.lease)
            backlog_tokens += self._unplanned_prompt_tokens(generation)
            spare_pages += generation.will_grow
            spare_tails += self._missing_tails(generation, cached_tokens)
            self.running.append(generation)
            admitted.append(generation)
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
        readouts: list[Readout] = []
        rows, budget_tokens = 0, self._limits.chunk_tokens
        decode_rows = len(self.running)
        if self._limits.is_pipelined:
            decode_rows = -(-sum(not each.awaits_peer for each in self.running) // self._limits.steps_in_flight)
        for generation in self.running:
            lease, start = generation.lease, generation.planned
            assert lease is not None
            if not generation.awaits_peer and generation.awaits_grammar():
                continue
            pending = self._pending_token(generation)
            tokens = array("i", (pending,)) if pending is not None else self._chunk(generation, budget_tokens)
            end = start + len(tokens)
            is_prompt = len(generation.tokens) - start > 1
            if not tokens or not (is_prompt or decode_rows) or not self._pool.prepare(lease, start, end):
                continue
            first_score, embeddings = len(readouts), b""
            tiles: tuple[Tile, ...] = ()
            if start < generation.given_length:
                embeddings, tiles = generation.embeddings(start, end), generation.tiles(start, end)
                readouts += generation.score_readouts(start, end, rows)
            scores = range(first_score, len(readouts))
            step.parts.append(_Part(generation, lease.hold(), end, range(rows, rows + len(tokens)), scores))
            rows += len(tokens)
            if end >= len(generation.tokens):
                step.samples[generation] = len(readouts)
                step.blocks_planning |= generation.request.constraint is not None and not self._limits.is_pipelined
                readouts.append(generation.sample_readout(rows - 1, pending))
            if is_prompt:
                budget_tokens -= len(tokens)
            else:
                decode_rows -= 1
            adapter = generation.request.adapter
            segments.append(Segment(start, tokens, lease.pages[:], embeddings, lease.tail.pages[:], adapter, tiles))
            generation.planned = end
        if not segments:
            return None
        self._steps.append(step)
        self.computed_tokens += rows
        return StepPlan(tuple(segments), tuple(readouts))

    def retract(self) -> bool:
        """When nothing can move for want of pages, take back those of the youngest generation.

        It keeps its tokens and later computes their KV again, so its answer does not change.
        """
        stalled = [generation for generation in self.running if not generation.awaits_peer]
        if self._steps or not stalled:
            return False
        youngest = stalled[-1]
        if not self.is_paused and any(generation.awaits_grammar() for generation in stalled):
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

    def generations_at(self, rows: Sequence[int]) -> list[Generation]:
        """Those that have any of these rows of the oldest step, and have not ended."""
        parts = (part for part in self._steps[0].parts if part.generation.lease is part.lease)
        return [part.generation for part in parts if not set(part.rows).isdisjoint(rows)]

    def finish_step(self, result: StepResult, on_progress: Callable[[Generation, Output | None], None]) -> None:
        """Apply the oldest step's result. `on_progress` sees each generation while it still has its pages."""
        step = self._steps.popleft()
        self._held_by_last_step = []
        for generation, lease, end, _, scores in step.parts:
            if generation.lease is lease:  # or else it ended while the step ran
                self.mark_computed(generation, end)
                if scores:
                    generation.prompt_logprobs += filter(None, result.logprobs[scores.start : scores.stop])
                output = None
                if (readout := step.samples.get(generation)) is not None:
                    output = self.accept(generation, result.tokens[readout], result.logprobs[readout])
                on_progress(generation, output)
                if output is not None and output.finish:
                    self.remove(generation)
            self._pool.release(lease)

    def accept(self, generation: Generation, token: int | None, logprobs: Logprobs | None) -> Output | None:
        """Give a generation its next token. Under a grammar, the output comes later, from `release_outputs`."""
        output = generation.accept(token, logprobs)
        if generation.request.constraint is None or generation.first_token_only:
            return output
        self._hold(generation, output)
        self._held_by_last_step.append(generation)
        return None

    def release_outputs(self) -> list[Output]:
        """Those whose grammars have caught up. It must come before each plan."""
        outputs = []
        for generation in [each for each in self._held if not each.awaits_grammar()]:
            output, constraint = self._held.pop(generation), generation.request.constraint
            if constraint and constraint.is_complete:
                output = replace(output, finish="stop")
            if output.finish:
                self.remove(generation)
            outputs.append(output)
        return outputs

    def mark_computed(self, generation: Generation, token_count: int) -> None:
        assert generation.lease is not None
        generation.computed = token_count
        generation.planned = max(generation.planned, token_count)
        published_pages = len(generation.lease.path)
        self._pool.publish(generation.lease, generation.request.namespace, generation.tokens, token_count)
        if self._tiers:
            self._tiers.on_published(generation.lease, published_pages)

    def can_read(self, generations: Iterable[Generation], most_tokens: int) -> bool:
        """Whether, with these added, this worker would have at most that many prompt tokens left to compute."""
        backlog = sum(len(other.tokens) - other.computed - 1 for other in self.running if not other.awaits_peer)
        unstarted = chain(generations, (other for other in self.waiting if not other.awaits_peer))
        uncached = (len(each.tokens) - self.cached_tokens(each) for each in unstarted)
        return all(total <= most_tokens for total in accumulate(uncached, initial=backlog))

    def cached_tokens(self, generation: Generation) -> int:
        return len(self._cached_prefix(generation).path) * self._pool.page_size

    def holds(self) -> Iterator[Lease]:
        yield from (generation.lease for generation in self.running if generation.lease is not None)
        yield from (part.lease for step in self._steps for part in step.parts)

    def _hold(self, generation: Generation, output: Output) -> None:
        assert generation.request.constraint is not None
        self._held[generation] = output
        generation.request.constraint.poll()

    def _cached_prefix(self, generation: Generation) -> Prefix:
        namespace = generation.request.namespace
        return self._pool.match(namespace, generation.tokens, generation.reusable_tokens, generation.resume_at)

    def _has_room_for(self, adapter: int) -> bool:
        if not adapter:
            return True
        return len({adapter, *(other.request.adapter for other in self.running)} - {0}) <= self._limits.max_adapters

    def _missing_tails(self, generation: Generation, planned: int) -> int:
        """How many more tail pages the generation may need at once, before it has a new token's."""
        if not self._pool.tails:
            return 0
        known = len(generation.tokens)
        step_tokens = 1 if generation.awaits_peer else min(max(known - planned, 1), self._limits.chunk_tokens)
        most = self._pool.tails.shape.most_pages(known + generation.will_grow, step_tokens)
        return max(most - (generation.lease.tail.held if generation.lease else 0), 0)

    def _pending_token(self, generation: Generation) -> int | None:
        """A stand-in for the generation's next token, if the latest step is choosing it and it needs KV."""
        if self._limits.is_pipelined:
            return None
        if self._steps and generation.planned == len(generation.tokens) and generation.will_grow:
            readout = self._steps[-1].samples.get(generation)
            return None if readout is None else pending_token(readout)
        return None

    @staticmethod
    def _chunk(generation: Generation, budget_tokens: int) -> "array[int]":
        """The known tokens to compute next. A lone token, as in decoding, needs no budget."""
        if generation.awaits_peer:
            return array("i")
        start = generation.planned
        count = 1 if len(generation.tokens) - start == 1 else budget_tokens
        return generation.tokens[start : start + count]

    @staticmethod
    def _unplanned_prompt_tokens(generation: Generation) -> int:
        unplanned = len(generation.tokens) - generation.planned
        return unplanned if unplanned > 1 and not generation.awaits_peer else 0

    def _waits_for_page(self, generation: Generation, index: int) -> bool:
        """Whether a running generation is about to publish this page of a waiting one, which then notes that."""
        cached_tokens = index * self._pool.page_size
        end = cached_tokens + self._pool.page_size
        if not self._pool.caching or end > generation.reusable_tokens:
            return False
        for other in self.running:
            # Pages from a peer are published all at once, which is worth the wait only if most are shared.
            shared_end = max(end, (cached_tokens + len(other.tokens)) // 2) if other.awaits_peer else end
            is_computing = other.computed < end and other.request.namespace == generation.request.namespace
            if is_computing and other.tokens[:shared_end] == generation.tokens[:shared_end]:
                assert other.lease is not None
                shared_tokens = _shared_length(other, generation) // self._pool.page_size * self._pool.page_size
                generation.waits_for = other, other.lease, shared_tokens
                return True
        return False


def _is_still_waiting(generation: Generation) -> bool:
    """Spares each waiting generation a walk of the prefix tree at every step."""
    if generation.waits_for:
        other, lease, tokens = generation.waits_for
        if other.lease is lease and other.computed < tokens:
            return True
        generation.waits_for = None
    return False


def _shared_length(running: Generation, waiting: Generation) -> int:
    lengths = range(1, min(len(running.tokens), waiting.reusable_tokens) + 1)
    return bisect_left(lengths, True, key=lambda length: running.tokens[:length] != waiting.tokens[:length])
