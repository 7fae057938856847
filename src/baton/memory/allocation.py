"""Large mmap allocations, private or shared, which use huge pages and take no memory until they are touched."""

import ctypes
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

from baton.errors import SetupError

Memory = NDArray[np.uint8]

HUGE_PAGE_BYTES = 2 << 20
_COLLAPSE_BYTES, _COLLAPSE_THREADS = 32 * HUGE_PAGE_BYTES, 4
_MAP_FIXED = 0x10
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_MADV_COLLAPSE = 25  # Linux 6.1
# Python names the flag only from 3.13 on.
_MAP_NORESERVE: int = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


def reserve(size_bytes: int, purpose: str) -> Memory:
    """Zeroed memory that starts on a huge page. It is unmapped when the last view of it goes."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        mapping = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=flags)
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"Cannot reserve {size_bytes / 2**30:.1f} GiB for {purpose}. "
            "Use a smaller model or --max-total-tokens, or raise the memory limit."
        ) from error
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages is only slower
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]


def memory_file(name: str, *, allows_sealing: bool = False) -> int:
    """A new memfd. conda's builds of Python have no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING * allows_sealing)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def map_shared(descriptor: int, size_bytes: int) -> Memory:
    """Map a memory file, in huge pages where the system allows. Making those is slow, so several threads do it."""
    memory = map_file(descriptor, size_bytes)
    with ThreadPoolExecutor(_COLLAPSE_THREADS) as threads:
        list(threads.map(collapse, np.split(memory, range(_COLLAPSE_BYTES, size_bytes, _COLLAPSE_BYTES))))
    return memory


@cache
def can_share_huge_pages() -> bool:
    """Whether shared memory can have huge pages. If not, shared weights would be slower than a private copy."""
    if sys.platform == "linux":
        with suppress(OSError), os.fdopen(memory_file("baton")) as file:
            os.ftruncate(file.fileno(), HUGE_PAGE_BYTES)
            return collapse(map_file(file.fileno(), HUGE_PAGE_BYTES))
    return False


def map_file(descriptor: int, size_bytes: int, *, writable: bool = True) -> Memory:
    """Python's own `mmap` cannot choose an address, so the file replaces the pages of a reservation."""
    memory = reserve(size_bytes, "shared memory")
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE * writable, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(*_span(memory), protection, flags, descriptor, ctypes.c_long(0)) != memory.ctypes.data:
        raise OSError(ctypes.get_errno(), "cannot map shared memory")
    return memory


def collapse(memory: Memory) -> bool:
    """Ask for huge pages with MADV_COLLAPSE, which shared memory usually needs. It works only on touched pages."""
    memory[::HUGE_PAGE_BYTES].max()
    return bool(_libc.madvise(*_span(memory), _MADV_COLLAPSE) == 0)


def discard(memory: Memory, *, is_file: bool = False) -> None:
    """Give the pages back to the system. The addresses stay valid, and a file's pages go for all who map it."""
    if _libc.madvise(*_span(memory), mmap.MADV_REMOVE if is_file else mmap.MADV_DONTNEED) != 0:
        raise OSError(ctypes.get_errno(), "cannot give memory back to the system")


def _span(memory: Memory) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)
