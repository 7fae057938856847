"""The generations that wait for pages, and the order in which they are offered them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal

from baton.core.generation import Generation

SchedulePolicy = Literal["fcfs", "lpm", "priority"]

# After this many later arrivals have gone before it, a generation goes first. So no policy starves anyone.
MAX_OVERTAKEN = 64
_LPM_CANDIDATES = 128  # each costs a walk of the prefix tree


class WaitingQueue:
    def __init__(self, policy: SchedulePolicy, cached_pages: Callable[[Generation], int]) -> None:
        self._policy = policy
        self._cached_pages = cached_pages
        self._generations: list[Generation] = []  # oldest first

    def __len__(self) -> int:
        return len(self._generations)

    def __iter__(self) -> Iterator[Generation]:
        return iter(self._generations)

    def add(self, generation: Generation) -> None:
        self._generations.append(generation)

    def put_back(self, generation: Generation) -> None:
        """A retracted generation has had its wait, and its client is in the middle of an answer."""
        generation.overtaken = MAX_OVERTAKEN
        self._generations.insert(0, generation)

    def discard(self, generation: Generation) -> None:
        if generation in self._generations:
            self._generations.remove(generation)

    def in_order(self) -> Sequence[Generation]:
        if self._policy == "lpm":
            return _best_first(islice(self._generations, _LPM_CANDIDATES), self._cached_pages)
        if self._policy == "priority" and any(generation.request.priority for generation in self._generations):
            return _best_first(self, lambda generation: generation.request.priority)
        return self._generations

    def take(self, admitted: Sequence[Generation]) -> None:
        if not admitted:
            return
        leaving = set(admitted)
        staying = []
        for generation in self._generations:
            if generation in leaving:
                leaving.remove(generation)
            else:
                generation.overtaken += len(leaving)
                staying.append(generation)
        self._generations = staying


def _best_first(generations: Iterable[Generation], merit: Callable[[Generation], int]) -> list[Generation]:
    return sorted(generations, key=lambda each: (0, 0) if each.overtaken >= MAX_OVERTAKEN else (1, -merit(each)))
