"""Draft tokens, and the running estimate of how often they are accepted."""

from typing import NamedTuple

_PRIOR_TRIALS = 3


class Drafts(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each token, that it and all before it are accepted

    def first(self, count: int) -> "Drafts":
        return Drafts(self.tokens[:count], self.chances[:count])


NO_DRAFTS = Drafts([], [])


class Acceptance:
    """A moving average over about `memory` trials. With few trials it is near its prior, which may itself be learnt."""

    __slots__ = ("_decay", "_hits", "_prior", "_trials")

    def __init__(self, prior: "float | Acceptance", memory: int) -> None:
        self._prior = prior
        self._decay = 1 - 1 / memory
        self._hits = self._trials = 0.0

    @property
    def rate(self) -> float:
        prior = self._prior.rate if isinstance(self._prior, Acceptance) else self._prior
        return (self._hits + prior * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)

    def record(self, is_hit: bool) -> None:
        self._hits, self._trials = self._hits * self._decay + is_hit, self._trials * self._decay + 1
        if isinstance(self._prior, Acceptance):
            self._prior.record(is_hit)

    def age(self) -> None:
        """Forgets as much as one trial would, so that a drafter which was given up is tried again."""
        self._hits, self._trials = self._hits * self._decay, self._trials * self._decay
