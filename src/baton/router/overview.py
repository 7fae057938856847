"""The router's routes that ask one worker, or all of them."""

import asyncio
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
import prometheus_client
from aiohttp import web as aiohttp_web
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from baton import web
from baton.drain import Drain
from baton.errors import RequestError, error_message
from baton.logs import dropped_lines_metric
from baton.router.fleet import Fleet
from baton.router.headers import passed_headers
from baton.router.member import Member

_Reply = tuple[int, bytes, str]  # status, body and content type
_POLL_S = 0.02


class Overview:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet, drain: Drain) -> None:
        self._drain = drain
        self._http = http
        self._fleet = fleet
        self._merging = asyncio.Lock()

    async def health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._drain.check()
        if self._fleet.exhaustion.is_recent:
            raise self._fleet.exhaustion.error()
        self._fleet.review()
        if not self._fleet.rotation.is_switching:  # or requests are taken, and wait for a moment
            self._fleet.answerers()
        return aiohttp_web.Response()

    async def workers(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        fleet = self._fleet
        fleet.review()
        return web.json_response({"workers": [member.describe(fleet.problem_of(member)) for member in fleet.members]})

    async def ask_any(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        status, body, content_type = await self._ask_first(request)
        return web.body_response(body, status, content_type)

    async def tell_all(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        """Succeeds only if every worker that is up does."""
        [(_, body, content_type), *_] = await self._ask_all(request)
        return web.body_response(body, 200, content_type)

    async def server_info(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        infos = await self._json_of_all(request)
        states = [state for _, info in infos for state in info["internal_states"]]
        by_role = {
            role: [info for member, info in infos if member.role == role] for role in ("prefill", "decode", "unified")
        }
        totals = {"internal_states": states, "rank_count": sum(member.info.rank_count for member, _ in infos)}
        current = [info for member, info in infos if self._fleet.is_current(member)]
        return web.json_response({**(current[-1] if current else infos[-1][1]), **by_role, **totals})

    async def loads(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        reports = await self._json_of_all(request)
        loads = [{**load, "worker": member.url} for member, report in reports for load in report["loads"]]
        return web.json_response({**reports[0][1], "dp_rank_count": len(loads), "loads": loads})

    async def older_loads(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        reports = await self._json_of_all(request)
        return web.json_response([{**load, "worker": member.url} for member, report in reports for load in report])

    async def metrics(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        texts = {member.url: body for member, (status, body, _) in await self._replies(request) if status == 200}
        async with self._merging:  # one thread at a time, since each competes with the event loop for the GIL
            return aiohttp_web.Response(text=await asyncio.to_thread(_merge_metrics, texts))

    async def worker_document(self, request: aiohttp_web.Request) -> dict[str, Any]:
        status, body, _ = await self._ask_first(request)
        if status != 200:
            raise RequestError(error_message(body), status=status)
        return msgspec.json.decode(body, type=dict[str, Any])

    async def _pass_on(self, request: aiohttp_web.Request, member: Member) -> _Reply:
        body = await web.read_body(request)
        return await member.fetch(self._http, request.method, request.raw_path, body, passed_headers(request))

    async def _ask_first(self, request: aiohttp_web.Request) -> _Reply:
        """The reply of the first worker that is not lost meanwhile."""
        self._fleet.review()
        while self._fleet.rotation.is_switching:
            await asyncio.sleep(_POLL_S)
        *others, last = self._fleet.informants()
        await web.read_body(request)  # so that a bad body is not taken for a lost worker
        for member in others:
            with suppress(RequestError):
                return await self._pass_on(request, member)
        return await self._pass_on(request, last)

    async def _replies(self, request: aiohttp_web.Request) -> list[tuple[Member, _Reply]]:
        """Of every worker that is up, and is not lost meanwhile."""

        async def ask(member: Member) -> tuple[Member, _Reply] | None:
            with suppress(RequestError):
                return member, await self._pass_on(request, member)
            return None

        await web.read_body(request)  # once, before the copies ask for it
        members = [member for member in (*self._fleet.members, *self._fleet.leaving) if member.is_up]
        return list(filter(None, await asyncio.gather(*map(ask, members))))

    async def _ask_all(self, request: aiohttp_web.Request) -> list[tuple[Member, bytes, str]]:
        if not (replies := await self._replies(request)):
            exhaustion = self._fleet.exhaustion
            raise exhaustion.error() if exhaustion.is_recent else RequestError("no worker is up", status=503)
        for member, (status, body, _) in replies:
            if status != 200:
                raise RequestError(f"{error_message(body)} (at the {member.role} worker {member.url})", status=status)
        return [(member, body, content_type) for member, (_, body, content_type) in replies]

    async def _json_of_all(self, request: aiohttp_web.Request) -> list[tuple[Member, Any]]:
        return [(member, msgspec.json.decode(body)) for member, body, _ in await self._ask_all(request)]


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
