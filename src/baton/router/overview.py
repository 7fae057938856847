"""The router's routes that ask one worker, or all of them."""

import asyncio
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
from baton.router.fleet import Fleet
from baton.router.inference import passed_headers
from baton.router.member import Member


class Overview:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet, drain: Drain) -> None:
        self._drain = drain
        self._http = http
        self._fleet = fleet

    async def health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._drain.check()
        self._fleet.answerers()
        return aiohttp_web.Response()

    async def workers(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        fleet = self._fleet
        return web.json_response({"workers": [member.describe(fleet.problem_of(member)) for member in fleet.members]})

    async def ask_any(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        status, body, content_type = await self._pass_on(request, self._fleet.answerers()[0])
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
        return web.json_response({**infos[-1][1], **by_role, "internal_states": states})

    async def loads(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        reports = await self._json_of_all(request)
        loads = [{**load, "worker": member.url} for member, report in reports for load in report["loads"]]
        return web.json_response({**reports[0][1], "dp_rank_count": len(loads), "loads": loads})

    async def older_loads(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        reports = await self._json_of_all(request)
        return web.json_response([{**load, "worker": member.url} for member, report in reports for load in report])

    async def metrics(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        members = [member for member in self._fleet.members if member.is_up]
        replies = await asyncio.gather(*(self._pass_on(request, member) for member in members), return_exceptions=True)
        merged = _MergedMetrics()
        for member, reply in zip(members, replies, strict=True):
            if isinstance(reply, tuple) and reply[0] == 200:  # a lost worker must not blank the dashboard
                merged.add(member.url, reply[1].decode())
        return aiohttp_web.Response(text=prometheus_client.generate_latest(merged).decode())

    async def worker_document(self, request: aiohttp_web.Request) -> dict[str, Any]:
        status, body, _ = await self._pass_on(request, self._fleet.answerers()[0])
        if status != 200:
            raise RequestError(error_message(body), status=status)
        return msgspec.json.decode(body, type=dict[str, Any])

    async def _pass_on(self, request: aiohttp_web.Request, member: Member) -> tuple[int, bytes, str]:
        body = await web.read_body(request)
        return await member.fetch(self._http, request.method, request.raw_path, body, passed_headers(request))

    async def _ask_all(self, request: aiohttp_web.Request) -> list[tuple[Member, bytes, str]]:
        await web.read_body(request)  # once, before the copies ask for it
        if not (members := [member for member in self._fleet.members if member.is_up]):
            raise RequestError("no worker is up", status=503)
        replies = await asyncio.gather(*(self._pass_on(request, member) for member in members))
        for member, (status, body, _) in zip(members, replies, strict=True):
            if status != 200:
                raise RequestError(f"{error_message(body)} (at the {member.role} worker {member.url})", status=status)
        return [(member, body, content_type) for member, (_, body, content_type) in zip(members, replies, strict=True)]

    async def _json_of_all(self, request: aiohttp_web.Request) -> list[tuple[Member, Any]]:
        return [(member, msgspec.json.decode(body)) for member, body, _ in await self._ask_all(request)]


class _MergedMetrics(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, worker_url: str, text: str) -> None:
        for family in text_string_to_metric_families(text):
            merged = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [
                sample._replace(labels={**sample.labels, "worker": worker_url}) for sample in family.samples
            ]

    def collect(self) -> list[Metric]:
        return list(self._families.values())
