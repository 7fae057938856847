"""The router's routes that change the model on every worker."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Annotated, TypeVar

import aiohttp
from aiohttp import web as aiohttp_web
from msgspec import Meta, Struct

from baton import web
from baton.errors import RequestError
from baton.router.affinity import Affinity
from baton.router.fleet import Fleet
from baton.router.gate import Gate
from baton.router.member import Holdings, Member
from baton.router.orders import Order, Result, report
from baton.router.spool import encoded_tensor_names
from baton.router.standard import Adapter, Weights
from baton.router.turns import Change, Turns

Value = TypeVar("Value")

_LEFT_OUT = "the others are out of rotation until they have caught up"


class _AdapterBody(Struct):
    lora_name: str


class _GroupBody(Struct):
    rank_offset: Annotated[int, Meta(ge=0)]
    world_size: int


class Changes:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet, gate: Gate, turns: Turns) -> None:
        self._http = http
        self._fleet = fleet
        self._standard = fleet.standard
        self._gate = gate
        self._turns = turns
        self.by_path: dict[str, Change] = {
            "/load_lora_adapter": self._load_adapter,
            "/unload_lora_adapter": self._unload_adapter,
            "/update_weights_from_disk": self._update_weights,
            "/update_weights_from_tensor": self._update_weights,
            "/update_weights_from_distributed": self._update_weights,
            "/init_weights_update_group": self._join_group,
            "/destroy_weights_update_group": self._leave_group,
            "/release_memory_occupation": self._change_memory,
            "/resume_memory_occupation": self._change_memory,
        }

    async def handle(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        is_raw = request.path == "/update_weights_from_tensor" and request.headers.get("Content-Type", "").startswith(
            web.BYTES
        )
        order = await (Order.of_raw(request) if is_raw else Order.of(request))
        return await self._turns.take(self.by_path[request.path], order)

    async def _update_weights(self, order: Order) -> aiohttp_web.Response:
        if _is_set(order, "check_only"):
            return report(await self._turns.give_all(order))
        # So that a bad update holds up and aborts nobody. A broadcast comes only once, and cannot be tried first.
        if self._gate.in_the_way() and order.path != "/update_weights_from_distributed":
            checks = await self._turns.give_all(order.with_fields(check_only=True))
            if not any(result.is_success for result in checks):
                return report(checks)
        async with self._turns.cleared(order, abort=_is_set(order, "abort_all_requests")):
            current = self._current()
            earlier = [member.holdings for member in current]
            results = await self._turns.give_all(order)
            if weights := _agreed(results, current, lambda holdings: holdings.weights):
                self._fleet.set_weights(Weights(*weights), earlier)
                self._keep(_pinned(order, results))
            elif earlier and any(result.is_reached and not result.is_refusal for result in results):
                # A worker that was lost may come back with the update, which the rest do not have.
                before = Counter(holdings.weights for holdings in earlier).most_common(1)[0][0]
                self._fleet.set_weights(Weights(*before), earlier)
            _forget_caches(results)
        return report(results, _LEFT_OUT)

    def _keep(self, order: Order) -> None:
        if order.path == "/update_weights_from_disk":
            self._standard.keep_checkpoint(order)
        elif order.path == "/update_weights_from_distributed":
            self._standard.note_replaced(frozenset(order.fields["names"]))
        elif order.spool:
            self._standard.keep_push(order, order.spool.tensor_names(), order.spool.size_bytes)
        else:
            given = order.fields["serialized_named_tensors"]  # a list has the same file for each rank
            names = encoded_tensor_names(given if isinstance(given, str) else given[0])
            self._standard.keep_push(order, names, 2 * len(order.json_body))  # parsed, and encoded

    async def _load_adapter(self, order: Order) -> aiohttp_web.Response:
        name = web.convert(order.fields, _AdapterBody).lora_name
        with self._gate.closed(name):
            current = self._current()
            holders = [member for member in self._fleet.members if name in member.holdings.adapters]
            undo = Order("/unload_lora_adapter", {"lora_name": name}, headers=order.headers)
            results = await self._turns.give_all(order, undo)
            loaded = [result for result in results if result.is_success and result.member not in holders]
            digest = _agreed(results, current, lambda holdings: holdings.adapters.get(name))
            if digest and not any(result.is_refusal and result.member in current for result in results):
                self._standard.set_adapter(name, Adapter(digest, _pinned(order, results)))
                return report(results, _LEFT_OUT)
            # One worker's missing folder is no reason to take it out of rotation.
            await asyncio.gather(*(undo.give(self._http, result.member) for result in loaded))
            await self._turns.probe([result.member for result in loaded])
        return report(results, "those that did not have it before have unloaded it again")

    async def _unload_adapter(self, order: Order) -> aiohttp_web.Response:
        name = web.convert(order.fields, _AdapterBody).lora_name
        async with self._turns.cleared(order, name):
            results = await self._turns.give_all(order)
            # Even if no worker has it now: one that is down may, or one that cannot load it is waiting for it.
            if any(result.is_success for result in results) or self._standard.adapters.get(name):
                self._standard.set_adapter(name, None)
        return report(results, "any other that has it is out of rotation until it has caught up")

    async def _change_memory(self, order: Order) -> aiohttp_web.Response:
        async with self._turns.cleared(order):
            current = self._current()
            results = await self._turns.give_all(order)
            if (released := _agreed(results, current, lambda holdings: holdings.released)) is not None:
                self._standard.released = released
                self._standard.revision += 1
            _forget_caches(results)
        return report(results, _LEFT_OUT)

    async def _join_group(self, order: Order) -> aiohttp_web.Response:
        """All at once, since each waits for the whole group."""
        body, members = web.convert(order.fields, _GroupBody, strict=False), list(self._fleet.members)
        if down := next((member for member in members if not member.is_up), None):
            message = f"the {down.role} worker at {down.url} is down; wait for it, or /remove_worker"
            raise RequestError(message, status=503)
        *offsets, end = accumulate((member.info.rank_count for member in members), initial=body.rank_offset)
        if end > body.world_size:
            message = f"world_size must be at least {end}: rank_offset, and the workers' {end - body.rank_offset} ranks"
            raise RequestError(message, field="world_size")
        orders = (order.with_fields(rank_offset=offset) for offset in offsets)
        results = await asyncio.gather(
            *(each.give(self._http, member) for each, member in zip(orders, members, strict=True))
        )
        return report(results, "destroy the group before making it again")

    async def _leave_group(self, order: Order) -> aiohttp_web.Response:
        return report(await self._turns.give_all(order))

    def _current(self) -> list[Member]:
        self._fleet.review()
        return list(filter(self._fleet.is_current, self._fleet.members))


def _agreed(results: list[Result], current: Collection[Member], outcome: Callable[[Holdings], Value]) -> Value | None:
    """What the change has led to on most workers. A success that has led elsewhere becomes a failure.

    Workers that were behind have a say only if all were.
    """
    done = [result for result in results if result.is_success]
    votes = Counter(outcome(result.member.holdings) for result in done if result.member in current or not current)
    agreed = votes.most_common(1)[0][0] if votes else None
    for result in done:
        if outcome(result.member.holdings) != agreed:
            result.status, result.message = 409, "the change has left it unlike the other workers"
    return agreed


def _is_set(order: Order, field: str) -> bool:
    return str(order.fields.get(field)).lower() in ("true", "1")


def _forget_caches(results: list[Result]) -> None:
    for result in results:
        if result.is_reached and not result.is_refusal:
            result.member.affinity = Affinity(result.member.info.max_total_tokens)


def _pinned(order: Order, results: list[Result]) -> Order:
    """So that a worker which catches up later gets the same commit, wherever the branch has moved."""
    commit = next((result.commit for result in results if result.commit), None)
    return order.with_fields(revision=commit) if commit else order
