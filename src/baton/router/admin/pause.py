"""Pauses and continues generation. This bypasses the queue of model changes, since a change may be waiting for it."""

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
        self._last_call: AdminCall | None = None  # resent to any worker that missed it
        self._lock = asyncio.Lock()
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.close()

    async def handle(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        """The call continues if the client disconnects. A worker that is down gets it when it is back."""
        fields = {}
        if request.path == _PAUSE:
            fields["mode"] = web.parse(await web.read_body(request) or b"{}", _PauseBody).mode or "abort"
        call = AdminCall(request.path, fields, headers=passed_headers(request))
        if failure := await asyncio.shield(self._tasks.spawn(self._apply(call))):
            worker = failure.worker
            raise RequestError(f"{failure.message} (at the {worker.role} worker {worker.url})", status=failure.status)
        message = "Generation is paused." if request.path == _PAUSE else "Generation continues."
        return web.json_response({"message": message, "status": "ok"})

    async def _apply(self, call: AdminCall) -> AdminResult | None:
        """Returns the failure of a worker that is up, if there is one."""
        desired = self._fleet.desired
        async with self._lock:
            if call.fields.get("mode") == "abort":
                for ticket in self._gate.admitted():
                    ticket.abort()
            # Neither state is enforced during the calls, or every worker would briefly be out of rotation.
            earlier, desired.is_paused = desired.is_paused, None
            results = await self._send_to(call, [worker for worker in self._workers() if worker.is_up])
            if results and all(result.is_refusal for result in results):
                desired.is_paused = earlier
                self._fleet.changed.notify()
                return results[0]
            desired.is_paused = call.path == _PAUSE
            self._fleet.changed.notify()
            if not self._last_call:
                self._tasks.spawn(self._keep_in_step())
            self._last_call = AdminCall(call.path, call.fields, headers=self._headers)
            return await self._resend()

    async def _keep_in_step(self) -> NoReturn:
        while True:
            await self._fleet.changed.wait_until(self._out_of_step)
            async with self._lock:
                failure = await self._resend()
            if failure:
                await asyncio.sleep(_RETRY_S)

    async def _resend(self) -> AdminResult | None:
        assert self._last_call
        results = await self._send_to(self._last_call, self._out_of_step())
        return next((result for result in results if not result.is_success and result.worker.is_up), None)

    async def _send_to(self, call: AdminCall, workers: list[WorkerHandle]) -> list[AdminResult]:
        async def send(worker: WorkerHandle) -> AdminResult:
            result = await call.send(self._http, worker)
            await worker.refresh(self._http, self._headers)
            return result

        return await asyncio.gather(*map(send, workers))

    def _out_of_step(self) -> list[WorkerHandle]:
        is_paused = self._fleet.desired.is_paused
        return [worker for worker in self._workers() if worker.is_up and worker.info.is_paused != is_paused]

    def _workers(self) -> list[WorkerHandle]:
        return [*self._fleet.workers, *self._fleet.leaving]
