"""The router's routes for profiles and MoE expert records. They change no output, so they bypass the update queue."""

import asyncio
import secrets
import time
from collections import defaultdict
from dataclasses import replace
from itertools import zip_longest

import aiohttp
from aiohttp import web as aiohttp_web

from baton.router.fleet.admin_call import AdminCall, AdminResult, report
from baton.router.fleet.fleet import Fleet


class ProfilingRoutes:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet) -> None:
        self._http = http
        self._fleet = fleet

    async def start_profile(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        call = replace(await AdminCall.of(request), is_in_query=False)
        profile_id = call.fields.get("profile_id") or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        return report(await self._send_to_all(call.with_fields(profile_id=profile_id)), profile_id=profile_id)

    async def forward_to_all(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        return report(await self._send_to_all(await AdminCall.of(request)))

    async def dump_experts(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        results, tokens = await self._send_to_all(await AdminCall.of(request)), defaultdict[int, list[list[int]]](list)
        for record in (record for result in results for record in result.fields.get("layers", ())):
            tokens[record["layer"]].append(record["expert_tokens"])
        layers = [
            {"layer": layer, "expert_tokens": list(map(sum, zip_longest(*counts, fillvalue=0)))}
            for layer, counts in sorted(tokens.items())
        ]
        return report(results, layers=layers)

    async def _send_to_all(self, call: AdminCall) -> list[AdminResult]:
        """The calls continue if the client disconnects."""
        return await asyncio.shield(asyncio.gather(*(call.send(self._http, each) for each in self._fleet.workers)))
