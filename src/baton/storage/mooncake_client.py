"""Runs Mooncake Store's client library in a subprocess.

It is unsafe inside a worker: it holds the GIL for seconds while it connects, waits without limit for a frozen peer, and
may write to memory after a transfer has timed out. Killing the subprocess ends all three.
"""

import ctypes
import mmap
import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from msgspec import msgpack

from baton.memory.allocation import memory_file

STAGING_BYTES = 1 << 30  # only the part that is used takes memory
_LOAD_TIMEOUT_S = 20.0
_EXIT_TIMEOUT_S = 2.0
_SETTINGS = {
    "MC_FORCE_TCP": "1",
    "MC_LOG_LEVEL": "ERROR",
    "MC_YLT_LOG_LEVEL": "critical",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    "MC_DISABLE_METACACHE": "1",  # a restarted peer may come back on the same port
}


class MooncakeClient:
    """For one thread at a time. Values pass through `staging`. After an OSError, the process is gone."""

    def __init__(self, own_host: str) -> None:
        """Raises ImportError if the library does not load."""
        self._link, far_end = Pipe()
        with far_end, os.fdopen(memory_file("baton-mooncake"), "r+b") as memory:
            memory.truncate(STAGING_BYTES)
            self.staging = memoryview(mmap.mmap(memory.fileno(), STAGING_BYTES))
            descriptors = (far_end.fileno(), memory.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
                env=_SETTINGS | ({"MC_USE_IPV6": "1"} if ":" in own_host else {}) | dict(os.environ),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the worker, which still has writes to finish
            )
        if problem := self._reply(_LOAD_TIMEOUT_S):
            self.close()
            raise ImportError(problem)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        """Call a method of `_Library`."""
        with suppress(OSError):  # the wait for the reply reports it
            self._link.send_bytes(msgpack.encode((method, arguments)))
        return self._reply(timeout_s)

    def close(self, timeout_s: float = _EXIT_TIMEOUT_S) -> None:
        self._link.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        self._process.kill()
        self._process.wait()

    def _reply(self, timeout_s: float) -> Any:
        try:
            if self._link.poll(timeout_s):
                return msgpack.decode(self._link.recv_bytes())
            failure: OSError = TimeoutError()
        except (EOFError, OSError):
            failure = OSError("its client process has ended")
        self.close(timeout_s=0)
        raise failure


class _Library:
    """Results are Mooncake's codes, negative for a failure. Offsets are into the staging memory."""

    def __init__(self, staging: mmap.mmap) -> None:
        from mooncake.store import MooncakeDistributedStore

        self._store = MooncakeDistributedStore()
        self._staging = ctypes.c_char.from_buffer(staging)

    def connect(self, master: str, own_host: str, segment_bytes: int) -> Any:
        code = self._store.setup(own_host, "P2PHANDSHAKE", segment_bytes, 0, "tcp", "", master)
        return code or self._store.register_buffer(ctypes.addressof(self._staging), STAGING_BYTES)

    def exist(self, names: list[str]) -> Any:
        return self._store.batch_is_exist(names)

    def get(self, names: list[str], offsets: list[int], sizes_bytes: list[int]) -> Any:
        return self._store.batch_get_into(names, self._addresses(offsets), sizes_bytes)

    def put(self, names: list[str], offsets: list[int], sizes_bytes: list[int]) -> Any:
        return self._store.batch_upsert_from(names, self._addresses(offsets), sizes_bytes)  # a put keeps the old value

    def remove(self, names: list[str]) -> Any:
        return self._store.batch_remove(names, force=True)  # unforced, it spares what was read lately

    def remove_matching(self, pattern: str) -> Any:
        return self._store.remove_by_regex(pattern, force=True)

    def close(self) -> None:
        self._store.close()

    def _addresses(self, offsets: list[int]) -> list[int]:
        return [ctypes.addressof(self._staging) + offset for offset in offsets]


def _serve(link_descriptor: int, memory_descriptor: int) -> None:
    """Until the worker closes the link, or dies."""
    link = Connection(link_descriptor)
    try:
        library = _Library(mmap.mmap(memory_descriptor, STAGING_BYTES))
    except ImportError as error:
        link.send_bytes(msgpack.encode(str(error)))
        return
    with suppress(EOFError, OSError):
        link.send_bytes(msgpack.encode(None))
        while True:
            method, arguments = msgpack.decode(link.recv_bytes())
            link.send_bytes(msgpack.encode(getattr(library, method)(*arguments)))
    library.close()  # so that the master forgets this client's memory at once


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
