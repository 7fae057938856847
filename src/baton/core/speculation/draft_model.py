"""Drafting with a small model, which has a KV pool and a prefix cache of its own.

Nothing of it is handed off or stored. It computes whatever tokens of a sequence it lacks, so it needs no help after a
handoff, a cache hit or a retraction.
"""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from baton.core.costs import StepWork
from baton.core.pages import Headroom, Lease, PagePool
from baton.core.sequence import Sequence
from baton.core.speculation.drafts import draft_sample_row
from baton.core.step import SampleRow, Segment, StepPlan, StepResult, pending_token


class DraftLimits(NamedTuple):
    vocab_size: int
    context_tokens: int
    max_rows: int


@dataclass(eq=False)
class _DraftState:
    computed: int  # of the sequence's own tokens; before it has a lease, those that were cached
    lease: Lease | None = None
    is_refused: bool = False
    drafts: list[int] = field(default_factory=list)  # what follows the computed tokens; all but the last have KV


class _Share(NamedTuple):
    """One sequence's part in a round."""

    sequence: Sequence
    progress: _DraftState
    lease: Lease


class DraftModel:
    def __init__(self, pool: PagePool, limits: DraftLimits) -> None:
        self.pool = pool
        self.max_rows = limits.max_rows
        self._limits = limits
        self._progress: dict[Sequence, _DraftState] = {}
        self._work_in_flight: deque[StepWork] = deque()
        self._drafting: list[_Share] = []
        self._catching_up: list[_Share] = []

    @property
    def steps_in_flight(self) -> int:
        return len(self._work_in_flight)

    def missing_tokens(self, sequence: Sequence) -> int | None:
        if (progress := self._progress.get(sequence)) is None:
            cached_pages = len(self.pool.match(sequence.content, len(sequence.tokens) - 1, None).path)
            progress = self._progress[sequence] = _DraftState(cached_pages * self.pool.page_size)
        if progress.is_refused or len(sequence.tokens) >= self._limits.context_tokens:
            return None
        return len(sequence.tokens) - progress.computed

    def drafts_of(self, sequence: Sequence) -> list[int]:
        return self._progress[sequence].drafts if sequence in self._progress else []

    def plan_round(self, drafting: list[Sequence], draft_count: int, lagging: list[Sequence]) -> list[StepPlan]:
        segments: list[Segment] = []
        sample_rows: list[SampleRow] = []
        rows = 0
        draft_count = min([draft_count, *(self._limits.context_tokens - len(each.tokens) for each in drafting)])
        if drafting:  # each also needs a page for its own tokens, and none for its last draft
            draft_count = max(self.pool.draft_room(draft_count * len(drafting)) // len(drafting), 1)
        for place, sequence in enumerate([*drafting, *lagging]):
            if not (share := self._share(sequence)):
                continue
            start, known = share.progress.computed, len(sequence.tokens)
            is_drafting = place < len(drafting) and known - start <= self.max_rows - rows
            end = known if is_drafting else min(known - 1, start + self.max_rows - rows)
            if end <= start or not self._prepare(share, end, draft_count - 1 if is_drafting else 0):
                continue
            segments.append(_segment(share.lease, start, sequence.tokens[start:end]))
            rows, share.progress.computed = rows + end - start, end
            share.lease.hold()
            (self._drafting if is_drafting else self._catching_up).append(share)
            if is_drafting:
                sample_rows.append(draft_sample_row(sequence, rows - 1, known, self._limits.vocab_size))
        plans = [StepPlan(tuple(segments), tuple(sample_rows))] if segments else []
        plans += [self._later_step(depth) for depth in range(1, draft_count if self._drafting else 0)]
        self._work_in_flight += map(StepWork.of, plans)
        return plans

    def finish_step(self, result: StepResult) -> tuple[StepWork, list[Sequence]]:
        work, drafted = self._work_in_flight.popleft(), []
        for share, token in zip(self._drafting, result.tokens, strict=True):
            share.progress.drafts.append(token)
        if not self._work_in_flight:
            drafted = [each.sequence for each in self._drafting if each.progress.lease is each.lease]
            for sequence, progress, lease in (*self._drafting, *self._catching_up):
                if progress.lease is lease:
                    self.pool.publish(lease, sequence.content, progress.computed)
                self.pool.release(lease)
            self._drafting, self._catching_up = [], []
        return work, drafted

    def rewind(self, sequence: Sequence) -> None:
        if (progress := self._progress.get(sequence)) and progress.lease and progress.drafts:
            kept, taken = 0, sequence.tokens[progress.computed : -1]
            while kept < min(len(progress.drafts) - 1, len(taken)) and progress.drafts[kept] == taken[kept]:
                kept += 1
            self.pool.rewind(progress.lease, progress.computed, kept)
            progress.computed, progress.drafts = progress.computed + kept, []

    def forget(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self._release(progress)

    def holds(self) -> Iterator[Lease]:
        yield from (progress.lease for progress in self._progress.values() if progress.lease)
        yield from (share.lease for share in (*self._drafting, *self._catching_up))

    def _share(self, sequence: Sequence) -> _Share | None:
        progress = self._progress[sequence]
        if progress.lease is None:
            prefix = self.pool.match(sequence.content, len(sequence.tokens) - 1, None)
            progress.lease = self.pool.lease(prefix, len(sequence.tokens), None, Headroom())
            progress.computed, progress.is_refused = len(prefix.path) * self.pool.page_size, progress.lease is None
        return _Share(sequence, progress, progress.lease) if progress.lease else None

    def _prepare(self, share: _Share, end: int, draft_count: int) -> bool:
        """A sequence that does not fit is given up, or sequences would take each other's pages in turn."""
        sequence, progress, lease = share
        if (
            max(sequence.tokens[progress.computed : end]) < self._limits.vocab_size
            and self.pool.prepare(lease, progress.computed, end)
            and self.pool.prepare_drafts(lease, end, draft_count)
        ):
            return True
        progress.is_refused = True
        self._release(progress)
        return False

    def _release(self, progress: _DraftState) -> None:
        if progress.lease:
            self.pool.release(progress.lease)
        progress.lease = None

    def _later_step(self, depth: int) -> StepPlan:
        segments, sample_rows = [], []
        for row, (sequence, progress, lease) in enumerate(self._drafting):
            position, snapshots = progress.computed + depth - 1, lease.state.draft_pages
            segment = _segment(lease, position, array("i", [pending_token(row)]), snapshots[depth - 1 : depth])
            if snapshots and depth > 1:  # a recurrent layer resumes from the draft before
                state_pages = lease.state.pages[:]
                state_pages[(position - 1) // self.pool.page_size] = snapshots[depth - 2]
                segment = replace(segment, state_pages=state_pages)
            segments.append(segment)
            sample_rows.append(draft_sample_row(sequence, row, position + 1, self._limits.vocab_size))
        return StepPlan(tuple(segments), tuple(sample_rows))


def _segment(lease: Lease, start: int, tokens: "array[int]", draft_pages: list[int] | None = None) -> Segment:
    return Segment(start, tokens, lease.pages[:], state_pages=lease.state.pages[:], draft_state_pages=draft_pages or ())
