"""Reads and writes whole files with O_DIRECT, where the file system allows it.

Filling the OS page cache costs several times the CPU of a copy through one reused buffer. It also takes memory from the
model, only to duplicate the host tier.
"""

import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from baton.storage.protocol import Buffers

BLOCK_BYTES = 4096
_CHUNK_BYTES = 1 << 20  # small, because copying a chunk holds the GIL
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class _Staging(threading.local):
    def __init__(self) -> None:
        self.memory = memoryview(mmap.mmap(-1, _CHUNK_BYTES, flags=mmap.MAP_PRIVATE))  # aligned, as O_DIRECT needs


_staging = _Staging()


def whole_blocks_bytes(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES


def read_file(descriptor: int, target: Buffers) -> bool:
    """Whether the file had enough to fill `target`."""
    _bypass_cache(descriptor)
    staging = _staging.memory
    for pieces, size_bytes in _chunks(target):
        if _move(os.readv, descriptor, staging[: whole_blocks_bytes(size_bytes)]) < size_bytes:
            return False
        for start, piece in pieces:
            piece[:] = staging[start : start + len(piece)]
    return True


def write_file(descriptor: int, value: Buffers) -> None:
    _bypass_cache(descriptor)
    staging = _staging.memory
    total_bytes = 0
    for pieces, size_bytes in _chunks(value):
        for start, piece in pieces:
            staging[start : start + len(piece)] = piece
        if _move(os.writev, descriptor, staging[: whole_blocks_bytes(size_bytes)]) < size_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        total_bytes += size_bytes
    if total_bytes % BLOCK_BYTES:
        os.ftruncate(descriptor, total_bytes)


def _bypass_cache(descriptor: int) -> None:
    with suppress(OSError):  # not every file system can
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT)


def _move(call: Callable[[int, list[memoryview]], int], descriptor: int, memory: memoryview) -> int:
    try:
        return call(descriptor, [memory])
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)  # the device needs larger alignment, so use the page cache
    return call(descriptor, [memory])


def _chunks(buffers: Buffers) -> Iterator[tuple[list[tuple[int, memoryview]], int]]:
    """Split a value to fit the staging buffer. Yields each chunk's pieces with their offsets, and its size."""
    pieces: list[tuple[int, memoryview]] = []
    size_bytes = 0
    for buffer in buffers:
        rest = buffer.cast("B")
        while rest:
            piece, rest = rest[: _CHUNK_BYTES - size_bytes], rest[_CHUNK_BYTES - size_bytes :]
            pieces.append((size_bytes, piece))
            size_bytes += len(piece)
            if size_bytes == _CHUNK_BYTES:
                yield pieces, size_bytes
                pieces, size_bytes = [], 0
    if pieces:
        yield pieces, size_bytes
