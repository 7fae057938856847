"""Accepting connections, without letting callers take all of the process's file descriptors."""

import asyncio
import logging
import os
import resource
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Self

from baton.runtime import net
from baton.runtime.logs import RateLimitedLog
from baton.runtime.tasks import Tasks

log = RateLimitedLog(logging.getLogger(__name__))

SHED_AFTER_S = 0.2  # a real caller has spoken by then
_RETRY_S = 0.01


def max_connections() -> int:
    """For one listener, a quarter of the descriptor limit.

    A prefill worker has three listeners, and a router opens two connections for each client. So a quarter is always
    left for links, probes and files.
    """
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


class Listener(ABC):
    """Accepts within a `with` block. When it is full, a silent connection makes way, or the caller waits its turn."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._port = sock.getsockname()[1]
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        self._spare_descriptor: int | None = None  # given up to accept a caller when there is no other

    def __enter__(self) -> Self:
        self._has_descriptors()
        self._resume()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.remove_reader(self._sock.fileno())
        if self._retry:
            self._retry.cancel()
        self._release_spare_descriptor()

    @abstractmethod
    def _connection_count(self) -> int: ...

    @abstractmethod
    def _serve(self, sock: socket.socket) -> None: ...

    @abstractmethod
    def _shed(self) -> bool:
        """Close the connection that is missed least. False if none has been silent for long enough."""

    def _has_descriptors(self) -> bool:
        if self._spare_descriptor is None:
            with suppress(OSError):
                self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)
        return self._spare_descriptor is not None

    def _release_spare_descriptor(self) -> None:
        if self._spare_descriptor is not None:
            os.close(self._spare_descriptor)
        self._spare_descriptor = None

    def _accept(self) -> None:
        if self._connection_count() >= (limit := max_connections()):
            log.warning("port %d has its limit of %d connections; raise `ulimit -n` for more", self._port, limit)
            if not self._shed():
                self._pause()
                return
        self._has_descriptors()
        try:
            sock = self._next_caller()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            self._shed()
            self._pause()
            return
        sock.setblocking(False)
        self._serve(sock)

    def _next_caller(self) -> socket.socket:
        try:
            return self._sock.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            raise
        except OSError as error:
            log.warning("port %d cannot take a connection: %s; check `ulimit -n`", self._port, net.describe(error))
            self._release_spare_descriptor()
            return self._sock.accept()[0]

    def _pause(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._retry = self._loop.call_later(_RETRY_S, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._sock.fileno(), self._accept)


class HandshakeListener(Listener):
    """For Baton's own protocols. A caller counts until `greet` returns, which must have a deadline of its own."""

    def __init__(
        self, sock: socket.socket, greet: Callable[[socket.socket], Coroutine[Any, Any, None]], tasks: Tasks
    ) -> None:
        super().__init__(sock)
        self._greet = greet
        self._tasks = tasks
        self._accepted_s: dict[socket.socket, float] = {}  # oldest first

    def _connection_count(self) -> int:
        return len(self._accepted_s)

    def _serve(self, sock: socket.socket) -> None:
        self._accepted_s[sock] = time.monotonic()
        self._tasks.spawn(self._count_while_greeting(sock))

    async def _count_while_greeting(self, sock: socket.socket) -> None:
        try:
            await self._greet(sock)
        finally:
            self._accepted_s.pop(sock, None)

    def _shed(self) -> bool:
        sock = next(iter(self._accepted_s), None)
        if sock is None or time.monotonic() - self._accepted_s[sock] < SHED_AFTER_S:
            return False
        del self._accepted_s[sock]
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)  # its greeting then fails, and closes it
        return True
