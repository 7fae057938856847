"""The waiting queue, and the scheduling policies that order it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal

from baton.core.sequence import Sequence

SchedulePolicy = Literal["fcfs", "lpm", "priority"]
# Why a sequence is not admitted: "skip" lets later sequences go ahead of it, and "stop" ends the round.
Objection = Literal["skip", "stop"]

# A sequence that this many later arrivals have overtaken goes first, so that no policy starves a request.
MAX_OVERTAKEN = 64
_LPM_CANDIDATES = 128  # for longest prefix match; each costs a walk of the prefix tree


class WaitingQueue:
    def __init__(self, policy: SchedulePolicy, cached_pages: Callable[[Sequence], int]) -> None:
        self._policy = policy
        self._cached_pages = cached_pages
        self._sequences: list[Sequence] = []  # oldest first

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence) -> None:
        self._sequences.append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """Put a retracted sequence first, because it has already waited and its client is mid-stream."""
        sequence.overtaken = MAX_OVERTAKEN
        self._sequences.insert(0, sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._sequences:
            self._sequences.remove(sequence)

    def in_order(self) -> list[Sequence]:
        return on_time_first(self._by_policy())

    def _by_policy(self) -> list[Sequence]:
        if self._policy == "lpm":
            return _best_first(islice(self._sequences, _LPM_CANDIDATES), self._cached_pages)
        if self._policy == "priority" and any(sequence.request.priority for sequence in self._sequences):
            return _best_first(self, lambda sequence: sequence.request.priority)
        return self._sequences

    def take(self, admitted: list[Sequence]) -> None:
        if not admitted:
            return
        leaving = set(admitted)
        staying = []
        for sequence in self._sequences:
            if sequence in leaving:
                leaving.remove(sequence)
            else:
                sequence.overtaken += len(leaving)
                staying.append(sequence)
        self._sequences = staying


def on_time_first(sequences: list[Sequence]) -> list[Sequence]:
    if not any(each.is_late for each in sequences):
        return sequences
    return sorted(sequences, key=lambda each: each.is_late and (each.awaits_prefill or each.awaits_peer))


def _best_first(sequences: Iterable[Sequence], score: Callable[[Sequence], int]) -> list[Sequence]:
    return sorted(sequences, key=lambda each: (0, 0) if each.overtaken >= MAX_OVERTAKEN else (1, -score(each)))
