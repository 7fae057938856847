"""The KV pool as transports and cache tiers see it: host bytes, or GPU memory that only copies can reach.

A copy blocks until the device has finished it, so call it off the event loop. It overlaps with the model's steps. A
device error is raised as `RuntimeError`, after which no copy is in flight.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol


class Move(NamedTuple):
    source_offset_bytes: int
    target_offset_bytes: int
    size_bytes: int


class StagingBuffer(Protocol):
    """A pinned host buffer for copies to and from the pool. Only one thread may use it at a time."""

    @property
    def buffer(self) -> memoryview: ...

    def download(self, moves: Sequence[Move]) -> None:
        """From the pool to the buffer."""

    def upload(self, moves: Sequence[Move]) -> None:
        """From the buffer to the pool."""


class PeerMemory(Protocol):
    """Another worker's pool on a device of this host, for one thread at a time."""

    def __len__(self) -> int: ...

    def pull(self, moves: Sequence[Move]) -> None:
        """From that pool to this worker's. The caller has checked the bounds."""

    def close(self) -> None: ...


class HostPage(NamedTuple):
    memory: memoryview  # within a `new_record`, which it keeps from reuse
    pool_offset_bytes: int


class LayerLoader(Protocol):
    """Copies pages from pinned memory into the pool, layer by layer. A step waits for a layer when it gets there."""

    def new_record(self, size_bytes: int) -> memoryview:
        """Pinned memory, which is reused once nothing refers to it."""

    def start(self, pages: Sequence[HostPage]) -> None:
        """Returns once the copies are queued."""

    @property
    def is_loading(self) -> bool: ...

    def wait(self) -> None:
        """Whatever is not a step must call this before it touches the pool."""


class DeviceMemory(Protocol):
    def __len__(self) -> int: ...

    @property
    def kind(self) -> str:
        """Only pools of one kind can open each other."""

    @property
    def address(self) -> int: ...

    @property
    def gpu_index(self) -> int | None:
        """None where the CPU stands in for a device."""

    @property
    def layer_loader(self) -> LayerLoader | None: ...

    def use_on_this_thread(self) -> None:
        """Call this before a library is given `address`."""

    def new_staging_buffer(self, size_bytes: int) -> StagingBuffer: ...

    def open_peer(self, descriptor: int) -> PeerMemory:
        """`descriptor` is the other runner's `pool_descriptor`. It stays the caller's to close."""


PoolBytes = memoryview | DeviceMemory


def layer_loader_of(memory: PoolBytes) -> LayerLoader | None:
    return None if isinstance(memory, memoryview) else memory.layer_loader


def coalesce(moves: Iterable[Move]) -> list[Move]:
    """Merge moves that are adjacent in both source and target, since each device copy has a fixed cost."""
    joined: list[Move] = []
    for move in moves:
        if joined:
            source, target, size_bytes = joined[-1]
            if (source + size_bytes, target + size_bytes) == move[:2]:
                joined[-1] = Move(source, target, size_bytes + move.size_bytes)
                continue
        joined.append(move)
    return joined
