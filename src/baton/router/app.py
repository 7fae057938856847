"""The router's HTTP routes."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec
from aiohttp import web as aiohttp_web

from baton import web
from baton.config import RouterConfig
from baton.router.fleet import Fleet
from baton.router.relay import Relay

_CONNECT_TIMEOUT_S = 5.0


class RouterRoutes:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self._fleet = fleet
        self._relay = relay

    def app(self) -> aiohttp_web.Application:
        app = web.new_app()
        app.add_routes(
            [
                aiohttp_web.post("/v1/chat/completions", self._generate),
                aiohttp_web.post("/v1/completions", self._generate),
                aiohttp_web.post("/generate", self._generate),
                aiohttp_web.put("/generate", self._generate),
                aiohttp_web.get("/v1/models", self._ask_any),
                aiohttp_web.get("/health", self._health),
                aiohttp_web.get("/workers", self._workers),
            ]
        )
        return app

    async def _generate(self, request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        fields = web.parse(await web.read_body(request), dict[str, msgspec.Raw])
        return await self._relay.generate(request, fields, self._fleet.place())

    async def _ask_any(self, request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        return await self._relay.forward(request, self._fleet.answerers()[0])

    async def _health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._fleet.answerers()
        return aiohttp_web.Response()

    async def _workers(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        return web.json_response(
            {"workers": [member.describe(self._fleet.problem_of(member)) for member in self._fleet.members]}
        )


@asynccontextmanager
async def routing(fleet: Fleet, config: RouterConfig, sock: socket.socket) -> AsyncIterator[None]:
    """Run the router on `sock` for the length of the block."""
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=config.request_timeout_secs)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as http:
        watchers = [asyncio.create_task(member.watch(http)) for member in fleet.members]
        try:
            async with web.serving(RouterRoutes(fleet, Relay(http)).app(), sock):
                yield
        finally:
            for watcher in watchers:
                watcher.cancel()
