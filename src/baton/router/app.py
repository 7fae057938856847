"""Assembles the router: its handlers for the shared endpoints, and the routes that only a router has."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton.api import endpoints
from baton.config import RouterSettings
from baton.http import openapi, server, web
from baton.http.access import AccessControl
from baton.http.routes import Route, make_app
from baton.http.session_routes import session_handlers
from baton.http.sessions import SessionStore
from baton.http.stored_responses import ResponseStore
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
from baton.router.fleet.roles import RoleBalancer
from baton.router.metrics import RouterMetrics
from baton.router.proxy.attempt import Attempts
from baton.router.proxy.connector import CheckingConnector
from baton.router.proxy.failover import Failover
from baton.router.proxy.history import History
from baton.router.proxy.inference import InferenceRoutes, ToolRunner
from baton.runtime import net
from baton.runtime.tasks import Tasks

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 5.0
_METRICS_PORT = 29000


@asynccontextmanager
async def routing(fleet: Fleet, settings: RouterSettings, sock: socket.socket) -> AsyncIterator[InferenceRoutes]:
    """Run the router on `sock` for the length of the block."""
    key = next(iter(settings.access.api_keys), settings.access.admin_api_key)
    own_headers, admin_headers = key_headers(key), key_headers(settings.access.admin_api_key or key)
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=settings.routing.request_timeout_secs)
    tls = settings.worker_tls
    async with (
        _mcp_tools(settings.routing.mcp_config_path) as run_tools,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls or True), timeout=timeout) as http,
        aiohttp.ClientSession(
            connector=(connector := CheckingConnector(fleet, http, own_headers, tls)), timeout=timeout
        ) as checked_http,
    ):
        sessions, gate = SessionStore(settings.sessions), RouterGate(settings.routing.request_timeout_secs)
        failover = Failover(
            Attempts(checked_http, connector, settings.access.cluster_key), fleet, gate, settings.routing
        )
        history, responses = History(fleet.slo), ResponseStore(settings.sessions)
        metrics = RouterMetrics(fleet)
        inference, membership = (
            InferenceRoutes(failover, sessions, responses, history, metrics.count_answer, own_headers, run_tools),
            Membership(http, fleet, own_headers, needs_tls=bool(tls)),
        )
        coordinator, fan_out = (
            UpdateCoordinator(http, fleet, gate, inference.drain, admin_headers),
            FanOutRoutes(http, fleet, inference.drain, metrics.text),
        )
        pause = PauseRoutes(http, fleet, gate, admin_headers)
        admin = _admin_handlers(UpdateRoutes(http, fleet, gate, coordinator), ProfilingRoutes(http, fleet))
        own_routes = _membership_routes(membership, fan_out) + dashboard_routes(fleet, history, inference.drain)
        routes = _routes(inference, fan_out, pause, sessions, responses, admin, own_routes)
        tasks = Tasks()
        if interval_s := settings.routing.log_interval:
            tasks.spawn(membership.log_loads(interval_s))
        if balancer := RoleBalancer.of(settings.routing):
            tasks.spawn(membership.balance_roles(balancer, admin_headers))
        guard = AccessControl(settings.access, sock.getsockname()[0], control_plane=settings.control_plane)
        if settings.control_plane.has_principals and not settings.access.api_key:
            logger.warning("control-plane keys and JWTs guard only the admin routes; pass --api-key to guard the rest")
        app = make_app(routes, guard, metrics.count_response)
        try:
            async with _metrics_port(fan_out.metrics, settings, sock), server.serving(app, sock, settings.tls):
                try:
                    yield inference
                finally:
                    inference.shut_down()  # before the server, so that clients hear why
        finally:
            membership.close()
            tasks.cancel()
            await pause.close()
            await coordinator.close()


@asynccontextmanager
async def _mcp_tools(path: str | None) -> AsyncIterator[ToolRunner | None]:
    if path is None:
        yield None
        return
    from baton.router.mcp.connection import connected
    from baton.router.mcp.tool_loop import answer

    async with connected(path) as connections:
        yield partial(answer, connections)


def _metrics_port(handler: Handler, settings: RouterSettings, main: socket.socket) -> AbstractAsyncContextManager[None]:
    """SGLang's router serves its metrics on a port of their own, without TLS."""
    host, port = settings.routing.prometheus_host, settings.routing.prometheus_port
    if host is None and port is None:
        return nullcontext()
    sock = net.bind(host or main.getsockname()[0], _METRICS_PORT if port is None else port, "--prometheus-port")
    guard = AccessControl(settings.access, sock.getsockname()[0])
    return server.serving(make_app([Route("GET", "/metrics", handler, access="public")], guard), sock)


def _routes(
    inference: InferenceRoutes,
    fan_out: FanOutRoutes,
    pause: PauseRoutes,
    sessions: SessionStore,
    responses: ResponseStore,
    admin: dict[str, Handler],
    own_routes: list[Route],
) -> list[Route]:
    async def document(request: aiohttp_web.Request) -> aiohttp_web.Response:
        # The first call imports the request types, which would stall streams on the event loop.
        return web.json_response(await asyncio.to_thread(openapi.describe, routes))

    async def abort(request: aiohttp_web.Request) -> aiohttp_web.Response:
        await inference.note_abort(request)
        return await fan_out.forward_to_all(request)

    generating = (
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/completions",
        "/generate",
        *(each.path for each in endpoints.ENDPOINTS if each.path in endpoints.PROMPT_ONLY_PATHS),
    )
    from_any_worker = (
        "/v1/messages/count_tokens",
        "/tokenize",
        "/detokenize",
        "/v1/models",
        "/v1/models/{model:.+}",
        "/model_info",
        "/get_weights_by_name",
    )
    handlers: dict[str, Handler] = {
        **dict.fromkeys(generating, inference.generate),
        **dict.fromkeys(from_any_worker, fan_out.forward_to_any),
        **session_handlers(sessions),
        "/v1/responses/{response_id}": responses.handle,
        "/abort_request": abort,
        "/server_info": fan_out.server_info,
        "/v1/loads": fan_out.loads,
        "/get_load": fan_out.older_loads,
        "/health": fan_out.health,
        "/health_generate": inference.health_generate,
        "/metrics": fan_out.metrics,
        "/openapi.json": document,
        "/flush_cache": fan_out.forward_to_all,
        "/pause_generation": pause.handle,
        "/continue_generation": pause.handle,
        **admin,
    }
    shared = [
        replace(route, reply=FleetResult) if route.paths in admin else route for route in endpoints.bind(handlers)
    ]
    routes = shared + own_routes
    return routes


def _admin_handlers(updates: UpdateRoutes, profiling: ProfilingRoutes) -> dict[str, Handler]:
    """The handlers that call every worker, and reply with a `FleetResult` in place of one worker's reply."""
    return {
        **dict.fromkeys(updates.by_path, updates.handle),
        "/start_profile": profiling.start_profile,
        "/stop_profile": profiling.forward_to_all,
        "/start_expert_distribution_record": profiling.forward_to_all,
        "/stop_expert_distribution_record": profiling.forward_to_all,
        "/dump_expert_distribution_record": profiling.dump_experts,
    }


def _membership_routes(membership: Membership, fan_out: FanOutRoutes) -> list[Route]:
    worker = dict[str, Any]
    return [
        Route(
            "GET", "/workers", fan_out.workers, "The workers and their health", reply=dict[str, list[dict[str, Any]]]
        ),
        Route("POST", "/workers /add_worker", membership.add, "Add a worker", "admin", NewWorkerBody, worker),
        Route("POST", "/remove_worker", membership.remove, "Remove a worker", "admin", WorkerBody, worker),
        Route("DELETE", "/workers/{url:.+}", membership.remove, "Remove a worker", "admin", reply=worker),
        Route(
            "POST",
            "/drain /undrain",
            membership.forward_to_named,
            "Drain a worker, or stop",
            "admin",
            WorkerBody,
            worker,
        ),
        Route(
            "POST", "/set_role", membership.forward_to_named, "Change a worker's role", "admin", WorkerRoleBody, worker
        ),
    ]
