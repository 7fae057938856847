"""Stops requests from reaching a worker that has restarted with another model, before a health check has noticed.

Only a new connection can reach a new process. So a new connection is used only after a fresh health check passes.
"""

import asyncio
import ssl
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection

from baton.errors import RequestError
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.worker_handle import WorkerHandle

# The worker to which the current task is about to send a request.
target_worker: ContextVar[WorkerHandle] = ContextVar("target_worker")


class CheckingConnector(aiohttp.TCPConnector):
    def __init__(
        self, fleet: Fleet, probe_http: aiohttp.ClientSession, own_headers: dict[str, str], tls: ssl.SSLContext | None
    ) -> None:
        super().__init__(limit=0, ssl=tls or True)
        self._fleet = fleet
        self._probe_http = probe_http
        self._own_headers = own_headers
        self._checked: WeakSet[object] = WeakSet()

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Connection:
        worker = target_worker.get()
        instance_id = worker.info.instance_id
        connection = await super().connect(req, traces, timeout)
        if (protocol := connection.protocol) not in self._checked:
            try:
                await self.check(worker, instance_id)
            except BaseException:
                connection.close()
                raise
            self._checked.add(protocol)
        return connection

    async def refresh(self, workers: Iterable[WorkerHandle]) -> None:
        await asyncio.gather(*(worker.refresh(self._probe_http, self._own_headers) for worker in workers))

    async def check(self, worker: WorkerHandle, instance_id: str) -> None:
        """Raises unless the worker is still the process that was chosen, and has the current model."""
        is_confirmed = await worker.refresh(self._probe_http, self._own_headers)
        if worker.is_up and not is_confirmed and worker.resource_errors.is_recent:
            raise worker.resource_errors.error()
        if not is_confirmed or self._fleet.lag_of(worker):
            raise RequestError(f"the {worker.role} worker is not known to have the current model", status=503)
        if worker.info.instance_id != instance_id:
            raise RequestError(f"lost the {worker.role} worker: it has restarted", status=502)
