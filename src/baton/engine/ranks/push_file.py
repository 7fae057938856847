"""Temporary files for tensors that a trainer pushes. They are unlinked, so even a crash leaves none behind."""

import os
import tempfile
from pathlib import Path
from typing import IO, NamedTuple, Self

from baton.errors import RequestError, SetupError


def new_push_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError as error:
        raise RequestError(str(temp_dir_full_error(error))) from None


def temp_dir_full_error(error: OSError) -> SetupError:
    return SetupError(f"Cannot keep tensors in {tempfile.gettempdir()} ({error}). Set TMPDIR to a folder with room.")


class FileHandle(NamedTuple):
    """Lets another rank on the same Linux host open the file."""

    path: str
    identity: str  # on another host, the path may lead to any file at all

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        return cls(f"/proc/{os.getpid()}/fd/{file.fileno()}", _identity(os.fstat(file.fileno())))

    def open(self) -> IO[bytes] | None:
        path = Path(self.path)
        try:
            return path.open("rb") if _identity(path.stat()) == self.identity else None
        except OSError:
            return None


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
