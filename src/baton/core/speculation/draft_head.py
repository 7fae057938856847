"""Drafting with the model's own head (NEXTN), in steps of the model's own runner.

The head's KV is in the sequence's pages, and every step of the model brings it up to date. So it never lags, even after
a handoff or a cache hit. Its steps write only slots that the model has yet to compute, and will overwrite.
"""

from array import array
from collections import deque
from collections.abc import Iterator

from baton.core.costs import StepWork
from baton.core.pages import Lease, PagePool
from baton.core.sequence import Sequence
from baton.core.speculation.drafts import draft_sample_row
from baton.core.step import Segment, StepPlan, StepResult, pending_token


class HeadDrafter:
    def __init__(self, pool: PagePool, vocab_size: int, max_rows: int) -> None:
        self.pool = pool
        self.max_rows = max_rows
        self._vocab_size = vocab_size
        self._drafts: dict[Sequence, list[int]] = {}
        self._drafting: list[tuple[Sequence, Lease, list[int]]] = []
        self._work_in_flight: deque[StepWork] = deque()

    @property
    def steps_in_flight(self) -> int:
        return len(self._work_in_flight)

    def missing_tokens(self, sequence: Sequence) -> int:
        return 1

    def drafts_of(self, sequence: Sequence) -> list[int]:
        return self._drafts.get(sequence, [])

    def plan_round(self, drafting: list[Sequence], draft_count: int, lagging: list[Sequence]) -> list[StepPlan]:
        draft_count = min([draft_count, *(each.final_length - len(each.tokens) for each in drafting)])
        for sequence in drafting:
            assert sequence.lease is not None
            if self.pool.grow(sequence.lease, len(sequence.tokens) + draft_count - 1):
                self._drafting.append((sequence, sequence.lease.hold(), self._drafts.setdefault(sequence, [])))
                self._drafts[sequence].clear()
        plans = [self._step(depth) for depth in range(draft_count if self._drafting else 0)]
        self._work_in_flight += map(StepWork.of, plans)
        return plans

    def finish_step(self, result: StepResult) -> tuple[StepWork, list[Sequence]]:
        work, drafted = self._work_in_flight.popleft(), []
        for (_, _, drafts), token in zip(self._drafting, result.tokens, strict=True):
            drafts.append(token)
        if not self._work_in_flight:
            for sequence, lease, _ in self._drafting:
                if sequence.lease is lease:
                    self.pool.rewind(lease, len(sequence.tokens), 0)
                    drafted.append(sequence)
                self.pool.release(lease)
            self._drafting = []
        return work, drafted

    def rewind(self, sequence: Sequence) -> None:
        self.forget(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._drafts.pop(sequence, None)

    def holds(self) -> Iterator[Lease]:
        return (lease for _, lease, _ in self._drafting)

    def _step(self, depth: int) -> StepPlan:
        segments, sample_rows = [], []
        for row, (sequence, lease, _) in enumerate(self._drafting):
            position = len(sequence.tokens) - 1 + depth
            tokens = array("i", [pending_token(row) if depth else sequence.tokens[-1]])
            rotary_positions = sequence.rotary_positions(position, position + 1)
            segments.append(Segment(position, tokens, lease.pages[:], rotary_positions=rotary_positions))
            sample_rows.append(draft_sample_row(sequence, row, position + 1, self._vocab_size))
        return StepPlan(tuple(segments), tuple(sample_rows), is_for_draft_head=True)
