"""What every tier offers. The methods block, are called from several threads at once, and end in bounded time."""

from collections.abc import Sequence
from typing import Protocol

Key = bytes  # 32 of them
Buffers = Sequence[memoryview]  # one value, in pieces

DEFAULT_CAP_BYTES = 10 * 10**9  # of a store that has never been given a size, and holds no more than this


class StoreError(Exception):
    """The store is full, slow or gone. The message shows no secret. A later call may succeed."""


class Store(Protocol):
    def has(self, keys: Sequence[Key]) -> list[bool]:
        """A hint: a read may still miss."""

    def read(self, keys: Sequence[Key], targets: Sequence[Buffers]) -> list[bool]:
        """Whether each value was there and just filled its target. Nothing writes to a target after the return."""

    def write(self, keys: Sequence[Key], values: Sequence[Buffers]) -> None:
        """Add or replace values, evicting the least recently used to stay within the cap. Nothing reads them later."""

    def touch(self, keys: Sequence[Key]) -> None:
        """Mark those that are there as used, in this order."""

    def clear(self) -> None:
        """Remove what Baton has stored, and nothing else."""

    def used_bytes(self) -> int | None:
        """None if the store does not tell."""

    def close(self) -> None: ...
