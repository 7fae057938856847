"""Decides when workers should change roles, as the mix of prompts and streams shifts. It reads no clock.

A decode worker can take prompts into its steps, and a prefill worker cannot take streams. So decode's need comes first,
and between the two needs nothing moves.
"""

import math
from collections.abc import Sequence

from baton.config import Role, RouterConfig, read_slo
from baton.core.costs import StepWork
from baton.core.slo import Slo
from baton.router.fleet.prediction import shares_cores
from baton.router.fleet.worker_handle import WorkerHandle

_DECODE_USE, _PREFILL_USE = 0.6, 0.8  # of a worker, so that a burst finds room
_LIGHT_DEMAND = 0.25  # of one decode worker, which then has room enough by itself
_DEMAND_MEMORY_S = 5.0
_LASTING_S = 3.0  # that a shortage must have, before any worker moves
_SETTLING_S = 30.0  # between two changes of one worker


class RoleBalancer:
    def __init__(self, slo: Slo, least_prefill_workers: int) -> None:
        self._slo = slo
        self._least_prefill_workers = least_prefill_workers
        self._prefill_demand = 0.0  # in workers
        self._placed_prompt_s: dict[WorkerHandle, float] = {}
        self._reviewed_s: float | None = None
        self._shortage: tuple[Role, float] | None = None  # and since when
        self._changed_s: dict[WorkerHandle, float] = {}

    @classmethod
    def of(cls, config: RouterConfig) -> "RoleBalancer | None":
        """Roles change only under an SLO. A user who has said when to split keeps a worker to split with."""
        slo = read_slo(config.slo)
        return cls(slo, int(config.handoff == "always" or config.handoff_threshold is not None)) if slo else None

    def review(self, serving: Sequence[WorkerHandle], now_s: float) -> list[tuple[WorkerHandle, Role]]:
        """The changes to make. Call it about once a second. Unified workers stay as they are."""
        workers = [each for each in serving if each.role != "unified"]
        self._note_demand(workers, now_s)
        self._changed_s = {each: at_s for each, at_s in self._changed_s.items() if now_s - at_s < _SETTLING_S}
        decode_count = sum(each.role == "decode" for each in workers)
        most = len(workers) - self._least_prefill_workers
        demand = sum(map(self._decode_demand, workers)) / _DECODE_USE
        needed = min(max(math.ceil(demand), 1), most)
        # The room beyond what is needed keeps a worker from being moved back.
        room = math.ceil(needed / 4) if demand > _LIGHT_DEMAND else 0
        allowed = max(needed + room, len(workers) - math.floor(self._prefill_demand / _PREFILL_USE))
        allowed = min(allowed, max(most, 1))  # which replaces the last prefill worker, if one must be kept
        role: Role = "decode" if decode_count < needed else "prefill"
        count = max(needed - decode_count, decode_count - allowed, 0)
        if not count or not self._shortage or self._shortage[0] != role:
            self._shortage = (role, now_s) if count else None
        if not self._shortage or now_s - self._shortage[1] < _LASTING_S:
            return []
        movable = [each for each in workers if each.role != role and each not in self._changed_s]
        # On the same cores, one more worker in a role adds nothing to it.
        others = [each for each in workers if each.role == role]
        movable = [each for each in movable if not any(shares_cores(each, other) for other in others)]
        moved = sorted(movable, key=lambda each: each.load)[:count]
        self._changed_s |= dict.fromkeys(moved, now_s)
        return [(each, role) for each in moved]

    def _note_demand(self, workers: Sequence[WorkerHandle], now_s: float) -> None:
        earlier, self._placed_prompt_s = (
            self._placed_prompt_s,
            {each: each.workload.placed_prompt_s for each in workers},
        )
        if self._reviewed_s is not None and (elapsed_s := now_s - self._reviewed_s) > 0:
            placed_s = sum(total_s - earlier.get(each, total_s) for each, total_s in self._placed_prompt_s.items())
            weight = 1 - math.exp(-elapsed_s / _DEMAND_MEMORY_S)
            self._prefill_demand += weight * (placed_s / elapsed_s - self._prefill_demand)
        self._reviewed_s = now_s

    def _decode_demand(self, worker: WorkerHandle) -> float:
        """The share of one worker that its streams need: of the time in a step, or of the KV pool."""
        workload, costs = worker.workload, worker.workload.speed.costs
        streaming_share = workload.streaming / max(workload.requests, 1)
        pool_share = workload.context_tokens / max(worker.info.max_total_tokens * workload.speed.replicas, 1)
        if not (costs and workload.requests and (limit_s := workload.limit_s(self._slo))):
            return pool_share * streaming_share
        lone_s = costs.seconds(StepWork.decoding(1, 1))
        return max((workload.decode_s() - lone_s) / (limit_s - lone_s), pool_share) * streaming_share
