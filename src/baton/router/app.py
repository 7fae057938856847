"""The router's HTTP routes."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton.config import RouterSettings
from baton.http import openapi, server, web
from baton.http.access import Guard
from baton.http.routes import Route, make_app
from baton.http.session_routes import session_routes
from baton.http.sessions import SessionStore
from baton.router.admin.coordinator import UpdateCoordinator
from baton.router.admin.pause import PauseRoutes
from baton.router.admin.profiling import ProfilingRoutes
from baton.router.admin.updates import UpdateRoutes
from baton.router.dashboard.routes import dashboard_routes
from baton.router.fleet.admin_call import FleetResult
from baton.router.fleet.fan_out import FanOutRoutes
from baton.router.fleet.fleet import Fleet
from baton.router.fleet.gate import RouterGate
from baton.router.fleet.headers import key_headers
from baton.router.fleet.membership import Membership, NewWorkerBody, WorkerBody, WorkerRoleBody
from baton.router.proxy.attempt import Attempts
from baton.router.proxy.connector import CheckingConnector
from baton.router.proxy.failover import Failover
from baton.router.proxy.history import History
from baton.router.proxy.inference import InferenceRoutes

_CONNECT_TIMEOUT_S = 5.0


@asynccontextmanager
async def routing(fleet: Fleet, settings: RouterSettings, sock: socket.socket) -> AsyncIterator[InferenceRoutes]:
    """Run the router on `sock` for the length of the block."""
    key = next(iter(settings.access.api_keys), settings.access.admin_api_key)
    own_headers, admin_headers = key_headers(key), key_headers(settings.access.admin_api_key or key)
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=settings.routing.request_timeout_secs)
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as http,
        aiohttp.ClientSession(
            connector=(connector := CheckingConnector(fleet, http, own_headers)), timeout=timeout
        ) as checked_http,
    ):
        sessions, gate = SessionStore(settings.sessions), RouterGate(settings.routing.request_timeout_secs)
        failover = Failover(
            Attempts(checked_http, connector, settings.access.cluster_key), fleet, gate, settings.routing
        )
        history = History()
        inference, membership = (
            InferenceRoutes(failover, sessions, history, own_headers),
            Membership(http, fleet, own_headers),
        )
        coordinator, fan_out = (
            UpdateCoordinator(http, fleet, gate, inference.drain, admin_headers),
            FanOutRoutes(http, fleet, inference.drain),
        )
        pause = PauseRoutes(http, fleet, gate, admin_headers)
        model_routes = _model_routes(
            UpdateRoutes(http, fleet, gate, coordinator), pause, ProfilingRoutes(http, fleet), fan_out
        )
        routes = _routes(inference, fan_out, membership, sessions, model_routes + dashboard_routes(fleet, history))
        interval_s = settings.routing.log_interval
        load_log = asyncio.create_task(membership.log_loads(interval_s)) if interval_s else None
        try:
            async with server.serving(make_app(routes, Guard(settings.access, sock.getsockname()[0])), sock):
                try:
                    yield inference
                finally:
                    inference.shut_down()  # before the server, so that clients hear why
        finally:
            membership.close()
            if load_log:
                load_log.cancel()
            await pause.close()
            await coordinator.close()


def _model_routes(
    updates: UpdateRoutes, pause: PauseRoutes, profiling: ProfilingRoutes, fan_out: FanOutRoutes
) -> list[Route]:
    def of_all(methods: str, paths: str, handler: Handler) -> Route:
        return Route(methods, paths, handler, access="admin", reply=FleetResult)

    return [
        *(of_all("GET POST" if "memory" in path else "POST", path, updates.handle) for path in updates.by_path),
        Route("POST", "/pause_generation /continue_generation", pause.handle, access="admin"),
        Route("GET POST", "/get_weights_by_name", fan_out.ask_any, access="admin"),
        of_all("GET POST", "/start_profile", profiling.start_profile),
        of_all("GET POST", "/stop_profile", profiling.tell_all),
        of_all("GET POST", "/start_expert_distribution_record /stop_expert_distribution_record", profiling.tell_all),
        of_all("GET POST", "/dump_expert_distribution_record", profiling.dump_experts),
    ]


def _routes(
    inference: InferenceRoutes,
    fan_out: FanOutRoutes,
    membership: Membership,
    sessions: SessionStore,
    more_routes: list[Route],
) -> list[Route]:
    async def document(request: aiohttp_web.Request) -> aiohttp_web.Response:
        """Routes with no summary stand for a worker's, and have its description, but for a reply of their own."""
        own, workers = openapi.describe(routes), await fan_out.worker_document(request)
        for route in (route for route in routes if not route.summary):
            for path in map(openapi.public_path, route.paths.split()):
                theirs = workers["paths"].get(path, {})  # a worker of an earlier release has fewer routes
                for method, operation in own["paths"][path].items():
                    replies = {"responses": operation["responses"]} if route.reply else {}
                    own["paths"][path][method] = theirs.get(method, operation) | replies
        own["components"]["schemas"] |= workers["components"]["schemas"]
        return web.json_response(own)

    async def abort(request: aiohttp_web.Request) -> aiohttp_web.Response:
        await inference.note_abort(request)
        return await fan_out.tell_all(request)

    described = dict[str, Any]
    routes = [
        Route("POST", "/v1/chat/completions /v1/completions /v1/embeddings", inference.generate),
        Route("POST PUT", "/generate /encode", inference.generate),
        Route("POST", "/tokenize /v1/tokenize /detokenize /v1/detokenize", fan_out.ask_any),
        *session_routes(sessions),
        Route("GET", "/v1/models /v1/models/{model:.+} /model_info /get_model_info", fan_out.ask_any),
        Route("GET", "/server_info /get_server_info", fan_out.server_info),
        Route("GET", "/v1/loads", fan_out.loads),
        Route("GET", "/get_load", fan_out.older_loads),
        Route(
            "GET", "/workers", fan_out.workers, "The workers and their health", reply=dict[str, list[dict[str, Any]]]
        ),
        Route("GET", "/health", fan_out.health, access="public"),
        Route("GET", "/health_generate", inference.health_generate, access="open"),
        Route("GET", "/metrics", fan_out.metrics, access="public"),
        Route("POST", "/abort_request", abort, access="own"),
        Route("GET POST", "/flush_cache", fan_out.tell_all, access="admin"),
        Route("POST", "/workers /add_worker", membership.add, "Add a worker", "admin", NewWorkerBody, described),
        Route("POST", "/remove_worker", membership.remove, "Remove a worker", "admin", WorkerBody, described),
        Route("DELETE", "/workers/{url:.+}", membership.remove, "Remove a worker", "admin", reply=described),
        Route(
            "POST", "/drain /undrain", membership.tell_one, "Drain a worker, or stop", "admin", WorkerBody, described
        ),
        Route("POST", "/set_role", membership.tell_one, "Change a worker's role", "admin", WorkerRoleBody, described),
        *more_routes,
        Route("GET", "/openapi.json", document),
    ]
    return routes
