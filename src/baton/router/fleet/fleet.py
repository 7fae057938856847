"""The router's set of workers: which of them are in rotation, and where each request is placed."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import aiohttp
from msgspec.structs import replace

from baton.config import Role, RouterConfig, read_slo
from baton.errors import RequestError
from baton.http.fingerprint import Fingerprint, describe_mismatch
from baton.router.fleet.desired_state import DesiredState, WeightsVersion
from baton.router.fleet.policies import make_policy
from baton.router.fleet.prediction import Predictor
from baton.router.fleet.resource_errors import ResourceErrors
from baton.router.fleet.rotation import Rotation, WorkerView, differing_field
from baton.router.fleet.worker_handle import ModelState, WorkerHandle
from baton.router.fleet.workload import PlacedRequest, WorkerSpeed
from baton.runtime.notifier import Notifier

logger = logging.getLogger(__name__)

_PAIR_COOLDOWN_S = 10.0  # how long two workers are not paired after a KV handoff between them fails
_SHORT_PROMPT_TOKENS = 32  # a split never pays for so few uncached tokens


class Placement(NamedTuple):
    generator: WorkerHandle  # generates the output: usually a decode or a unified worker
    prefill: WorkerHandle | None  # None if that worker runs the prefill too


class PlacementQuery(NamedTuple):
    """The constraints and cache hints for placing one request."""

    chunks: Sequence[bytes] = ()  # the prompt, as keys for cache-aware routing
    avoided: Collection[Placement] = ()
    identity: Fingerprint | None = None  # of the model that began the output, when a request is resumed
    must_split: bool = False
    adapters: Collection[str] = ()
    tokens: int = 0  # an estimate for its prompt; 0 if it only needs a prompt computed
    arrival_s: float = 0.0


class Decision(NamedTuple):
    placement: Placement
    # If so few of the prompt's tokens are uncached, the decode worker does not split it after all.
    threshold_tokens: int | None
    request: PlacedRequest  # for the caller to start and end


class Fleet:
    def __init__(self, workers: Sequence[WorkerHandle], config: RouterConfig) -> None:
        self.workers: list[WorkerHandle] = []
        self.resource_errors = ResourceErrors()
        self.leaving: list[WorkerHandle] = []  # removed, and still finishing their requests
        self.desired = DesiredState()
        self.changed = Notifier()  # notified when membership, a worker's state, the rotation or `desired` changes
        self._health_check_timeout_s = config.health_check_timeout_secs
        self._always_split = config.handoff == "always"
        self.rotation = Rotation(self._always_split)
        self.slo = read_slo(config.slo)
        self._threshold_tokens = config.handoff_threshold
        self._has_named_policy = {config.policy, config.prefill_policy, config.decode_policy} - {None, "cache_aware"}
        self._pick_unified = make_policy(config.policy, config)
        self._pick_decode = make_policy(config.decode_policy or config.policy, config)
        self._pick_prefill = make_policy(config.prefill_policy or config.policy, config)
        self._cooldown_until_s: dict[Placement, float] = {}
        self._logged_problems: dict[WorkerHandle, str | None] = {}
        for worker in workers:
            self.add(worker)

    @property
    def can_serve(self) -> bool:
        return bool(self._candidates(PlacementQuery()))

    def add(self, worker: WorkerHandle) -> None:
        worker.resource_errors, worker.changed = self.resource_errors, self.changed
        worker.probe_timeout = aiohttp.ClientTimeout(total=self._health_check_timeout_s)
        self.workers.append(worker)

    def remove(self, worker: WorkerHandle) -> None:
        self.workers.remove(worker)
        self.leaving.append(worker)
        self.review()
        self.changed.notify()

    def find(self, url: str) -> WorkerHandle | None:
        return next((worker for worker in self.workers if worker.url == url.rstrip("/")), None)

    def is_serving(self, worker: WorkerHandle) -> bool:
        return self.is_ready(worker) and self.rotation.serving is not None and not self._standby_reason(worker)

    def is_ready(self, worker: WorkerHandle) -> bool:
        """Whether the worker could take a request if its model were in rotation."""
        return not self._own_problem(worker)

    def is_current(self, worker: WorkerHandle) -> bool:
        """Whether it has the model in rotation and every update. It may be draining or have released its memory."""
        return worker.is_up and not self.lag_of(worker) and not self._standby_reason(worker)

    def lag_of(self, worker: WorkerHandle) -> str | None:
        """Which updates the worker lacks. A worker of another model is excused the adapters that it cannot load."""
        desired = self.rotation.desired
        may_lack_adapters = worker.reconcile_failure and desired and differing_field(desired, self._model_of(worker))
        return self.desired.lag_of(worker.model_state, may_lack_adapters=bool(may_lack_adapters))

    def review(self) -> None:
        """Decide again which model is in rotation, and log each new reason for a worker to be out of it."""
        if any(worker.is_quiet for worker in self.workers):  # the deployment is stopping
            return
        views = [
            WorkerView(self._model_of(worker), worker.role, self.is_ready(worker), worker.info.is_draining)
            for worker in self.workers
        ]
        rotation, is_all_probed = self.rotation, all(worker.has_been_probed for worker in self.workers)
        earlier = dict(rotation.serving or {}), rotation.is_switching
        if is_replaced := rotation.review(views, time.monotonic(), is_all_probed):
            ready = (worker for worker, view in zip(self.workers, views, strict=True) if view.is_ready)
            self._forget_earlier_model([worker.model_state for worker in ready if not self._standby_reason(worker)])
        if is_replaced or earlier != (rotation.serving or {}, rotation.is_switching):
            self.changed.notify()
        self._log_problems()

    def set_weights(self, weights: WeightsVersion, earlier: Sequence[ModelState]) -> None:
        """Record a weight update. `earlier` is the state of the workers in rotation before it."""
        desired, fallback = self.rotation.desired, self.rotation.fallback
        if desired and fallback and desired["weights"] != fallback["weights"]:
            self.rotation.keep_fallback("its weights have been updated")
            self._forget_earlier_model(earlier)
        self.desired.set_weights(weights, earlier)
        self.rotation.set_weights(weights.digest)

    def adapters_among(self, names: Collection[str]) -> list[str]:
        """The names that are adapters on a serving worker. Other names are left for a worker to reject."""
        held = (worker.model_state.adapters for worker in self.workers if names and self.is_serving(worker))
        return sorted({name for adapters in held for name in adapters if name in names})

    def info_sources(self) -> list[WorkerHandle]:
        """The workers that can serve model info and tokenization, which work even while memory is released."""
        released = [worker for worker in self.workers if worker.is_up and worker.model_state.released]
        current = [worker for worker in released if self.is_current(worker)]
        return current if current and not self.can_serve else self.generators()

    def place(self, query: PlacementQuery, now_s: float) -> Decision | None:
        if not (candidates := self._reviewed_candidates(query)):
            return None
        partners = dict.fromkeys(each for prefills in candidates.values() for each in prefills)
        self._lend_costs(workers := [*candidates, *partners])
        can_predict = query.tokens and all(each.workload.speed.costs for each in workers)
        tokens = min(query.tokens, max(each.info.context_length for each in workers) or query.tokens)
        predictor = Predictor(query.chunks, tokens, self.slo, now_s) if can_predict else None
        is_split_optional = not (self._always_split or query.must_split)
        may_decide = is_split_optional and self._threshold_tokens is None

        def may_work_alone(worker: WorkerHandle) -> bool:
            return candidates.get(worker) == [] or (may_decide and (worker, None) not in query.avoided)

        if predictor and self.slo and not self._has_named_policy:
            generator, prefill, *_ = predictor.best(candidates, list(filter(may_work_alone, workers)))
        else:
            pick = self._pick_decode if any(each.role == "decode" for each in candidates) else self._pick_unified
            generator = pick(list(candidates), query.chunks)
            prefill = self._pick_prefill(candidates[generator], query.chunks) if candidates[generator] else None
            if predictor and prefill and may_work_alone(generator):
                prefill = predictor.split_or_not(generator, prefill).prefill
        request = PlacedRequest(generator.workload, (prefill or generator).workload, tokens)
        if not tokens:  # it will never be a stream
            request.deadline_s = -math.inf
        elif predictor:
            predicted = predictor.predict(generator, prefill)
            limit_s = self.slo.first_token_s if self.slo else math.inf
            request.prompt_s = predicted.prompt_s
            request.deadline_s = query.arrival_s + limit_s if predicted.first_token_s <= limit_s else -math.inf
        for worker in filter(None, (generator, prefill)):
            worker.affinity.add(query.chunks)
        threshold_tokens = _SHORT_PROMPT_TOKENS if self._threshold_tokens is None else self._threshold_tokens
        return Decision(Placement(generator, prefill), threshold_tokens if is_split_optional else None, request)

    def generators(self) -> list[WorkerHandle]:
        """The workers that can generate output now. If there are none, raise a 503 that says why."""
        if candidates := self._reviewed_candidates(PlacementQuery()):
            return list(candidates)
        problems = (
            f"the {worker.role} worker at {worker.url} is out: {problem}"
            for worker in self.workers
            if (problem := self.problem_of(worker))
        )
        lack = "--handoff always needs a worker of each role" if self.workers else "none has been added"
        raise RequestError(f"no worker can serve: {next(problems, lack)}", status=503)

    def suspect(self, placement: Placement) -> None:
        """Avoid this prefill-decode pair for a while, because its handoff failed."""
        now = time.monotonic()
        self._cooldown_until_s = {each: until for each, until in self._cooldown_until_s.items() if until > now}
        self._cooldown_until_s[placement] = now + _PAIR_COOLDOWN_S

    def problem_of(self, worker: WorkerHandle) -> str | None:
        """Why a worker gets no requests; None if it is in rotation."""
        if problem := self._own_problem(worker) or self._standby_reason(worker):
            return problem
        if self.rotation.serving or not self._always_split:
            return None
        other_role = {"prefill": "decode", "decode": "prefill"}.get(worker.role)
        others = [each for each in self.workers if each.role == other_role and self.is_ready(each)]
        pairs = [(worker, other) if worker.role == "prefill" else (other, worker) for other in others]
        mismatches = [describe_mismatch(*map(self._model_of, pair)) for pair in pairs]
        return mismatches[0] if mismatches and all(mismatches) else None

    @staticmethod
    def _lend_costs(workers: Sequence[WorkerHandle]) -> None:
        """A worker that has yet to run a step gets the costs of one that has. One that reports no speed gets none."""
        if costs := next((each.workload.speed.costs for each in workers if each.workload.speed.costs), None):
            for workload in (each.workload for each in workers):
                if workload.speed.costs is None and workload.speed != WorkerSpeed():
                    workload.speed = replace(workload.speed, costs=costs)

    def _standby_reason(self, worker: WorkerHandle) -> str | None:
        serving, own = self.rotation.serving, self._model_of(worker)
        if serving is None or own == serving or not (field := differing_field(serving, own)):
            return None
        return f"it is on standby: its {field} is {own.get(field)!r}, and that in rotation is {serving.get(field)!r}"

    def _model_of(self, worker: WorkerHandle) -> Fingerprint:
        """The worker's model as it will be once the worker has caught up."""
        desired = self.desired
        model = worker.identity(name for name in worker.model_state.adapters if not desired.has_set_adapter(name))
        if desired.weights and desired.covers(worker.model_state):
            model["weights"] = desired.weights.digest
        return model

    def _forget_earlier_model(self, successors: Sequence[ModelState]) -> None:
        """Drop the changes that do not apply to the model that has taken over."""
        if successors and not any(map(self.desired.covers, successors)):
            self.desired.forget_weights()
        for name in [name for name in self.desired.adapters if any(name not in each.adapters for each in successors)]:
            logger.warning("the adapter %r is dropped, since the new model's workers cannot load it", name)
            del self.desired.adapters[name]

    def _log_problems(self) -> None:
        """Only for workers that are up, since `WorkerHandle.mark_down` logs the others."""
        earlier = self._logged_problems
        self._logged_problems = {worker: self.problem_of(worker) for worker in self.workers if worker.is_up}
        for worker, problem in self._logged_problems.items():
            if problem == earlier.get(worker):
                continue
            if problem is None:
                logger.info("the %s worker at %s is in rotation", worker.role, worker.url)
                continue
            level = logging.WARNING if worker.reconcile_failure or self.is_ready(worker) else logging.INFO
            logger.log(level, "the %s worker at %s is out of rotation: %r", worker.role, worker.url, problem)

    def _own_problem(self, worker: WorkerHandle) -> str | None:
        if worker.problem or worker.info.is_draining:
            return worker.problem or "it is draining"
        if lag := self.lag_of(worker):
            return f"{lag}; {worker.reconcile_failure.reason if worker.reconcile_failure else 'it is catching up'}"
        if released := worker.model_state.released:
            return f"it has released its {' and '.join(sorted(released))}; call /resume_memory_occupation"
        if self.desired.is_paused not in (None, worker.info.is_paused):
            return f"it has missed /{'continue' if worker.info.is_paused else 'pause'}_generation"
        return None

    def _reviewed_candidates(self, query: PlacementQuery) -> dict[WorkerHandle, list[WorkerHandle]]:
        if candidates := self._candidates(query):
            return candidates
        self.review()
        return self._candidates(query)

    def _candidates(self, query: PlacementQuery) -> dict[WorkerHandle, list[WorkerHandle]]:
        """Map each worker that may generate to the prefill workers it may pair with. An empty list means no split."""
        adapters, now = query.adapters, time.monotonic()
        prefills, decodes = self._serving("prefill", query), self._serving("decode", query)
        may_work_alone = not (self._always_split or query.must_split)
        candidates: dict[WorkerHandle, list[WorkerHandle]] = {}
        alone = self._serving("unified", query) + ([] if decodes else prefills)
        for decode in decodes:
            partners = [prefill for prefill in prefills if prefill.identity(adapters) == decode.identity(adapters)]
            usable = [prefill for prefill in partners if (decode, prefill) not in query.avoided]
            trusted = [prefill for prefill in usable if self._cooldown_until_s.get(Placement(decode, prefill), 0) < now]
            if trusted or (usable and not may_work_alone):
                candidates[decode] = trusted or usable
            else:
                alone.append(decode)
        if may_work_alone:
            candidates |= {worker: [] for worker in alone if (worker, None) not in query.avoided}
        return candidates

    def _serving(self, role: Role, query: PlacementQuery) -> list[WorkerHandle]:
        """A resumed request stays with the model that began it, even if that model has left rotation."""

        def suits(worker: WorkerHandle) -> bool:
            if query.identity:
                return self.is_ready(worker) and worker.identity(query.adapters) == query.identity
            return self.is_serving(worker) and all(name in worker.model_state.adapters for name in query.adapters)

        workers = [worker for worker in self.workers if worker.role == role and suits(worker)]
        return [worker for worker in workers if not worker.is_paused] or workers  # a user may pause one directly
