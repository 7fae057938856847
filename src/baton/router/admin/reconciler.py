"""Brings a worker that has restarted, joined or missed a change to the desired state, by replaying admin calls."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import aiohttp

from baton.router.fleet.admin_call import AdminCall
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.worker_handle import ReconcileFailure, WorkerHandle

logger = logging.getLogger(__name__)

_RETRY_S = 30.0  # a missing folder may appear, or a full disk be emptied
_CANNOT_REPLAY = (
    "the router keeps no broadcast and only so many pushes, and files may have changed; update all the weights again"
)


class Reconciler:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet, admin_headers: dict[str, str]) -> None:
        self._http = http
        self._fleet = fleet
        self._desired = fleet.desired
        self._headers = admin_headers

    def due(self) -> list[WorkerHandle]:
        return [worker for worker in self._fleet.workers if worker.is_up and self._is_due(worker)]

    def next_retry_in_s(self) -> float:
        """The time until a worker that failed to catch up is due again; infinite if there is none."""
        lagging = (
            worker for worker in self._fleet.workers if worker.is_up and self._desired.lag_of(worker.model_state)
        )
        retries_at_s = (worker.reconcile_failure.retry_at_s for worker in lagging if worker.reconcile_failure)
        return min(retries_at_s, default=math.inf) - time.monotonic()

    async def run(self) -> None:
        """The caller must keep other changes from running meanwhile."""
        await asyncio.gather(*map(self._reconcile, self.due()))

    def _is_due(self, worker: WorkerHandle) -> bool:
        if not self._desired.lag_of(worker.model_state):
            return False
        reconcile_failure = worker.reconcile_failure
        return (
            not reconcile_failure
            or reconcile_failure.revision != self._desired.revision
            or time.monotonic() > reconcile_failure.retry_at_s
        )

    async def _reconcile(self, worker: WorkerHandle) -> None:
        instance_id, reason, retry_s = worker.info.instance_id, _CANNOT_REPLAY, math.inf
        for call in self._calls(worker):
            result = await replace(call, headers=self._headers).send(self._http, worker)
            await worker.probe(self._http, self._headers)
            if not result.is_success:
                reason, retry_s = f"{call.path} failed: {result.message}", _RETRY_S
                if call.path != "/load_lora_adapter" or not worker.is_up:  # no later call depends on an adapter
                    break
        if not self._desired.lag_of(worker.model_state):
            worker.reconcile_failure = None
            logger.info("the %s worker at %s has caught up", worker.role, worker.url)
        elif worker.is_up and worker.info.instance_id == instance_id:
            worker.reconcile_failure = ReconcileFailure(reason, self._desired.revision, time.monotonic() + retry_s)
        self._fleet.changed.notify()

    def _calls(self, worker: WorkerHandle) -> Iterator[AdminCall]:
        """The calls to replay. This is lazy, since each depends on the worker's state after the previous one."""
        desired = self._desired
        if desired.released is not None and (tags := worker.model_state.released - desired.released):
            yield AdminCall("/resume_memory_occupation", {"tags": sorted(tags)})
        if desired.lacks_weights(worker.model_state):
            yield from desired.weight_calls()
        for name in desired.stale_adapters(worker.model_state):
            if name in worker.model_state.adapters:
                yield AdminCall("/unload_lora_adapter", {"lora_name": name})
            if adapter := desired.adapters.get(name):
                yield adapter.call
        if desired.released and (tags := desired.released - worker.model_state.released):
            yield AdminCall("/release_memory_occupation", {"tags": sorted(tags)})
