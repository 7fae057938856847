"""Brings a worker that has restarted, joined or missed a change up to the fleet's standard."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import replace

import aiohttp

from baton.router.fleet import Fleet
from baton.router.member import Member, Setback
from baton.router.orders import Order

logger = logging.getLogger(__name__)

_RETRY_S = 30.0  # a missing folder may appear, or a full disk be emptied
_NOT_KEPT = (
    "the router keeps no broadcast and only so many pushes, and files may have changed; update all the weights again"
)


class CatchUp:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet, admin_headers: dict[str, str]) -> None:
        self._http = http
        self._fleet = fleet
        self._standard = fleet.standard
        self._headers = admin_headers

    def due(self) -> list[Member]:
        return [member for member in self._fleet.members if member.is_up and self._is_due(member)]

    async def run(self) -> None:
        """No change may run meanwhile."""
        await asyncio.gather(*map(self._bring_up, self.due()))

    def _is_due(self, member: Member) -> bool:
        if not self._standard.lag_of(member.holdings):
            return False
        setback = member.setback
        return not setback or setback.revision != self._standard.revision or time.monotonic() > setback.retry_at_s

    async def _bring_up(self, member: Member) -> None:
        instance_id, reason, retry_s = member.info.instance_id, _NOT_KEPT, float("inf")
        for order in self._orders(member):
            result = await replace(order, headers=self._headers).give(self._http, member)
            await member.probe(self._http, self._headers)
            if not result.is_success:
                reason, retry_s = f"{order.path} failed: {result.message}", _RETRY_S
                if order.path != "/load_lora_adapter" or not member.is_up:  # no later order depends on an adapter
                    break
        if not self._standard.lag_of(member.holdings):
            member.setback = None
            logger.info("the %s worker at %s has caught up", member.role, member.url)
        elif member.is_up and member.info.instance_id == instance_id:
            member.setback = Setback(reason, self._standard.revision, time.monotonic() + retry_s)

    def _orders(self, member: Member) -> Iterator[Order]:
        """Each is chosen by what the worker has after the one before."""
        standard = self._standard
        if standard.released is not None and (tags := member.holdings.released - standard.released):
            yield Order("/resume_memory_occupation", {"tags": sorted(tags)})
        if standard.lacks_weights(member.holdings):
            yield from standard.weight_orders()
        for name in standard.stale_adapters(member.holdings):
            if name in member.holdings.adapters:
                yield Order("/unload_lora_adapter", {"lora_name": name})
            if adapter := standard.adapters.get(name):
                yield adapter.order
        if standard.released and (tags := standard.released - member.holdings.released):
            yield Order("/release_memory_occupation", {"tags": sorted(tags)})
