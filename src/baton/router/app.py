"""The router's HTTP routes."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web as aiohttp_web

from baton import openapi, web
from baton.config import AccessConfig, RouterConfig, SessionConfig
from baton.router.fleet import Fleet
from baton.router.inference import Inference
from baton.router.overview import Overview
from baton.router.relay import Relay
from baton.routes import Guard, Route, make_app
from baton.session_routes import session_routes
from baton.sessions import Sessions

_CONNECT_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class RouterSettings:
    routing: RouterConfig
    access: AccessConfig
    sessions: SessionConfig


@asynccontextmanager
async def routing(fleet: Fleet, settings: RouterSettings, sock: socket.socket) -> AsyncIterator[Inference]:
    """Run the router on `sock` for the length of the block."""
    key = settings.access.api_key or settings.access.admin_api_key
    own_headers = {"Authorization": f"Bearer {key}"} if key else {}
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=settings.routing.request_timeout_secs)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as http:
        sessions = Sessions(settings.sessions)
        inference = Inference(Relay(http, fleet), sessions, own_headers)
        routes = _routes(inference, Overview(http, fleet), sessions)
        watchers = [asyncio.create_task(member.watch(http, own_headers)) for member in fleet.members]
        try:
            async with web.serving(make_app(routes, Guard(settings.access, sock.getsockname()[0])), sock):
                yield inference
        finally:
            for watcher in watchers:
                watcher.cancel()


def _routes(inference: Inference, overview: Overview, sessions: Sessions) -> list[Route]:
    async def document(request: aiohttp_web.Request) -> aiohttp_web.Response:
        """Routes that stand for a worker's are described as the worker describes them."""
        own, workers = openapi.describe(routes), await overview.worker_document(request)
        own["paths"] = {path: workers["paths"].get(path, described) for path, described in own["paths"].items()}
        own["components"]["schemas"] |= workers["components"]["schemas"]
        return web.json_response(own)

    routes = [
        Route("POST", "/v1/chat/completions /v1/completions /v1/embeddings", inference.generate),
        Route("POST PUT", "/generate /encode", inference.generate),
        Route("POST", "/tokenize /v1/tokenize /detokenize /v1/detokenize", overview.ask_any),
        *session_routes(sessions),
        Route("GET", "/v1/models /v1/models/{model:.+} /model_info /get_model_info", overview.ask_any),
        Route("GET", "/server_info /get_server_info", overview.server_info),
        Route("GET", "/v1/loads", overview.loads),
        Route("GET", "/get_load", overview.older_loads),
        Route(
            "GET", "/workers", overview.workers, "The workers and their health", reply=dict[str, list[dict[str, Any]]]
        ),
        Route("GET", "/health", overview.health, access="open"),
        Route("GET", "/health_generate", inference.health_generate, access="open"),
        Route("GET", "/metrics", overview.metrics, access="open"),
        Route("POST", "/abort_request /pause_generation /continue_generation", overview.tell_all, access="admin"),
        Route("GET POST", "/flush_cache", overview.tell_all, access="admin"),
        Route("GET", "/openapi.json", document),
    ]
    return routes
