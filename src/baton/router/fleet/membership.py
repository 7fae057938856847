"""Runs the workers' health checks, and serves the routes that add, remove, drain or re-role a worker."""

import asyncio
import logging
import time
from typing import Annotated, Literal, NoReturn
from urllib.parse import unquote

import aiohttp
import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Meta, Struct

from baton.config import Role
from baton.errors import RequestError, SetupError, error_message
from baton.http import web
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.headers import passed_headers
from baton.router.fleet.roles import RoleBalancer
from baton.router.fleet.worker_handle import WorkerHandle
from baton.runtime.tls import require_https

logger = logging.getLogger(__name__)

_MAX_WORKERS = 1024
_REVIEW_INTERVAL_S, _ROLE_INTERVAL_S = 0.1, 1.0


class WorkerBody(Struct):
    url: Annotated[str, Meta(max_length=2048)]


class NewWorkerBody(WorkerBody):
    worker_type: Literal["prefill", "decode", "regular", "unified"] | None = None  # by default, the worker is asked
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None


class WorkerRoleBody(WorkerBody):
    role: Role


class Membership:
    def __init__(
        self, http: aiohttp.ClientSession, fleet: Fleet, own_headers: dict[str, str], *, needs_tls: bool = False
    ) -> None:
        self._needs_tls = needs_tls
        self._http = http
        self._fleet = fleet
        self._own_headers = own_headers
        self._watchers = {worker: self._watch(worker) for worker in fleet.workers}
        self._reviewer = asyncio.create_task(self._review())

    def close(self) -> None:
        for watcher in (*self._watchers.values(), self._reviewer):
            watcher.cancel()

    async def log_loads(self, interval_s: float) -> NoReturn:
        while True:
            await asyncio.sleep(interval_s)
            loads = (
                f"{worker.role} {worker.url} {worker.load if worker.is_up else 'down'}"
                for worker in self._fleet.workers
            )
            logger.info("loads: %s", ", ".join(loads))

    async def balance_roles(self, balancer: RoleBalancer, admin_headers: dict[str, str]) -> NoReturn:
        while True:
            await asyncio.sleep(_ROLE_INTERVAL_S)
            serving = list(filter(self._fleet.is_serving, self._fleet.workers))
            for worker, role in balancer.review(serving, time.monotonic()):
                try:
                    body = msgspec.json.encode(WorkerRoleBody(worker.url, role))
                    status, reply, _ = await worker.fetch(self._http, "POST", "/set_role", body, admin_headers)
                    if status != 200:
                        raise RequestError(error_message(reply))
                except RequestError as error:
                    logger.warning("the worker at %s cannot become a %s worker: %r", worker.url, role, error.message)
                    continue
                logger.info("the worker at %s is now a %s worker, to keep within --slo", worker.url, role)
                worker.given_role = None
                await worker.probe(self._http, self._own_headers)

    async def add(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        body = await _read(request, NewWorkerBody)
        try:
            worker = WorkerHandle(
                body.url, "unified" if body.worker_type == "regular" else body.worker_type, body.bootstrap_port
            )
            if self._needs_tls:
                require_https(worker.url)
        except SetupError as error:
            raise RequestError(f"url: {error}", field="url") from None
        if self._fleet.find(body.url):
            raise RequestError(f"url {body.url!r} is a worker already", field="url", status=409)
        if len(self._fleet.workers) >= _MAX_WORKERS:
            raise RequestError(f"the limit of {_MAX_WORKERS} workers is reached")
        self._fleet.add(worker)
        self._watchers[worker] = self._watch(worker)
        return await self._probe_and_describe(worker)

    async def remove(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        """The worker gets no more requests, and finishes those that it has."""
        named = request.match_info.get("url")
        worker = self._find(unquote(named) if named else (await _read(request, WorkerBody)).url)
        self._fleet.remove(worker)
        self._watchers[worker].cancel()
        self._watchers[worker] = asyncio.create_task(self._watch_until_idle(worker))
        return web.json_response(worker.describe("it has been removed"))

    async def forward_to_named(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        """Pass `/drain`, `/undrain` or `/set_role` to the worker that the body names."""
        body = await _read(request, WorkerRoleBody if request.path == "/set_role" else WorkerBody)
        worker, headers = self._find(body.url), passed_headers(request)
        status, reply, _ = await worker.fetch(self._http, "POST", request.path, msgspec.json.encode(body), headers)
        if status != 200:
            return web.body_response(reply, status)
        if isinstance(body, WorkerRoleBody):
            worker.given_role = None  # from now on, trust the role that the worker reports
        return await self._probe_and_describe(worker)

    def _find(self, url: str) -> WorkerHandle:
        if (worker := self._fleet.find(url)) is None:
            raise RequestError(f"url {url!r} is not one of the workers at /workers", field="url", status=404)
        return worker

    async def _probe_and_describe(self, worker: WorkerHandle) -> aiohttp_web.Response:
        await worker.probe(self._http, self._own_headers)
        self._fleet.review()
        return web.json_response(worker.describe(self._fleet.problem_of(worker)))

    async def _review(self) -> NoReturn:
        """Rotation has timeouts of its own, so it is reviewed on a timer and not only on events."""
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL_S)
            self._fleet.review()

    def _watch(self, worker: WorkerHandle) -> asyncio.Task[None]:
        return asyncio.create_task(worker.watch(self._http, self._own_headers))

    async def _watch_until_idle(self, worker: WorkerHandle) -> None:
        while worker.in_flight:
            await worker.probe(self._http, self._own_headers)
            await asyncio.sleep(1)
        self._fleet.leaving.remove(worker)
        del self._watchers[worker]


async def _read(request: aiohttp_web.Request, body_type: type[web.Body]) -> web.Body:
    """SGLang's older routers took the URL in the query string."""
    return web.parse(await web.read_body(request) or msgspec.json.encode(dict(request.query)), body_type)
