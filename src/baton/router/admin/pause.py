"""Pausing and continuing generation. It waits for no change of the model, since a change may be waiting for it."""

import asyncio
from typing import Literal, NoReturn

import aiohttp
from aiohttp import web as aiohttp_web
from msgspec import Struct

from baton.errors import RequestError
from baton.http import web
from baton.router.fleet.admin_call import AdminCall, AdminResult
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.gate import RouterGate
from baton.router.fleet.headers import passed_headers
from baton.router.fleet.worker_handle import WorkerHandle
from baton.runtime.tasks import Tasks

_PAUSE = "/pause_generation"
_RETRY_S = 5.0


class _PauseBody(Struct):
    mode: Literal["abort", "retract", "in_place"] | None = None


class PauseRoutes:
    def __init__(
        self, http: aiohttp.ClientSession, fleet: Fleet, gate: RouterGate, admin_headers: dict[str, str]
    ) -> None:
        self._http = http
        self._fleet = fleet
        self._gate = gate
        self._headers = admin_headers
        self._repeated: AdminCall | None = None  # for a worker that has missed it
        self._lock = asyncio.Lock()
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.close()

    async def handle(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        """It goes on if the client leaves. A worker that is down gets the order when it is back."""
        fields = {}
        if request.path == _PAUSE:
            fields["mode"] = web.parse(await web.read_body(request) or b"{}", _PauseBody).mode or "abort"
        call = AdminCall(request.path, fields, headers=passed_headers(request))
        if refusal := await asyncio.shield(self._tasks.spawn(self._apply(call))):
            worker = refusal.worker
            raise RequestError(f"{refusal.message} (at the {worker.role} worker {worker.url})", status=refusal.status)
        message = "Generation is paused." if request.path == _PAUSE else "Generation continues."
        return web.json_response({"message": message, "status": "ok"})

    async def _apply(self, call: AdminCall) -> AdminResult | None:
        """Returns the failure of a worker that is up, if there is one."""
        desired = self._fleet.desired
        async with self._lock:
            if call.fields.get("mode") == "abort":
                for ticket in self._gate.admitted():
                    ticket.abort()
            # Meanwhile neither state is enforced, or every worker would be out for a moment.
            earlier, desired.is_paused = desired.is_paused, None
            results = await self._give(call, [worker for worker in self._workers() if worker.is_up])
            if results and all(result.is_refusal for result in results):
                desired.is_paused = earlier
                self._fleet.changed.notify()
                return results[0]
            desired.is_paused = call.path == _PAUSE
            self._fleet.changed.notify()
            if not self._repeated:
                self._tasks.spawn(self._watch())
            self._repeated = AdminCall(call.path, call.fields, headers=self._headers)
            return await self._repeat()

    async def _watch(self) -> NoReturn:
        while True:
            await self._fleet.changed.wait_until(self._out_of_step)
            async with self._lock:
                failure = await self._repeat()
            if failure:
                await asyncio.sleep(_RETRY_S)

    async def _repeat(self) -> AdminResult | None:
        assert self._repeated
        results = await self._give(self._repeated, self._out_of_step())
        return next((result for result in results if not result.is_success and result.worker.is_up), None)

    async def _give(self, call: AdminCall, workers: list[WorkerHandle]) -> list[AdminResult]:
        async def give(worker: WorkerHandle) -> AdminResult:
            result = await call.give(self._http, worker)
            await worker.refresh(self._http, self._headers)
            return result

        return await asyncio.gather(*map(give, workers))

    def _out_of_step(self) -> list[WorkerHandle]:
        is_paused = self._fleet.desired.is_paused
        return [worker for worker in self._workers() if worker.is_up and worker.info.is_paused != is_paused]

    def _workers(self) -> list[WorkerHandle]:
        return [*self._fleet.workers, *self._fleet.leaving]
