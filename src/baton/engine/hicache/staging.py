"""How tiers access the KV pool: in place in host memory, or through pinned staging buffers on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from baton.engine.hicache.tier import PageBuffer
from baton.memory.pool_bytes import DeviceMemory, Move, StagingBuffer
from baton.storage.protocol import Key

_STAGE_BYTES = 32 * 2**20


class Slot(NamedTuple):
    """Where a page lies in the pool."""

    key: Key
    offset_bytes: int
    size_bytes: int


class PageAccess(Protocol):
    """The methods block until the pool is no longer touched."""

    def fill(self, slots: Sequence[Slot], read: Callable[[list[PageBuffer]], int]) -> int:
        """Fill the slots through `read`. Both return how many pages were read before the first miss."""

    def lend(self, slots: Sequence[Slot], write: Callable[[list[PageBuffer]], None]) -> None:
        """Pass the slots' contents to `write`."""


class InPlace:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory

    def fill(self, slots: Sequence[Slot], read: Callable[[list[PageBuffer]], int]) -> int:
        return read(self._pages(slots))

    def lend(self, slots: Sequence[Slot], write: Callable[[list[PageBuffer]], None]) -> None:
        write(self._pages(slots))

    def _pages(self, slots: Sequence[Slot]) -> list[PageBuffer]:
        return [PageBuffer(key, self._memory[start : start + size_bytes]) for key, start, size_bytes in slots]


class Staged:
    """A record is verified in its staging buffer, so only good ones reach the device."""

    def __init__(self, memory: DeviceMemory, thread_count: int, largest_page_bytes: int) -> None:
        self._layer_loader = memory.layer_loader
        self._stage_bytes = max(min(_STAGE_BYTES, len(memory)), largest_page_bytes)
        self._stages: SimpleQueue[StagingBuffer] = SimpleQueue()
        for _ in range(thread_count):
            self._stages.put(memory.new_staging_buffer(self._stage_bytes))

    def fill(self, slots: Sequence[Slot], read: Callable[[list[PageBuffer]], int]) -> int:
        total = 0
        with self._stage() as stage:
            for batch in self._batches(slots):
                count = read(_pages_in(stage, batch))
                stage.upload([Move(start, slot.offset_bytes, slot.size_bytes) for slot, start in batch[:count]])
                total += count
                if count < len(batch):
                    break
        return total

    def lend(self, slots: Sequence[Slot], write: Callable[[list[PageBuffer]], None]) -> None:
        with self._stage() as stage:
            for batch in self._batches(slots):
                stage.download([Move(slot.offset_bytes, start, slot.size_bytes) for slot, start in batch])
                write(_pages_in(stage, batch))

    @contextmanager
    def _stage(self) -> Iterator[StagingBuffer]:
        if self._layer_loader:
            self._layer_loader.wait()
        stage = self._stages.get_nowait()  # there is one for each thread
        try:
            yield stage
        finally:
            self._stages.put(stage)

    def _batches(self, slots: Sequence[Slot]) -> Iterator[list[tuple[Slot, int]]]:
        """As many slots at a time as a staging buffer holds, each with its offset there."""
        batch: list[tuple[Slot, int]] = []
        filled_bytes = 0
        for slot in slots:
            if filled_bytes + slot.size_bytes > self._stage_bytes:
                yield batch
                batch, filled_bytes = [], 0
            batch.append((slot, filled_bytes))
            filled_bytes += slot.size_bytes
        if batch:
            yield batch


def _pages_in(stage: StagingBuffer, batch: Sequence[tuple[Slot, int]]) -> list[PageBuffer]:
    return [PageBuffer(slot.key, stage.buffer[start : start + slot.size_bytes]) for slot, start in batch]
