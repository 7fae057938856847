"""The host tier: an LRU cache in this process's own memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from baton.storage.buffers import gather, scatter, size_bytes_of
from baton.storage.protocol import Buffers, Key


class HostStore:
    def __init__(self, size_bytes: int, allocate: Callable[[int], memoryview] | None = None) -> None:
        """`allocate` gives the memory for a value, where it must be pinned."""
        self._allocate = allocate
        self._size_bytes = size_bytes
        self._used_bytes = 0
        self._values: OrderedDict[Key, bytes | memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def has(self, keys: Sequence[Key]) -> list[bool]:
        return [key in self._values for key in keys]

    def view(self, key: Key) -> memoryview:
        """The value itself, which outlives its eviction. Empty if there is none."""
        return memoryview(self._values.get(key, b""))

    def read(self, keys: Sequence[Key], targets: Sequence[Buffers]) -> list[bool]:
        return [_fill(target, self._values.get(key, b"")) for key, target in zip(keys, targets, strict=True)]

    def write(self, keys: Sequence[Key], values: Sequence[Buffers]) -> None:
        for key, pieces in zip(keys, values, strict=True):
            value = self._joined(pieces)
            with self._lock:
                self._used_bytes += len(value) - len(self._values.pop(key, b""))
                self._values[key] = value
                while self._used_bytes > self._size_bytes:
                    self._used_bytes -= len(self._values.popitem(last=False)[1])

    def touch(self, keys: Sequence[Key]) -> None:
        with self._lock:
            for key in keys:
                if key in self._values:
                    self._values.move_to_end(key)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._used_bytes = 0

    def used_bytes(self) -> int:
        return self._used_bytes

    def close(self) -> None:
        self.clear()

    def _joined(self, pieces: Buffers) -> bytes | memoryview:
        if self._allocate is None:
            return b"".join(pieces)
        gather(pieces, value := self._allocate(size_bytes_of(pieces)))
        return value


def _fill(target: Buffers, value: bytes | memoryview) -> bool:
    if fits := len(value) == size_bytes_of(target):
        scatter(memoryview(value), target)
    return fits
