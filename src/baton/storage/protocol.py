"""The interface of a storage backend. Methods block, must be thread-safe, and end in bounded time."""

from collections.abc import Sequence
from typing import Protocol

Key = bytes  # a SHA-256 digest
Buffers = Sequence[memoryview]  # one value, in pieces

DEFAULT_CAP_BYTES = 10 * 10**9  # for a store that was never given a size, unless it already holds more


class StoreError(Exception):
    """The store is full, slow or gone. The message shows no secret. A later call may succeed."""


class Store(Protocol):
    def has(self, keys: Sequence[Key]) -> list[bool]:
        """A hint: a read may still miss."""

    def read(self, keys: Sequence[Key], targets: Sequence[Buffers]) -> list[bool]:
        """Whether each value was found and exactly filled its target. Nothing writes to a target after the return."""

    def write(self, keys: Sequence[Key], values: Sequence[Buffers]) -> None:
        """Add or replace values, evicting the least recently used to stay within the cap. The buffers are not kept."""

    def touch(self, keys: Sequence[Key]) -> None:
        """Mark the keys that exist as recently used, in this order."""

    def clear(self) -> None:
        """Remove what Baton has stored, and nothing else."""

    def used_bytes(self) -> int | None:
        """None if the store does not tell."""

    def close(self) -> None: ...
