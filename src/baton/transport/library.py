"""The interface to RDMA-style libraries (Mooncake, NIXL), which write straight into another process's memory."""

import asyncio
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol, TypeVar

from baton.memory.pool_bytes import PoolBytes

_POLL_S = 0.0001
_POLL_SLICE_S = 0.02
_MAX_PAUSE_S = 0.5

Result = TypeVar("Result")


class LibraryError(Exception):
    """A call has failed. If it was a write, some of its bytes may land yet."""


class RemoteCopy(NamedTuple):
    source_address: int
    target_address: int
    size_bytes: int


class Endpoint(Protocol):
    """One link's use of the library. Any call may block, and all come from one thread."""

    @property
    def contact(self) -> bytes:
        """The connection metadata that the peer's library needs in order to write here."""

    def start_write(self, contact: bytes, gpu_index: int | None, copies: list[RemoteCopy]) -> Callable[[], bool]:
        """Returns a function that tells whether every byte has landed. Both may raise `LibraryError`.

        `gpu_index` is where the peer keeps its pool, if not in host memory.
        """

    @property
    def progress(self) -> Callable[[], None] | None:
        """The library's progress function, if it must be called repeatedly for the peer's writes to land."""

    def close(self) -> None: ...


class Library(Protocol):
    """A library with the worker's memory registered."""

    @property
    def name(self) -> str: ...

    def open_endpoint(self) -> Endpoint: ...


class EndpointThread:
    """Keeps a library's calls off the event loop. Each link has its own, so a frozen peer holds up no other."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "transfer")

    async def call(self, function: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

    async def poll(self, is_done: Callable[[], bool]) -> None:
        """Poll until a write has ended. The libraries' own waits spin, and time out with the write still in flight."""
        started_s = time.monotonic()
        while not await self.call(lambda: _poll_briefly(is_done)):
            await asyncio.sleep(min((time.monotonic() - started_s) / 20, _MAX_PAUSE_S))  # the peer may be frozen

    async def repeat(self, function: Callable[[], None]) -> None:
        """Call `function` repeatedly, until cancelled."""
        while True:
            await self.call(lambda: _poll_briefly(function))

    def close(self, endpoint: Endpoint) -> None:
        self._executor.submit(endpoint.close)
        self._executor.shutdown(wait=False)


def _poll_briefly(is_done: Callable[[], bool | None]) -> bool:
    """Poll for one short time slice, because a thread cannot be cancelled."""
    deadline_s = time.monotonic() + _POLL_SLICE_S
    while not is_done():
        if time.monotonic() > deadline_s:
            return False
        time.sleep(_POLL_S)
    return True


def address_of(memory: PoolBytes) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory)) if isinstance(memory, memoryview) else memory.address


def gpu_index_of(memory: PoolBytes) -> int | None:
    return None if isinstance(memory, memoryview) else memory.gpu_index


def use_on_this_thread(memory: PoolBytes) -> None:
    """Make the pool's GPU current, since the driver resolves a library's addresses for the calling thread's GPU."""
    if not isinstance(memory, memoryview):
        memory.use_on_this_thread()
