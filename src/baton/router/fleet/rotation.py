"""Decides which model is in rotation when the workers have different ones. It does no I/O and reads no clock.

The *desired* model serves whenever its workers can. While they cannot, another model that has enough workers serves
as a *fallback*. The fallback becomes the desired model once no worker is known to have the old one. So a rolling
change needs no command, and a crash or a freeze never makes a stray worker permanent.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from baton.config import Role
from baton.http.fingerprint import Fingerprint

logger = logging.getLogger(__name__)

ADAPTER_PREFIX = "adapter "
FALLBACK_AFTER_S = 2.0  # shorter than a request's wait for a worker
FIRST_RETURN_AFTER_S, MAX_RETURN_AFTER_S = 1.0, 64.0


class WorkerView(NamedTuple):
    model: Fingerprint  # as last seen; empty if it has never answered
    role: Role
    is_ready: bool  # it could take a request, if its model were in rotation
    is_draining: bool = False


def differing_field(model: Fingerprint, other: Fingerprint) -> str | None:
    """The first field that differs. An adapter that only one has is ignored, since requests for it go only there."""
    for field in {**model, **other}:
        is_compared = not field.startswith(ADAPTER_PREFIX) or (field in model and field in other)
        if is_compared and model.get(field) != other.get(field):
            return field
    return None


class Rotation:
    def __init__(self, always_split: bool) -> None:
        self.desired: Fingerprint | None = None  # None until some workers can serve
        self.fallback: Fingerprint | None = None
        self.is_switching = False  # nothing serves now, and another model is about to
        self._always_split = always_split
        self._outage_since_s: float | None = None
        self._recovered_since_s: float | None = None
        self._return_after_s = FIRST_RETURN_AFTER_S

    @property
    def serving(self) -> Fingerprint | None:
        return self.fallback or self.desired

    def review(self, workers: Sequence[WorkerView], now_s: float, is_all_probed: bool = True) -> bool:
        """Update the choice of model. Return whether the fallback has become the desired model."""
        ready = [worker for worker in workers if worker.is_ready]
        for model in filter(None, (self.desired, self.fallback)):
            _update_adapters(model, workers)
        if self.fallback:
            self._return_if_due(ready, now_s)
        self.is_switching = False
        if self.serving and self._can_serve(self.serving, ready):
            self._outage_since_s = None
        elif successor := self._best_of(ready):
            staying = [worker for worker in workers if not worker.is_draining]
            may_recover = self._can_serve(self.serving, staying) if self.serving else not is_all_probed
            self._outage_since_s = now_s if self._outage_since_s is None else self._outage_since_s
            if may_recover and now_s - self._outage_since_s < FALLBACK_AFTER_S:
                self.is_switching = True
            else:
                self._switch_to(successor, workers)
        else:
            self._outage_since_s = None
        if self.desired and self.fallback and not _workers_of(self.desired, workers):
            self.keep_fallback("no worker has the earlier model any more")
            return True
        return False

    def keep_fallback(self, reason: str) -> None:
        logger.warning("the model in rotation has changed for good (%s): %s", self._describe_change(), reason)
        self.desired, self.fallback, self._return_after_s = self.fallback, None, FIRST_RETURN_AFTER_S

    def set_weights(self, digest: str) -> None:
        """Follow a weight update made through the router, which does not count as a change of model."""
        for model in filter(None, (self.desired, self.fallback)):
            model["weights"] = digest

    def _switch_to(self, model: Fingerprint, workers: Sequence[WorkerView]) -> None:
        self._outage_since_s = self._recovered_since_s = None
        if self.desired is None:
            self.desired = model
            return
        self.fallback = model
        if _workers_of(self.desired, workers):
            message = "the usual model's workers cannot serve, so another serves until they can or are replaced (%s)"
            logger.warning(message, self._describe_change())

    def _return_if_due(self, ready: Sequence[WorkerView], now_s: float) -> None:
        assert self.desired and self.fallback
        if not self._can_serve(self.desired, ready):
            self._recovered_since_s = None
            return
        self._recovered_since_s = now_s if self._recovered_since_s is None else self._recovered_since_s
        if now_s - self._recovered_since_s >= self._return_after_s or not self._can_serve(self.fallback, ready):
            logger.warning("the usual model is back in rotation")
            # Workers that keep failing must stay up longer each time, or the model would change with every fault.
            self.fallback, self._return_after_s = None, min(2 * self._return_after_s, MAX_RETURN_AFTER_S)

    def _best_of(self, ready: Sequence[WorkerView]) -> Fingerprint | None:
        """Of the models that can serve, the one with the most workers, and then the first."""
        models = {tuple(worker.model.items()): worker.model for worker in ready}.values()
        able = [model for model in models if self._can_serve(model, ready)]
        return dict(max(able, key=lambda model: len(_workers_of(model, ready)))) if able else None

    def _can_serve(self, model: Fingerprint, workers: Sequence[WorkerView]) -> bool:
        roles = {worker.role for worker in _workers_of(model, workers)}
        return {"prefill", "decode"} <= roles if self._always_split else bool(roles)

    def _describe_change(self) -> str:
        assert self.desired and self.fallback
        field = differing_field(self.desired, self.fallback) or "weights"
        return f"{field} is {self.fallback.get(field)!r}, and was {self.desired.get(field)!r}"


def _workers_of(model: Fingerprint, workers: Sequence[WorkerView]) -> list[WorkerView]:
    return [worker for worker in workers if worker.model == model or not differing_field(model, worker.model)]


def _update_adapters(model: Fingerprint, workers: Sequence[WorkerView]) -> None:
    """Bind each adapter name to the first digest seen for it, for as long as one of the model's workers has that."""
    own = _workers_of(model, workers)
    for field in [field for field in model if field.startswith(ADAPTER_PREFIX)]:
        if not any(field in worker.model for worker in own):
            del model[field]
    for worker in workers:
        if worker.is_ready and not worker.model.keys() <= model.keys() and not differing_field(model, worker.model):
            model |= worker.model
