"""Routes that check a worker or change its state."""

from typing import Annotated, Literal

import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Meta, Struct

from baton.api.endpoints import MAX_FLUSH_WAIT_S
from baton.api.health import check_generation
from baton.api.params import Name
from baton.api.service import Service
from baton.config import Role
from baton.errors import RequestError, SetupError
from baton.http import web
from baton.http.routes import caller_of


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
        await check_generation(self._service)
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

    def _tiers_named(self, name: str | None) -> list[str]:
        """Storage is shared and costly to refill, so it is cleared only when it is named."""
        tiers = ["device", *self._worker.tier_stats()]
        if name not in (None, "all", *tiers):
            raise RequestError(f"tier must be all, or one that this worker has: {', '.join(tiers)}", field="tier")
        return ["device", "host"] if name is None else tiers if name == "all" else [name]
