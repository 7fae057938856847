"""Places a request by its predicted first-token time and gaps: on which workers, and whether to split it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from baton.core.slo import Slo
from baton.router.fleet.worker_handle import WorkerHandle

# Both are assumed. Pages are sent while later ones are computed, so the link matters most after a cache hit.
_HANDOFF_S, _LINK_BYTES_PER_S = 0.01, 25e9 / 8
# On shared cores a split adds no arithmetic, and costs a second read of the weights. But it only doubles the streams'
# gap, which is worth that for a prompt of this many chunks.
_LONG_PROMPT_CHUNKS = 3
_TRUSTED_SHARE = 0.8  # of a first token's limit, within which a prediction counts as meeting it
_ROOMY_PRESSURE = 0.6  # of a step's limit; a worker whose streams take more is kept for streams
_COST_ERROR = 1.25  # by this factor, the estimates of two equal workers can differ


class Prediction(NamedTuple):
    generator: WorkerHandle
    prefill: WorkerHandle | None
    prompt_s: float  # of work, on whichever computes the prompt
    first_token_s: float


class Predictor:
    """For one request, whose prompt has about `tokens`. Every worker must have reported its costs."""

    def __init__(self, chunks: Sequence[bytes], tokens: int, slo: Slo | None, now_s: float) -> None:
        self._chunks = chunks
        self._tokens = tokens
        self._slo = slo
        self._now_s = now_s
        self._cached: dict[WorkerHandle, int] = {}

    def predict(self, generator: WorkerHandle, prefill: WorkerHandle | None, is_late: bool = False) -> Prediction:
        worker = prefill or generator
        workload, prompt_s = worker.workload, worker.workload.prefill_s(self._cached_on(worker), self._tokens)
        share = workload.prompt_share(self._slo)
        ready_s = workload.backlog_s(self._now_s, share, is_late) + prompt_s / share
        if prefill:
            size_bytes = (self._tokens - self._cached_on(generator)) * workload.speed.kv_bytes_per_token
            ready_s = max(ready_s, size_bytes / _LINK_BYTES_PER_S) + _HANDOFF_S
        if self._slo and generator.workload.requests:  # for the step in flight there
            ready_s += generator.workload.decode_s()
        return Prediction(generator, prefill, prompt_s, ready_s)

    def split_or_not(self, generator: WorkerHandle, prefill: WorkerHandle) -> Prediction:
        """For two workers that a policy has picked. A prompt on the decode worker delays each of its streams."""
        whole, split = self.predict(generator, None), self.predict(generator, prefill)
        streams = generator.workload.streaming
        if shares_cores(generator, prefill):
            long_tokens = _LONG_PROMPT_CHUNKS * generator.workload.speed.chunk_tokens
            is_long = self._tokens - self._cached_on(generator) > long_tokens
            return split if streams and is_long and not self._slo else whole
        return split if split.first_token_s < whole.first_token_s + streams * whole.prompt_s else whole

    def best(self, partners: dict[WorkerHandle, list[WorkerHandle]], alone: Sequence[WorkerHandle]) -> Prediction:
        """For the SLO. `partners` has each generator's prefill workers, and `alone` those that may do without one.

        Streams cannot be moved. So a prefill worker among those takes them at once if the others have no room.
        """
        assert self._slo is not None
        pressures = {each: self._gap_pressure(each) for each in {*partners, *alone}}
        least_pressure = min(pressures[each] for each in partners)
        has_room = least_pressure <= _ROOMY_PRESSURE

        def crowding(worker: WorkerHandle) -> tuple[float, float]:
            """Close pressures go by load, or the worker with the most hopeful estimate would get every stream."""
            if has_room:
                return max(pressures[worker], _ROOMY_PRESSURE), 0
            return max(pressures[worker], _COST_ERROR * least_pressure), worker.load

        spare = [each for each in alone if not (has_room or any(shares_cores(each, other) for other in partners))]
        pairs: list[tuple[WorkerHandle, WorkerHandle | None]] = [
            (each, None) for each in alone if each in partners or each in spare
        ]
        if paired := [each for each in partners if partners[each]]:
            generator = min(paired, key=lambda each: (crowding(each), pressures[each], each.load))
            # A worker holds back a prompt of its own while it has no room, and cannot hold back a handoff.
            pairs += [
                (generator, each)
                for each in partners[generator]
                if generator not in alone or not (shares_cores(generator, each) or pressures[generator] > 1)
            ]
        limit_s = self._slo.first_token_s

        def rank(each: Prediction) -> tuple[float, ...]:
            """Its work counts twice, since it also delays those that follow. That favours a cache hit."""
            misses = (pressures[each.generator] > 1) + (each.first_token_s > _TRUSTED_SHARE * limit_s)
            return misses, *crowding(each.generator), each.first_token_s + each.prompt_s, each.generator.load

        predictions = [self.predict(*pair) for pair in pairs]
        if all(each.first_token_s > limit_s for each in predictions):  # it is late anyway, and so queues with the late
            return min((self.predict(*pair, is_late=True) for pair in pairs), key=lambda each: each.first_token_s)
        return min((each for each in predictions if each.first_token_s <= limit_s), key=rank)

    def _gap_pressure(self, worker: WorkerHandle) -> float:
        """The share of a step's limit that its streams would take, with this one."""
        workload = worker.workload
        is_full = workload.context_tokens + self._tokens > worker.info.max_total_tokens * workload.speed.replicas > 0
        return workload.decode_s(1, self._tokens) / (workload.limit_s(self._slo) or math.inf) + is_full

    def _cached_on(self, worker: WorkerHandle) -> int:
        if worker not in self._cached:
            share = worker.affinity.matched(self._chunks) / max(len(self._chunks), 1)
            self._cached[worker] = int((self._tokens - 1) * share)
        return self._cached[worker]


def shares_cores(one: WorkerHandle, other: WorkerHandle) -> bool:
    cores = one.workload.speed.shared_cores
    return cores is not None and cores == other.workload.speed.shared_cores
