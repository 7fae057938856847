"""Named shared memory for one user's workers on a host, such as a single copy of the packed weights.

The memory is a memfd and its names are abstract Unix sockets, so nothing outlives the last worker that uses it. Each
holder listens on a numbered slot of the name, and passes the descriptor to workers that start later.
"""

import errno
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from baton.memory.allocation import Memory, map_shared, memory_file, reserve
from baton.runtime.net import is_same_user

SLOTS = 64

_ANSWER_TIMEOUT_S = 1.0
_LOCK_POLL_S = 0.005


class HostMemory:
    def __init__(
        self, name: str | None, size_bytes: int, fill: Callable[[Memory], None], lock_timeout_s: float
    ) -> None:
        """Attaches to `name`, or creates and `fill`s it. With no name, or on failure, the memory is private."""
        self._name = f"\0baton/{os.geteuid()}/{name}"
        self._listener: socket.socket | None = None
        self.slot = 0
        if name is not None and sys.platform == "linux":
            with suppress(OSError), self._lock(lock_timeout_s):
                self._share(size_bytes, fill)
        if self._listener is None:
            self.memory = reserve(size_bytes, "the weights")
            fill(self.memory)

    def is_held(self, slot: int) -> bool:
        """Whether a living worker has this slot."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return not isinstance(self._connect(probe, slot), ConnectionRefusedError)

    def close(self) -> None:
        if self._listener is not None:
            self._listener.shutdown(socket.SHUT_RDWR)  # ends the thread that waits on it
            self._server_thread.join()
            self._listener = None
        del self.memory

    def _share(self, size_bytes: int, fill: Callable[[Memory], None]) -> None:
        held = [slot for slot in range(SLOTS) if self.is_held(slot)]
        if len(held) == SLOTS:
            return
        borrowed = next(filter(None, map(self._fetch_descriptor, held)), None)
        descriptor = borrowed or memory_file("baton")
        slot = min(set(range(SLOTS)) - set(held))
        try:
            if not borrowed:
                os.ftruncate(descriptor, size_bytes)
            self.memory = map_shared(descriptor, size_bytes)
            if not borrowed:
                fill(self.memory)
            self._listener = socket.create_server(f"{self._name}/{slot}", family=socket.AF_UNIX)
            self._listener.setblocking(True)  # the program may have set a default timeout, which would end `accept`
        except BaseException:
            os.close(descriptor)
            raise
        self.slot = slot
        self._server_thread = threading.Thread(target=_serve_descriptor, args=(self._listener, descriptor), daemon=True)
        self._server_thread.start()

    def _fetch_descriptor(self, slot: int) -> int | None:
        with socket.socket(socket.AF_UNIX) as holder, suppress(OSError):
            holder.settimeout(_ANSWER_TIMEOUT_S)
            if self._connect(holder, slot) is None and is_same_user(holder):
                return next(iter(socket.recv_fds(holder, 1, 1)[1]), None)
        return None

    def _connect(self, sock: socket.socket, slot: int) -> OSError | None:
        try:
            sock.connect(f"{self._name}/{slot}")
        except OSError as error:
            return error
        return None

    @contextmanager
    def _lock(self, lock_timeout_s: float) -> Iterator[None]:
        """Binding the name takes the lock. The kernel signals nothing when a name is freed, so this polls."""
        deadline = time.monotonic() + lock_timeout_s
        with socket.socket(socket.AF_UNIX) as lock:
            while True:
                try:
                    lock.bind(f"{self._name}/lock")
                    break
                except OSError as error:
                    if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                        raise
                    time.sleep(_LOCK_POLL_S)
            yield


def _serve_descriptor(listener: socket.socket, descriptor: int) -> None:
    with listener, suppress(OSError):
        while True:
            with listener.accept()[0] as client, suppress(OSError):
                if is_same_user(client):
                    socket.send_fds(client, [b"!"], [descriptor])
    os.close(descriptor)
