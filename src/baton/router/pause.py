"""Pausing and continuing generation. It waits for no change of the model, since a change may be waiting for it."""

import asyncio
from typing import Literal, NoReturn

import aiohttp
from aiohttp import web as aiohttp_web
from msgspec import Struct

from baton import web
from baton.errors import RequestError
from baton.router.fleet import Fleet
from baton.router.gate import Gate
from baton.router.headers import passed_headers
from baton.router.member import Member
from baton.router.orders import Order, Result
from baton.tasks import Tasks

_PAUSE = "/pause_generation"
_POLL_S, _RETRY_S = 0.05, 5.0


class _PauseBody(Struct):
    mode: Literal["abort", "retract", "in_place"] | None = None


class Pause:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet, gate: Gate, admin_headers: dict[str, str]) -> None:
        self._http = http
        self._fleet = fleet
        self._gate = gate
        self._headers = admin_headers
        self._repeated: Order | None = None  # for a worker that has missed it
        self._lock = asyncio.Lock()
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.close()

    async def handle(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        """It goes on if the client leaves. A worker that is down gets the order when it is back."""
        fields = {}
        if request.path == _PAUSE:
            fields["mode"] = web.parse(await web.read_body(request) or b"{}", _PauseBody).mode or "abort"
        order = Order(request.path, fields, headers=passed_headers(request))
        if refusal := await asyncio.shield(self._tasks.spawn(self._apply(order))):
            member = refusal.member
            raise RequestError(f"{refusal.message} (at the {member.role} worker {member.url})", status=refusal.status)
        message = "Generation is paused." if request.path == _PAUSE else "Generation continues."
        return web.json_response({"message": message, "status": "ok"})

    async def _apply(self, order: Order) -> Result | None:
        """Returns the failure of a worker that is up, if there is one."""
        standard = self._fleet.standard
        async with self._lock:
            if order.fields.get("mode") == "abort":
                for passage in self._gate.inside():
                    passage.abort()
            # Meanwhile neither state is enforced, or every worker would be out for a moment.
            earlier, standard.is_paused = standard.is_paused, None
            results = await self._give(order, [member for member in self._members() if member.is_up])
            if results and all(result.is_refusal for result in results):
                standard.is_paused = earlier
                return results[0]
            standard.is_paused = order.path == _PAUSE
            if not self._repeated:
                self._tasks.spawn(self._watch())
            self._repeated = Order(order.path, order.fields, headers=self._headers)
            return await self._repeat()

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_S)
            async with self._lock:
                failure = await self._repeat()
            if failure:
                await asyncio.sleep(_RETRY_S)

    async def _repeat(self) -> Result | None:
        assert self._repeated
        is_paused = self._fleet.standard.is_paused
        due = [member for member in self._members() if member.is_up and member.info.is_paused != is_paused]
        results = await self._give(self._repeated, due)
        return next((result for result in results if not result.is_success and result.member.is_up), None)

    async def _give(self, order: Order, members: list[Member]) -> list[Result]:
        async def give(member: Member) -> Result:
            result = await order.give(self._http, member)
            await member.refresh(self._http, self._headers)
            return result

        return await asyncio.gather(*map(give, members))

    def _members(self) -> list[Member]:
        return [*self._fleet.members, *self._fleet.leaving]
