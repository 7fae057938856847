"""One client's connection to an HTTP server, with timeouts for clients that stop sending or stop reading."""

import asyncio
import logging
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import cast

import msgspec
from aiohttp import StreamReader

from baton.errors import RequestError
from baton.http import web
from baton.limits import MAX_SILENCE_SECONDS, MAX_UNREAD_SECONDS
from baton.runtime.logs import RateLimitedLog

log = RateLimitedLog(logging.getLogger(__name__))

_CHECK_INTERVAL_S = min(MAX_SILENCE_SECONDS, MAX_UNREAD_SECONDS) / 10
_TCP_INFO = struct.Struct("=24xI92xQ16xI")  # Linux's tcpi_unacked, tcpi_bytes_acked and tcpi_notsent_bytes
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

Waiting = dict["HttpConnection", float]  # each with the time at which it began to wait, oldest first


@dataclass
class HttpConnections:
    """A server's connections, by what they are doing."""

    open: set["HttpConnection"] = field(default_factory=set)
    handling: set["HttpConnection"] = field(default_factory=set)
    awaiting_head: Waiting = field(default_factory=dict)
    awaiting_body: Waiting = field(default_factory=dict)  # these are in `handling` too
    idle: Waiting = field(default_factory=dict)  # kept alive between requests


class HttpConnection(asyncio.Protocol):
    """Sits between the transport and aiohttp's protocol. Responses bypass it, so it adds nothing to their cost."""

    def __init__(self, sock: socket.socket, http: asyncio.Protocol, connections: HttpConnections) -> None:
        self.unread_timeout_s: float = MAX_UNREAD_SECONDS
        self._sock = sock
        self._http = http
        self._connections = connections
        self._transport: asyncio.Transport | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._handler: asyncio.Task[object] | None = None
        self._body: StreamReader | None = None  # of the latest request
        self._has_sent_data = False
        self._acked_bytes = 0
        self._last_progress_s = time.monotonic()
        connections.open.add(self)
        self._wait_in(connections.awaiting_head)  # a TLS handshake comes before `connection_made`

    @property
    def is_sending(self) -> bool:
        """Whether a response is still buffered. A handler can return before a slow client has read it all."""
        return bool(self._transport and self._transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._check_later()
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._has_sent_data = True
        if self in self._connections.awaiting_body:
            self._wait_in(self._connections.awaiting_body)
        elif self in self._connections.idle and self._body is not None and self._body.is_eof():
            self._wait_in(self._connections.awaiting_head)  # later bytes do not restart this wait
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.forget()
        self._http.connection_lost(error)

    def begin_request(self, body: StreamReader) -> None:
        """Called in the request's own task, which ends once the whole reply is handed to the transport."""
        if self not in self._connections.open:
            return
        self._body, self._handler, self.unread_timeout_s = body, asyncio.current_task(), MAX_UNREAD_SECONDS
        assert self._handler is not None
        self._handler.add_done_callback(self._end_request)
        self._connections.handling.add(self)
        self._wait_in(self._connections.awaiting_body)
        body.on_eof(lambda: self._connections.awaiting_body.pop(self, None))  # type: ignore[arg-type]

    def close_with_error(self, error: RequestError) -> None:
        """Close the connection. A client that has begun a request is sent the error first."""
        is_plain = self._transport and not self._transport.get_extra_info("sslcontext")
        if is_plain and self._has_sent_data and self not in self._connections.idle and not self.is_sending:
            with suppress(OSError):  # the transport would defer the write, and the abort would discard it
                self._sock.send(_raw_reply(error))
        self._abort()

    def forget(self) -> None:
        self._wait_in(None)
        self._connections.open.discard(self)
        self._connections.handling.discard(self)
        self._handler = None
        if self._timer:
            self._timer.cancel()

    def _end_request(self, handler: asyncio.Task[object]) -> None:
        if handler is self._handler:
            self._handler = None
            self._connections.handling.discard(self)
            self._wait_in(self._connections.idle)

    def _wait_in(self, waiting: Waiting | None) -> None:
        for each in (self._connections.awaiting_head, self._connections.awaiting_body, self._connections.idle):
            each.pop(self, None)
        if waiting is not None:
            waiting[self] = time.monotonic()

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_CHECK_INTERVAL_S, self._check_deadlines)

    def _check_deadlines(self) -> None:
        now_s = time.monotonic()
        # The kernel's buffers take megabytes, so only its counts show whether the client is reading.
        info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        unacked_segments, acked_bytes, unsent_bytes = _TCP_INFO.unpack(info)
        if acked_bytes != self._acked_bytes or not (unacked_segments or unsent_bytes):
            self._acked_bytes, self._last_progress_s = acked_bytes, now_s
        if now_s - self._last_progress_s >= self.unread_timeout_s:
            log.warning("dropped a client that read none of its reply for %g s", self.unread_timeout_s)
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)  # which frees those buffers
            self._abort()
        elif now_s - self._connections.awaiting_head.get(self, now_s) >= MAX_SILENCE_SECONDS:
            self.close_with_error(
                RequestError(f"the request's headers did not come within {MAX_SILENCE_SECONDS} s", status=408)
            )
        else:
            self._check_later()

    def _abort(self) -> None:
        """Drop the connection, which makes aiohttp cancel its handler."""
        self.forget()
        # A handshake has no transport yet. uvloop ignores an abort of a closing one, so its last write is made to fail.
        if self._transport is None or self._transport.is_closing():
            with suppress(OSError):
                self._sock.shutdown(socket.SHUT_RDWR)
        if self._transport:
            self._transport.abort()


def _raw_reply(error: RequestError) -> bytes:
    body = msgspec.json.encode(web.error_body(error))
    head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nConnection: close\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
