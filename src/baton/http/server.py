"""Serves an aiohttp app on a socket, with limits on its connections and load shedding."""

import logging
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from baton.errors import RequestError
from baton.http.connection import HttpConnection, HttpConnections, Waiting
from baton.http.web import error_response
from baton.limits import MAX_SILENCE_SECONDS
from baton.runtime import net
from baton.runtime.listener import SHED_AFTER_S, Listener, max_connections
from baton.runtime.logs import RateLimitedLog
from baton.runtime.tasks import Tasks
from baton.runtime.tls import Tls

logger = logging.getLogger(__name__)
_log = RateLimitedLog(logger)

# Routers and load balancers keep an idle connection for up to 600 s. They must close it first, or a request that is
# on its way as the server closes would fail.
MAX_IDLE_SECONDS = 620
MAX_ROUTER_UNREAD_SECONDS = 1800
_SHUTDOWN_GRACE_S = 1.0
_HEALTH_CHECK_SHARE = 1 / 8  # of connections is reserved, so that a full server does not look dead
_FULL = "the server has no file descriptors for more requests; try again, or raise its `ulimit -n`"


@asynccontextmanager
async def serving(app: web.Application, sock: socket.socket, tls: Tls | None = None) -> AsyncIterator[None]:
    """Serve `app` for the length of the block. A client that leaves, or is dropped, cancels its handler."""
    net.listen(sock)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        logger=logger,
        keepalive_timeout=MAX_IDLE_SECONDS,
        shutdown_timeout=_SHUTDOWN_GRACE_S,
    )
    listener = _HttpListener(sock, runner, tls)
    app.middlewares.insert(1, listener.admit)  # within the access log
    await runner.setup()
    try:
        with sock, listener:
            yield
    finally:
        await listener.openings.finish(_SHUTDOWN_GRACE_S)
        await runner.cleanup()


def extend_write_timeout(request: web.Request) -> None:
    """Allow a slow reader more time. A router reads a response only as fast as its own client does."""
    if connection := _connection_of(request):
        connection.unread_timeout_s = MAX_ROUTER_UNREAD_SECONDS


class _HttpListener(Listener):
    def __init__(self, sock: socket.socket, runner: web.AppRunner, tls: Tls | None) -> None:
        super().__init__(sock)
        self.openings = Tasks()
        self._runner = runner
        self._tls = tls
        self._connections = HttpConnections()

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_probe = request.method == "GET" and not request.body_exists
        is_admitted = is_probe or self._make_room_for_request()
        if connection := _connection_of(request):
            connection.begin_request(request.content)
        if is_admitted:
            return await handler(request)
        _log.warning("refused a request on port %d: %s", self._port, _FULL)
        response = error_response(RequestError(_FULL, status=503), request.path)
        response.force_close()
        return response

    def _make_room_for_request(self) -> bool:
        is_full = len(self._connections.handling) >= max_connections() * (1 - _HEALTH_CHECK_SHARE)
        return self._has_descriptors() and (not is_full or _shed_oldest(self._connections.awaiting_body))

    def _connection_count(self) -> int:
        return len(self._connections.open)

    def _serve(self, sock: socket.socket) -> None:
        assert self._runner.server is not None
        self.openings.spawn(self._open(sock, HttpConnection(sock, self._runner.server(), self._connections)))

    async def _open(self, sock: socket.socket, connection: HttpConnection) -> None:
        try:
            options: dict[str, Any] = (
                {"ssl": self._tls.context, "ssl_handshake_timeout": MAX_SILENCE_SECONDS} if self._tls else {}
            )
            await self._loop.connect_accepted_socket(lambda: connection, sock, **options)
        except OSError as error:  # the client has left already, or has failed the TLS handshake
            if isinstance(error, ssl.SSLError) and "CERTIFICATE" in (error.reason or ""):
                reason = getattr(error, "verify_message", None) or error.reason.lower().replace("_", " ")
                _log.warning("a TLS handshake on port %d failed: %s", self._port, reason)
            connection.forget()
            sock.close()

    def _shed(self) -> bool:
        """Shed from the larger group, so that a flood of silent connections spares a router's pooled ones."""
        return _shed_oldest(max(self._connections.awaiting_head, self._connections.idle, key=len))


def _shed_oldest(waiting: Waiting) -> bool:
    connection = next((each for each in waiting if not each.is_sending), None)
    if connection is None or time.monotonic() - waiting[connection] < SHED_AFTER_S:
        return False
    connection.close_with_error(RequestError(_FULL, status=503))
    return True


def _connection_of(request: web.Request) -> HttpConnection | None:
    """None once the client has gone."""
    protocol = request.transport.get_protocol() if request.transport else None
    return protocol if isinstance(protocol, HttpConnection) else None


# SGLang's routers try gRPC on every worker's HTTP port, which would log a traceback each time.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
