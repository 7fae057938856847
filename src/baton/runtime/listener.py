"""Accepts connections with a limit on their number, so that clients cannot use up the process's file descriptors."""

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

SHED_AFTER_S = 0.2  # a real client has sent something by then
_RETRY_S = 0.01


def max_connections() -> int:
    """For one listener, a quarter of the descriptor limit.

    A prefill worker has three listeners, and a router opens two connections for each client. So a quarter is always
    left for peer connections, health checks and files.
    """
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


class Listener(ABC):
    """Accepts connections within a `with` block. When full, it drops a silent one or leaves new ones in the backlog."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._port = sock.getsockname()[1]
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        self._spare_descriptor: int | None = None  # closed to accept a client when no descriptor is left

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
        """Close the least valuable connection. Return False if none has been silent for long enough."""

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
            sock = self._accept_socket()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            self._shed()
            self._pause()
            return
        sock.setblocking(False)
        self._serve(sock)

    def _accept_socket(self) -> socket.socket:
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
    """For Baton's own protocols. A connection counts until `handshake` returns, which needs its own timeout."""

    def __init__(
        self, sock: socket.socket, handshake: Callable[[socket.socket], Coroutine[Any, Any, None]], tasks: Tasks
    ) -> None:
        super().__init__(sock)
        self._handshake = handshake
        self._tasks = tasks
        self._accepted_s: dict[socket.socket, float] = {}  # oldest first

    def _connection_count(self) -> int:
        return len(self._accepted_s)

    def _serve(self, sock: socket.socket) -> None:
        self._accepted_s[sock] = time.monotonic()
        self._tasks.spawn(self._count_during_handshake(sock))

    async def _count_during_handshake(self, sock: socket.socket) -> None:
        try:
            await self._handshake(sock)
        finally:
            self._accepted_s.pop(sock, None)

    def _shed(self) -> bool:
        sock = next(iter(self._accepted_s), None)
        if sock is None or time.monotonic() - self._accepted_s[sock] < SHED_AFTER_S:
            return False
        del self._accepted_s[sock]
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)  # its handshake then fails, and closes it
        return True
