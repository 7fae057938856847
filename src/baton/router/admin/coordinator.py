"""Applies admin changes to all workers: one change at a time, each to its end, and with no conflicting request."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn

import aiohttp
from aiohttp import web as aiohttp_web

from baton.errors import RequestError
from baton.http.drain import Drain
from baton.router.admin.reconciler import Reconciler
from baton.router.fleet.admin_call import AdminCall, AdminResult
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.gate import RouterGate
from baton.router.fleet.worker_handle import WorkerHandle
from baton.runtime.serial_queue import SerialQueue
from baton.runtime.tasks import Tasks

Change = Callable[[AdminCall], Awaitable[aiohttp_web.Response]]

_MAX_WAITING_CHANGES = 64
_REQUEST_WAIT_S = 600.0
_RECALL_WAIT_S = 2.0
_CONFIRM_WAIT_S = 30.0
_RETRY_INTERVAL_S = 0.25


class UpdateCoordinator:
    def __init__(
        self, http: aiohttp.ClientSession, fleet: Fleet, gate: RouterGate, drain: Drain, admin_headers: dict[str, str]
    ) -> None:
        self._http = http
        self._fleet = fleet
        self._gate = gate
        self._drain = drain
        self._headers = admin_headers
        self._reconciler = Reconciler(http, fleet, admin_headers)
        self._queue = SerialQueue(_MAX_WAITING_CHANGES, full_status=503)
        self._tasks = Tasks()
        self._watcher: asyncio.Task[NoReturn] | None = None

    async def close(self) -> None:
        await self._tasks.close()
        await self._queue.close()
        self._fleet.desired.forget_pushes()

    async def run(self, change: Change, call: AdminCall) -> aiohttp_web.Response:
        """Queue a change and return its reply. It runs to its end even if the client disconnects."""
        self._drain.active += 1
        return await self._queue.run(partial(self._apply, change, call), cleanup=partial(self._finish, call))

    @asynccontextmanager
    async def requests_drained(
        self, call: AdminCall, adapter: str | None = None, *, abort: bool = False
    ) -> AsyncIterator[None]:
        """Within the block no worker has a request from this router, or none that names `adapter`."""
        with self._gate.closed(adapter):
            await self._wait_for_requests(call, abort, may_recall=adapter is None)
            yield

    async def send_to_all(self, call: AdminCall, undo: AdminCall | None = None) -> list[AdminResult]:
        """Send `call` to every worker, and adopt all their new model states at once, just before returning.

        The caller can then set the desired state before any request sees a worker differ from it or from its peer.
        A worker that resolves another hub commit than most do gets `undo`, and then the call pinned to that commit.
        """
        workers = list(self._fleet.workers)
        for worker in workers:
            worker.is_changing = True
        try:
            results = await asyncio.gather(*(self._send_and_confirm(call, worker) for worker in workers))
            if len(commits := Counter(result.commit for result in results if result.commit)) > 1:
                pinned = call.with_fields(revision=commits.most_common(1)[0][0])
                results = await asyncio.gather(*(self._send_pinned(pinned, undo, result) for result in results))
        finally:
            for worker in workers:
                worker.is_changing = False
                worker.adopt_model_state()
        return results

    async def _send_pinned(self, call: AdminCall, undo: AdminCall | None, first: AdminResult) -> AdminResult:
        if first.commit in (None, call.fields["revision"]):
            return first
        if undo:
            await undo.send(self._http, first.worker)
        return await self._send_and_confirm(call, first.worker)

    async def _send_and_confirm(self, call: AdminCall, worker: WorkerHandle) -> AdminResult:
        instance_id = worker.info.instance_id
        result = await call.send(self._http, worker)
        deadline_s = time.monotonic() + _CONFIRM_WAIT_S
        while not (is_confirmed := await worker.refresh(self._http, self._headers)):
            if not worker.is_up or time.monotonic() > deadline_s:
                break
            await asyncio.sleep(_RETRY_INTERVAL_S)  # the probe failed because the router is out of file descriptors
        if result.is_success and not (is_confirmed and worker.info.instance_id == instance_id):
            return AdminResult(worker, 502, "it was lost before the change could be confirmed")
        return result

    async def _apply(self, change: Change, call: AdminCall) -> aiohttp_web.Response:
        self._watcher = self._watcher or self._tasks.spawn(self._keep_reconciled())
        await self.probe([worker for worker in self._fleet.workers if worker.is_up])
        await self._reconciler.run()
        return await change(call)

    def _finish(self, call: AdminCall) -> None:
        self._drain.active -= 1
        if not self._fleet.desired.is_keeping(call):
            call.close()
        self._fleet.changed.notify()  # the desired state may have changed

    async def _keep_reconciled(self) -> NoReturn:
        while True:
            if self._reconciler.due():
                await self._queue.start(self._reconciler.run)
            else:
                await self._fleet.changed.wait(self._reconciler.next_retry_in_s())

    async def _wait_for_requests(self, call: AdminCall, abort: bool, may_recall: bool) -> None:
        deadline_s = time.monotonic() + _REQUEST_WAIT_S
        while self._gate.conflicting():
            if time.monotonic() > deadline_s:
                message = f"requests are still running after {_REQUEST_WAIT_S:.0f} s; abort them, and try again"
                raise RequestError(message, status=503)
            # This is repeated, because a request that is on its way to a worker misses the abort.
            await (self._abort(call) if abort else self._recall_from_paused(may_recall))
            await self._reconciler.run()  # a request may be waiting for a worker that has restarted
            await self._gate.wait_until_clear(_RETRY_INTERVAL_S)

    async def _abort(self, call: AdminCall) -> None:
        for ticket in self._gate.conflicting():
            ticket.abort()
        abort = AdminCall("/abort_request", {"abort_all": True}, headers=call.headers)
        workers = (*self._fleet.workers, *self._fleet.leaving)
        await asyncio.gather(*(abort.send(self._http, worker) for worker in workers))

    async def _recall_from_paused(self, may_recall: bool) -> None:
        """Requests on a paused worker would never end. Those with no token yet can restart under the new weights."""
        if not (paused := [worker for worker in self._fleet.workers if worker.is_paused and worker.in_flight]):
            return
        if may_recall:
            for ticket in self._gate.conflicting():
                ticket.recall()
            await self._gate.wait_until_clear(_RECALL_WAIT_S)
        await self.probe(paused)
        if self._gate.conflicting() and any(worker.is_paused and worker.in_flight for worker in paused):
            raise RequestError("generation is paused in the middle of answers; abort them, or /continue_generation")

    async def probe(self, workers: Sequence[WorkerHandle]) -> None:
        await asyncio.gather(*(worker.probe(self._http, self._headers) for worker in workers))
