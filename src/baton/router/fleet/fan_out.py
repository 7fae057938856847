"""The router's routes that forward a request to any one worker, or to all workers and merge their replies."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
import prometheus_client
from aiohttp import web as aiohttp_web
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from baton.errors import RequestError, error_message
from baton.http import web
from baton.http.drain import Drain
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.headers import passed_headers
from baton.router.fleet.worker_handle import WorkerHandle
from baton.runtime.logs import dropped_lines_metric

_Reply = tuple[int, bytes, str]  # status, body and content type


class FanOutRoutes:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet, drain: Drain, own_metrics: Callable[[], str]) -> None:
        self._own_metrics = own_metrics
        self._drain = drain
        self._http = http
        self._fleet = fleet
        self._merging = asyncio.Lock()

    async def health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._drain.check()
        if self._fleet.resource_errors.is_recent:
            raise self._fleet.resource_errors.error()
        self._fleet.review()
        if not self._fleet.rotation.is_switching:  # during a switch, requests are accepted and wait briefly
            self._fleet.generators()
        return aiohttp_web.Response()

    async def workers(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        fleet = self._fleet
        fleet.review()
        return web.json_response({"workers": [worker.describe(fleet.problem_of(worker)) for worker in fleet.workers]})

    async def forward_to_any(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        status, body, content_type = await self._ask_first(request)
        return web.body_response(body, status, content_type)

    async def forward_to_all(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        """Succeeds only if every worker that is up does."""
        [(_, body, content_type), *_] = await self._ask_all(request)
        return web.body_response(body, 200, content_type)

    async def server_info(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        infos = await self._json_of_all(request)
        states = [state for _, info in infos for state in info["internal_states"]]
        by_role = {
            role: [info for worker, info in infos if worker.role == role] for role in ("prefill", "decode", "unified")
        }
        totals = {"internal_states": states, "rank_count": sum(worker.info.rank_count for worker, _ in infos)}
        current = [info for worker, info in infos if self._fleet.is_current(worker)]
        return web.json_response({**(current[-1] if current else infos[-1][1]), **by_role, **totals})

    async def loads(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        reports = await self._json_of_all(request)
        loads = [{**load, "worker": worker.url} for worker, report in reports for load in report["loads"]]
        return web.json_response({**reports[0][1], "dp_rank_count": len(loads), "loads": loads})

    async def older_loads(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        reports = await self._json_of_all(request)
        return web.json_response([{**load, "worker": worker.url} for worker, report in reports for load in report])

    async def metrics(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        texts = {worker.url: body for worker, (status, body, _) in await self._replies(request) if status == 200}
        async with self._merging:  # one thread at a time, since each competes with the event loop for the GIL
            merged = await asyncio.to_thread(_merge_metrics, texts)
        return aiohttp_web.Response(text=self._own_metrics() + merged)

    async def _forward(self, request: aiohttp_web.Request, worker: WorkerHandle) -> _Reply:
        body = await web.read_body(request)
        return await worker.fetch(self._http, request.method, _worker_path(request), body, passed_headers(request))

    async def _ask_first(self, request: aiohttp_web.Request) -> _Reply:
        """The reply of the first worker that can be reached."""
        self._fleet.review()
        await self._fleet.changed.wait_until(lambda: not self._fleet.rotation.is_switching)
        *others, last = self._fleet.info_sources()
        await web.read_body(request)  # first, so that a bad body is not mistaken for a lost worker
        for worker in others:
            with suppress(RequestError):
                return await self._forward(request, worker)
        return await self._forward(request, last)

    async def _replies(self, request: aiohttp_web.Request) -> list[tuple[WorkerHandle, _Reply]]:
        """The reply of every worker that is up and can be reached."""

        async def ask(worker: WorkerHandle) -> tuple[WorkerHandle, _Reply] | None:
            with suppress(RequestError):
                return worker, await self._forward(request, worker)
            return None

        await web.read_body(request)  # once, before the concurrent forwards need it
        workers = [worker for worker in (*self._fleet.workers, *self._fleet.leaving) if worker.is_up]
        return list(filter(None, await asyncio.gather(*map(ask, workers))))

    async def _ask_all(self, request: aiohttp_web.Request) -> list[tuple[WorkerHandle, bytes, str]]:
        if not (replies := await self._replies(request)):
            resource_errors = self._fleet.resource_errors
            raise resource_errors.error() if resource_errors.is_recent else RequestError("no worker is up", status=503)
        for worker, (status, body, _) in replies:
            if status != 200:
                raise RequestError(f"{error_message(body)} (at the {worker.role} worker {worker.url})", status=status)
        return [(worker, body, content_type) for worker, (_, body, content_type) in replies]

    async def _json_of_all(self, request: aiohttp_web.Request) -> list[tuple[WorkerHandle, Any]]:
        return [(worker, msgspec.json.decode(body)) for worker, body, _ in await self._ask_all(request)]


def _worker_path(request: aiohttp_web.Request) -> str:
    """Built from the route that was checked. The client's own path could lead through `..` to an admin route."""
    resource, query = request.match_info.route.resource, request.rel_url.raw_query_string
    assert resource is not None
    path = resource.canonical.format(**{name: quote(value, safe="") for name, value in request.match_info.items()})
    return f"{path}?{query}" if query else path


def _merge_metrics(texts_by_url: dict[str, bytes]) -> str:
    merged = _MergedMetrics()
    for url, text in texts_by_url.items():
        merged.add(url, text.decode())
    return prometheus_client.generate_latest(merged).decode()


class _MergedMetrics(Collector):
    def __init__(self) -> None:
        own = dropped_lines_metric()
        own.samples = [sample._replace(labels={"worker": "router"}) for sample in own.samples]
        self._families: dict[str, Metric] = {own.name: own}

    def add(self, worker_url: str, text: str) -> None:
        for family in text_string_to_metric_families(text):
            merged = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [
                sample._replace(labels={**sample.labels, "worker": worker_url}) for sample in family.samples
            ]

    def collect(self) -> list[Metric]:
        return list(self._families.values())
