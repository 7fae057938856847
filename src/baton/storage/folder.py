"""The file store's folder: private to its owner, and locked by one process at a time."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.errors import SetupError

_REMEDY = "pass another --hicache-storage-path"
_POLL_S = 0.001


def make_private(folder: Path) -> None:
    """Create `folder` for its owner alone. Its parent may be a link or readable, but not writable by others."""
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        _check(folder.parent, folder.parent.stat(), closed_bits=0o022)
        folder.mkdir(0o700, exist_ok=True)
        _check(folder, folder.lstat(), closed_bits=0o077)
    except OSError as error:
        raise SetupError(f"cannot make the folder {error.filename}: {error.strerror}; {_REMEDY}") from None


def _check(folder: Path, status: os.stat_result, closed_bits: int) -> None:
    if stat.S_ISLNK(status.st_mode):
        raise SetupError(f"{folder} is a symbolic link; remove it, or {_REMEDY}")
    if status.st_uid != os.geteuid():
        raise SetupError(f"{folder} belongs to another user; {_REMEDY}")
    if status.st_mode & closed_bits:
        raise SetupError(f"{folder} is open to other users; run `chmod 700` on it, or {_REMEDY}")


@contextmanager
def locked(folder: Path, timeout_s: float) -> Iterator[None]:
    """Exclude other threads and processes. The kernel unlocks if the holder dies.

    This polls, because a blocking `flock` has no timeout.
    """
    deadline_s = time.monotonic() + timeout_s
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        while not _try_lock(descriptor):
            if time.monotonic() > deadline_s:
                raise TimeoutError("another process keeps it locked")
            time.sleep(_POLL_S)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
