"""Draft tokens, the models that make them, and the running estimate of how often they are accepted."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from baton.core.costs import StepWork
from baton.core.pages import Lease, PagePool
from baton.core.sequence import Sequence, draw
from baton.core.step import SampleRow, StepPlan, StepResult


class Drafts(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each token, that it and all before it are accepted

    def first(self, count: int) -> "Drafts":
        return Drafts(self.tokens[:count], self.chances[:count])


NO_DRAFTS = Drafts([], [])


class ModelDrafter(Protocol):
    """A draft model or a draft head. A round is one step for each draft token, all planned at once."""

    pool: PagePool  # which has its KV
    max_rows: int

    @property
    def steps_in_flight(self) -> int: ...

    def missing_tokens(self, sequence: Sequence) -> int | None:
        """How many it must compute before it can draft for this sequence. None if it never can."""

    def drafts_of(self, sequence: Sequence) -> list[int]: ...

    def plan_round(self, drafting: list[Sequence], draft_count: int, lagging: list[Sequence]) -> list[StepPlan]:
        """Steps that draft for some sequences. The first also computes a chunk of those that are far behind."""

    def finish_step(self, result: StepResult) -> tuple[StepWork, list[Sequence]]:
        """Returns the step's work, and after a round's last step the sequences that have drafts."""

    def rewind(self, sequence: Sequence) -> None:
        """Drops the drafts, and keeps the KV of those that the sequence has taken. Call it when that has grown."""

    def forget(self, sequence: Sequence) -> None: ...

    def holds(self) -> Iterator[Lease]: ...


def draft_sample_row(sequence: Sequence, row: int, position: int, vocab_size: int) -> SampleRow:
    """It draws with the number that the model will, so a sampled draft agrees nearly as often as a greedy one."""
    request, sampling = sequence.request, sequence.request.sampling
    if sampling.logit_bias:
        sampling = replace(sampling, logit_bias=tuple(each for each in sampling.logit_bias if each[0] < vocab_size))
    history = sequence.tokens[:] if sampling.has_penalties else ()
    return SampleRow(row, sampling, draw(request.seed, request.choice, position), history, len(request.prompt))


class Acceptance:
    """A moving average over about `memory` trials. With few trials it is near its prior, which may itself be learnt."""

    __slots__ = ("_decay", "_hits", "_prior", "_prior_trials", "_trials")

    def __init__(self, prior: "float | Acceptance", memory: int, prior_trials: int = 3) -> None:
        self._prior, self._prior_trials = prior, prior_trials
        self._decay = 1 - 1 / memory
        self._hits = self._trials = 0.0

    @property
    def rate(self) -> float:
        prior = self._prior.rate if isinstance(self._prior, Acceptance) else self._prior
        return (self._hits + prior * self._prior_trials) / (self._trials + self._prior_trials)

    def record(self, is_hit: bool) -> None:
        self._hits, self._trials = self._hits * self._decay + is_hit, self._trials * self._decay + 1
        if isinstance(self._prior, Acceptance):
            self._prior.record(is_hit)

    def age(self) -> None:
        """Forgets as much as one trial would, so that a drafter which was given up is tried again."""
        self._hits, self._trials = self._hits * self._decay, self._trials * self._decay
