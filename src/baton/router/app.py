"""The router's HTTP routes."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp import web as aiohttp_web

from baton import openapi, web
from baton.config import RouterSettings
from baton.router.attempt import Attempts
from baton.router.fleet import Fleet
from baton.router.inference import Inference
from baton.router.membership import Membership, NewWorkerBody, WorkerBody, WorkerRoleBody
from baton.router.overview import Overview
from baton.router.relay import Relay
from baton.routes import Guard, Route, make_app
from baton.session_routes import session_routes
from baton.sessions import Sessions

_CONNECT_TIMEOUT_S = 5.0


@asynccontextmanager
async def routing(fleet: Fleet, settings: RouterSettings, sock: socket.socket) -> AsyncIterator[Inference]:
    """Run the router on `sock` for the length of the block."""
    key = next(iter(settings.access.api_keys), settings.access.admin_api_key)
    own_headers = {"Authorization": f"Bearer {key}"} if key else {}
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=settings.routing.request_timeout_secs)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as http:
        sessions = Sessions(settings.sessions)
        relay = Relay(Attempts(http, settings.access.cluster_key), fleet, settings.routing)
        inference, membership = Inference(relay, sessions, own_headers), Membership(http, fleet, own_headers)
        routes = _routes(inference, Overview(http, fleet, inference.drain), membership, sessions)
        interval_s = settings.routing.log_interval
        load_log = asyncio.create_task(membership.log_loads(interval_s)) if interval_s else None
        try:
            async with web.serving(make_app(routes, Guard(settings.access, sock.getsockname()[0])), sock):
                yield inference
        finally:
            membership.close()
            if load_log:
                load_log.cancel()


def _routes(inference: Inference, overview: Overview, membership: Membership, sessions: Sessions) -> list[Route]:
    async def document(request: aiohttp_web.Request) -> aiohttp_web.Response:
        """Routes with no summary stand for a worker's, and are described as the worker describes them."""
        own, workers = openapi.describe(routes), await overview.worker_document(request)
        borrowed = [openapi.public_path(path) for route in routes if not route.summary for path in route.paths.split()]
        own["paths"] |= {path: workers["paths"][path] for path in borrowed}
        own["components"]["schemas"] |= workers["components"]["schemas"]
        return web.json_response(own)

    async def abort(request: aiohttp_web.Request) -> aiohttp_web.Response:
        await inference.note_abort(request)
        return await overview.tell_all(request)

    described = dict[str, Any]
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
        Route("POST", "/pause_generation /continue_generation", overview.tell_all, access="admin"),
        Route("POST", "/abort_request", abort, access="admin"),
        Route("GET POST", "/flush_cache", overview.tell_all, access="admin"),
        Route("POST", "/workers /add_worker", membership.add, "Add a worker", "admin", NewWorkerBody, described),
        Route("POST", "/remove_worker", membership.remove, "Remove a worker", "admin", WorkerBody, described),
        Route("DELETE", "/workers/{url:.+}", membership.remove, "Remove a worker", "admin", reply=described),
        Route(
            "POST", "/drain /undrain", membership.tell_one, "Drain a worker, or stop", "admin", WorkerBody, described
        ),
        Route("POST", "/set_role", membership.tell_one, "Change a worker's role", "admin", WorkerRoleBody, described),
        Route("GET", "/openapi.json", document),
    ]
    return routes
