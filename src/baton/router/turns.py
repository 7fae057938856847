"""How a change of the model is carried out: alone, to its end, and with no request in its way."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

import aiohttp
from aiohttp import web as aiohttp_web

from baton.drain import Drain
from baton.errors import RequestError
from baton.router.catch_up import CatchUp
from baton.router.fleet import Fleet
from baton.router.gate import Gate
from baton.router.member import Member
from baton.router.orders import Order, Result
from baton.tasks import Tasks

Change = Callable[[Order], Awaitable[aiohttp_web.Response]]

_MAX_WAITING_CHANGES = 64
_REQUEST_WAIT_S = 600.0
_RECALL_WAIT_S = 2.0
_CONFIRM_WAIT_S = 30.0
_POLL_S, _PROBE_S, _CATCH_UP_POLL_S = 0.005, 0.25, 0.05


class Turns:
    def __init__(
        self, http: aiohttp.ClientSession, fleet: Fleet, gate: Gate, drain: Drain, admin_headers: dict[str, str]
    ) -> None:
        self._http = http
        self._fleet = fleet
        self._gate = gate
        self._drain = drain
        self._headers = admin_headers
        self._catch_up = CatchUp(http, fleet, admin_headers)
        self._turn = asyncio.Lock()
        self._waiting_count = 0
        self._tasks = Tasks()
        self._watcher: asyncio.Task[NoReturn] | None = None

    async def close(self) -> None:
        await self._tasks.close()
        self._fleet.standard.forget_pushes()

    async def take(self, change: Change, order: Order) -> aiohttp_web.Response:
        """The change has a task of its own, which a client that leaves does not cancel."""
        outcome = await asyncio.shield(self._tasks.spawn(self._run(change, order)))
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    @asynccontextmanager
    async def cleared(self, order: Order, adapter: str | None = None, *, abort: bool = False) -> AsyncIterator[None]:
        """Within the block no worker has a request from this router, or none that names `adapter`."""
        with self._gate.closed(adapter):
            await self._wait_for_requests(order, abort, may_recall=adapter is None)
            yield

    async def give_all(self, order: Order, undo: Order | None = None) -> list[Result]:
        """The workers' new holdings are adopted all at once, and just as this returns.

        So the caller can set the standard before anything sees a worker differ from it, or from its partner.
        Workers that find another commit on the hub than most do get `undo`, and then the order with that commit.
        """
        members = list(self._fleet.members)
        for member in members:
            member.is_changing = True
        try:
            results = await asyncio.gather(*(self._give(order, member) for member in members))
            if len(commits := Counter(result.commit for result in results if result.commit)) > 1:
                pinned = order.with_fields(revision=commits.most_common(1)[0][0])
                results = await asyncio.gather(*(self._give_pinned(pinned, undo, result) for result in results))
        finally:
            for member in members:
                member.is_changing = False
                member.adopt_holdings()
        return results

    async def _give_pinned(self, order: Order, undo: Order | None, first: Result) -> Result:
        if first.commit in (None, order.fields["revision"]):
            return first
        if undo:
            await undo.give(self._http, first.member)
        return await self._give(order, first.member)

    async def _give(self, order: Order, member: Member) -> Result:
        instance_id = member.info.instance_id
        result = await order.give(self._http, member)
        deadline_s = time.monotonic() + _CONFIRM_WAIT_S
        while not (is_confirmed := await member.refresh(self._http, self._headers)):
            if not member.is_up or time.monotonic() > deadline_s:
                break
            await asyncio.sleep(_PROBE_S)  # the router is short of descriptors
        if result.is_success and not (is_confirmed and member.info.instance_id == instance_id):
            return Result(member, 502, "it was lost before the change could be confirmed")
        return result

    async def _run(self, change: Change, order: Order) -> aiohttp_web.Response | RequestError:
        self._waiting_count += 1
        self._drain.active += 1
        try:
            if self._waiting_count > _MAX_WAITING_CHANGES:
                raise RequestError(f"{_MAX_WAITING_CHANGES} changes are waiting already", status=503)
            async with self._turn:
                self._watcher = self._watcher or self._tasks.spawn(self._watch())
                await self.probe([member for member in self._fleet.members if member.is_up])
                await self._catch_up.run()
                return await change(order)
        except RequestError as error:
            return error  # nobody may be left to hear it raised
        finally:
            self._waiting_count -= 1
            self._drain.active -= 1
            if not self._fleet.standard.is_keeping(order):
                order.close()

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CATCH_UP_POLL_S)
            if self._catch_up.due():
                async with self._turn:
                    await self._catch_up.run()

    async def _wait_for_requests(self, order: Order, abort: bool, may_recall: bool) -> None:
        deadline_s, look_at_s = time.monotonic() + _REQUEST_WAIT_S, 0.0
        while self._gate.in_the_way():
            if (now_s := time.monotonic()) > deadline_s:
                message = f"requests are still running after {_REQUEST_WAIT_S:.0f} s; abort them, and try again"
                raise RequestError(message, status=503)
            if now_s > look_at_s:  # again and again, since a request may be on its way to a worker
                look_at_s = now_s + _PROBE_S
                await (self._abort(order) if abort else self._recall_from_paused(may_recall))
                await self._catch_up.run()  # an answer may be waiting for a worker that has restarted
            await asyncio.sleep(_POLL_S)

    async def _abort(self, order: Order) -> None:
        for passage in self._gate.in_the_way():
            passage.abort()
        abort = Order("/abort_request", {"abort_all": True}, headers=order.headers)
        members = (*self._fleet.members, *self._fleet.leaving)
        await asyncio.gather(*(abort.give(self._http, member) for member in members))

    async def _recall_from_paused(self, may_recall: bool) -> None:
        """Requests on a paused worker would never end. Those with no token yet can as well have new weights."""
        if not (paused := [member for member in self._fleet.members if member.is_paused and member.in_flight]):
            return
        deadline_s = time.monotonic() + _RECALL_WAIT_S
        while may_recall and (passages := self._gate.in_the_way()) and time.monotonic() < deadline_s:
            for passage in passages:
                passage.recall()
            await asyncio.sleep(_POLL_S)
        await self.probe(paused)
        if self._gate.in_the_way() and any(member.is_paused and member.in_flight for member in paused):
            raise RequestError("generation is paused in the middle of answers; abort them, or /continue_generation")

    async def probe(self, members: Sequence[Member]) -> None:
        await asyncio.gather(*(member.probe(self._http, self._headers) for member in members))
