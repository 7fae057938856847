"""Routes that check a worker or change its state."""

import asyncio
from functools import partial
from typing import Annotated, Literal

import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Meta, Struct

from baton.api import scoring
from baton.api.endpoints import MAX_FLUSH_WAIT_S, SCORE_PROBE
from baton.api.params import Name
from baton.api.routing_fields import RoutingFields
from baton.api.service import Prepare, Service
from baton.api.sglang import generate
from baton.config import Role
from baton.errors import RequestError, SetupError
from baton.http import web
from baton.http.routes import caller_of, request_id

_HEALTH_TIMEOUT_S = 20.0


class AbortBody(Struct):
    rid: Name | None = None  # matched as a prefix
    abort_all: bool | None = None


class PauseBody(Struct):
    mode: Literal["abort", "retract", "in_place"] | None = None


class RoleBody(Struct):
    role: Role


class ControlRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._worker = service.worker

    async def health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._service.check_health()
        return aiohttp_web.Response()

    async def health_generate(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        if self._worker.stats()[0].is_paused:
            raise RequestError("generation is paused", status=503)
        body = generate.GenerateBody(input_ids=[0], sampling_params=generate.SamplingParams(max_new_tokens=1))
        prepare: Prepare = partial(generate.prepare, body)
        computed_before = self._computed_tokens()
        if not self._worker.model.generates:
            prepare = partial(scoring.prepare_score, web.convert(SCORE_PROBE, scoring.ScoreBody))
        probe = self._service.run_call(request.path, request_id(request), RoutingFields(log_metrics=False), prepare)
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT_S), probe as (_, tokens):
                await anext(tokens)
        except TimeoutError:
            if self._computed_tokens() == computed_before:  # a busy worker is still healthy
                raise RequestError(f"nothing was computed for {_HEALTH_TIMEOUT_S:.0f} s", status=503) from None
        return aiohttp_web.Response()

    async def abort(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        body = web.parse(await web.read_body(request), AbortBody)
        if not (body.rid or body.abort_all):
            raise RequestError("rid is required, unless abort_all is true", field="rid")
        self._service.abort("" if body.abort_all else body.rid or "", caller_of(request))
        return aiohttp_web.Response()

    async def flush_cache(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        try:
            kind = Annotated[float, Meta(ge=0, le=MAX_FLUSH_WAIT_S)]
            timeout_s = msgspec.convert(request.query.get("timeout", "0"), kind, strict=False)
        except msgspec.ValidationError:
            raise RequestError(f"timeout must be from 0 to {MAX_FLUSH_WAIT_S} seconds", field="timeout") from None
        await self._worker.flush_cache(timeout_s, self._tiers_named(request.query.get("tier")))
        return aiohttp_web.Response(text="Cache flushed.\n")

    async def pause(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        mode = web.parse(await web.read_body(request) or b"{}", PauseBody).mode or "abort"
        if mode == "abort":
            self._service.abort("", caller_of(request))
        await self._worker.pause("retract" if mode == "retract" else "in_place")
        return web.json_response({"message": "Generation is paused.", "status": "ok"})

    async def resume(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._worker.resume()
        return web.json_response({"message": "Generation continues.", "status": "ok"})

    async def drain(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._service.drain.is_draining = request.path == "/drain"
        message = (
            "The worker takes no new requests." if self._service.drain.is_draining else "The worker takes requests."
        )
        return web.json_response({"message": message, "status": "ok"})

    async def set_role(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        role = web.parse(await web.read_body(request), RoleBody).role
        try:
            await self._worker.set_role(role)
        except SetupError as error:
            raise RequestError(f"role cannot become {role}: {error}", field="role") from None
        return web.json_response({"message": f"The role is {role}.", "status": "ok"})

    def _computed_tokens(self) -> int:
        return sum(stats.computed_tokens for stats in self._worker.stats())

    def _tiers_named(self, name: str | None) -> list[str]:
        """Storage is shared and costly to refill, so it is cleared only when it is named."""
        tiers = ["device", *self._worker.tier_stats()]
        if name not in (None, "all", *tiers):
            raise RequestError(f"tier must be all, or one that this worker has: {', '.join(tiers)}", field="tier")
        return ["device", "host"] if name is None else tiers if name == "all" else [name]
