"""The router's routes that change the model on every worker: weight updates, LoRA adapters and memory release."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Annotated, TypeVar

import aiohttp
from aiohttp import web as aiohttp_web
from msgspec import Meta, Struct

from baton.errors import RequestError
from baton.http import web
from baton.router.admin.coordinator import Change, UpdateCoordinator
from baton.router.fleet.admin_call import AdminCall, AdminResult, report
from baton.router.fleet.affinity import Affinity
from baton.router.fleet.desired_state import DesiredAdapter, WeightsVersion
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.gate import RouterGate
from baton.router.fleet.spool import encoded_tensor_names
from baton.router.fleet.worker_handle import ModelState, WorkerHandle

Value = TypeVar("Value")

_OTHERS_CATCH_UP = "the others are out of rotation until they have caught up"


class _AdapterBody(Struct):
    lora_name: str


class _GroupBody(Struct):
    rank_offset: Annotated[int, Meta(ge=0)]
    world_size: int


class UpdateRoutes:
    def __init__(
        self, http: aiohttp.ClientSession, fleet: Fleet, gate: RouterGate, coordinator: UpdateCoordinator
    ) -> None:
        self._http = http
        self._fleet = fleet
        self._desired = fleet.desired
        self._gate = gate
        self._coordinator = coordinator
        self.by_path: dict[str, Change] = {
            "/load_lora_adapter": self._load_adapter,
            "/unload_lora_adapter": self._unload_adapter,
            "/update_weights_from_disk": self._update_weights,
            "/update_weights_from_tensor": self._update_weights,
            "/update_weights_from_distributed": self._update_weights,
            "/init_weights_update_group": self._join_group,
            "/destroy_weights_update_group": self._leave_group,
            "/release_memory_occupation": self._release_memory,
            "/resume_memory_occupation": self._change_memory,
        }

    async def handle(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        is_raw = request.path == "/update_weights_from_tensor" and request.headers.get("Content-Type", "").startswith(
            web.BYTES
        )
        call = await (AdminCall.of_raw(request) if is_raw else AdminCall.of(request))
        return await self._coordinator.run(self.by_path[request.path], call)

    async def _update_weights(self, call: AdminCall) -> aiohttp_web.Response:
        if _is_set(call, "check_only"):
            return report(await self._coordinator.send_to_all(call))
        # A dry run keeps a bad update from blocking or aborting requests. A broadcast is sent once, so it has none.
        if self._gate.conflicting() and call.path != "/update_weights_from_distributed":
            checks = await self._coordinator.send_to_all(call.with_fields(check_only=True))
            if not any(result.is_success for result in checks):
                return report(checks)
        async with self._coordinator.requests_drained(call, abort=_is_set(call, "abort_all_requests")):
            current = self._current_workers()
            earlier = [worker.model_state for worker in current]
            results = await self._coordinator.send_to_all(call)
            if weights := _majority_outcome(results, current, lambda model_state: model_state.weights):
                self._fleet.set_weights(WeightsVersion(*weights), earlier)
                self._keep_for_replay(_pinned(call, results))
            elif earlier and any(result.is_reached and not result.is_refusal for result in results):
                # A lost worker may come back with the update, so pin the weights that the others still have.
                before = Counter(model_state.weights for model_state in earlier).most_common(1)[0][0]
                self._fleet.set_weights(WeightsVersion(*before), earlier)
            _reset_affinity(results)
        return report(results, _OTHERS_CATCH_UP)

    def _keep_for_replay(self, call: AdminCall) -> None:
        if call.path == "/update_weights_from_disk":
            self._desired.keep_checkpoint(call)
        elif call.path == "/update_weights_from_distributed":
            self._desired.note_replaced(frozenset(call.fields["names"]))
        elif call.spool:
            self._desired.keep_push(call, call.spool.tensor_names(), call.spool.size_bytes)
        else:
            given = call.fields["serialized_named_tensors"]  # a list has the same file for each rank
            names = encoded_tensor_names(given if isinstance(given, str) else given[0])
            self._desired.keep_push(call, names, 2 * len(call.json_body))  # held both parsed and encoded

    async def _load_adapter(self, call: AdminCall) -> aiohttp_web.Response:
        name = web.convert(call.fields, _AdapterBody).lora_name
        with self._gate.closed(name):
            current = self._current_workers()
            holders = [worker for worker in self._fleet.workers if name in worker.model_state.adapters]
            undo = AdminCall("/unload_lora_adapter", {"lora_name": name}, headers=call.headers)
            results = await self._coordinator.send_to_all(call, undo)
            loaded = [result for result in results if result.is_success and result.worker not in holders]
            digest = _majority_outcome(results, current, lambda model_state: model_state.adapters.get(name))
            if digest and not any(result.is_refusal and result.worker in current for result in results):
                self._desired.set_adapter(name, DesiredAdapter(digest, _pinned(call, results)))
                return report(results, _OTHERS_CATCH_UP)
            # Roll back, because a folder that one worker lacks is no reason to take that worker out of rotation.
            await asyncio.gather(*(undo.send(self._http, result.worker) for result in loaded))
            await self._coordinator.probe([result.worker for result in loaded])
        return report(results, "those that did not have it before have unloaded it again")

    async def _unload_adapter(self, call: AdminCall) -> aiohttp_web.Response:
        name = web.convert(call.fields, _AdapterBody).lora_name
        async with self._coordinator.requests_drained(call, name):
            results = await self._coordinator.send_to_all(call)
            # Record it even if no worker had it: one that is down may have it, or one may be failing to load it.
            if any(result.is_success for result in results) or self._desired.adapters.get(name):
                self._desired.set_adapter(name, None)
        return report(results, "any other that has it is out of rotation until it has caught up")

    async def _release_memory(self, call: AdminCall) -> aiohttp_web.Response:
        """Only some roles may refuse, as prefill does for a pool that it shares. Then no worker releases anything."""
        checks = await self._coordinator.send_to_all(call.with_fields(check_only=True))
        if refusals := [result for result in checks if result.is_refusal]:
            return report(refusals)
        return report(checks) if _is_set(call, "check_only") else await self._change_memory(call)

    async def _change_memory(self, call: AdminCall) -> aiohttp_web.Response:
        async with self._coordinator.requests_drained(call):
            current = self._current_workers()
            results = await self._coordinator.send_to_all(call)
            if (released := _majority_outcome(results, current, lambda model_state: model_state.released)) is not None:
                self._desired.released = released
                self._desired.revision += 1
            _reset_affinity(results)
        return report(results, _OTHERS_CATCH_UP)

    async def _join_group(self, call: AdminCall) -> aiohttp_web.Response:
        """Call all workers concurrently, because each blocks until the whole process group has joined."""
        body, workers = web.convert(call.fields, _GroupBody, strict=False), list(self._fleet.workers)
        if down := next((worker for worker in workers if not worker.is_up), None):
            message = f"the {down.role} worker at {down.url} is down; wait for it, or /remove_worker"
            raise RequestError(message, status=503)
        *offsets, end = accumulate((worker.info.rank_count for worker in workers), initial=body.rank_offset)
        if end > body.world_size:
            message = f"world_size must be at least {end}: rank_offset, and the workers' {end - body.rank_offset} ranks"
            raise RequestError(message, field="world_size")
        calls = (call.with_fields(rank_offset=offset) for offset in offsets)
        results = await asyncio.gather(
            *(each.send(self._http, worker) for each, worker in zip(calls, workers, strict=True))
        )
        return report(results, "destroy the group before making it again")

    async def _leave_group(self, call: AdminCall) -> aiohttp_web.Response:
        return report(await self._coordinator.send_to_all(call))

    def _current_workers(self) -> list[WorkerHandle]:
        self._fleet.review()
        return list(filter(self._fleet.is_current, self._fleet.workers))


def _majority_outcome(
    results: list[AdminResult], current: Collection[WorkerHandle], outcome: Callable[[ModelState], Value]
) -> Value | None:
    """The outcome on most workers. A success with any other outcome is turned into a failure.

    Workers that were behind before the change vote only if all were behind.
    """
    done = [result for result in results if result.is_success]
    votes = Counter(outcome(result.worker.model_state) for result in done if result.worker in current or not current)
    agreed = votes.most_common(1)[0][0] if votes else None
    for result in done:
        if outcome(result.worker.model_state) != agreed:
            result.status, result.message = 409, "the change has left it unlike the other workers"
    return agreed


def _is_set(call: AdminCall, field: str) -> bool:
    return str(call.fields.get(field)).lower() in ("true", "1")


def _reset_affinity(results: list[AdminResult]) -> None:
    for result in results:
        if result.is_reached and not result.is_refusal:
            result.worker.affinity = Affinity(result.worker.info.max_total_tokens)


def _pinned(call: AdminCall, results: list[AdminResult]) -> AdminCall:
    """Pin the hub commit, so that a worker which catches up later gets it even if the branch has moved."""
    commit = next((result.commit for result in results if result.commit), None)
    return call.with_fields(revision=commit) if commit else call
