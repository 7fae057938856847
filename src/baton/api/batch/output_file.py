"""A batch's results: one line for each row, in the rows' order.

So the file is its own record of progress. Each result's id is a hash of its row and the model, by which a later run
knows that the file is its own to continue.
"""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from baton.api.batch.input_file import BatchRow
from baton.errors import SetupError

_SYNC_INTERVAL_S = 5.0


class BatchResult(msgspec.Struct):
    id: str
    custom_id: Any
    response: dict[str, Any] | None
    error: dict[str, str] | None


class _Outcome(msgspec.Struct):
    error: dict[str, str] | None


def result_id(row: BatchRow, model_id: str) -> str:
    return "batch_req_" + blake2b(f"{model_id} {row.number} ".encode() + row.data, digest_size=16).hexdigest()


class BatchOutput:
    def __init__(self, path: Path, source: Path) -> None:
        self.path = path
        self.row_count = self.failed_count = 0
        self._synced_s = time.monotonic()
        with self._explained():
            if path.exists() and path.samefile(source):
                raise SetupError(f"{path} is the input too; give another file for the results")
            self._file = path.open("ab", buffering=0)
            self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
            try:
                if self._is_regular:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another batch is writing {path}; wait for it, or give another file") from None

    def skip_finished(self, rows: Iterator[BatchRow], model_id: str) -> BatchRow | None:
        """Takes the rows that have results from `rows`, and returns the next. A result that was cut off is removed."""
        row, size_bytes = next(rows, None), 0
        if not self._is_regular:
            return row
        with self._explained(), self.path.open("rb") as file:
            for line in file:
                start = b'{"id":"%b"' % result_id(row, model_id).encode() if row else None
                is_whole = line.endswith(b"\n")
                # After a power cut, a file may end in zeros.
                if start and not is_whole and start.startswith(line.rstrip(b"\0")[: len(start)]):
                    self._file.truncate(size_bytes)
                    break
                try:
                    if not (start and line.startswith(start)):
                        raise ValueError
                    self._count(msgspec.json.decode(line, type=_Outcome).error)
                except (ValueError, msgspec.DecodeError):
                    raise SetupError(
                        f"line {self.row_count + 1} of {self.path} is not the result of this input and model, so "
                        "the file is left as it is; to run new or mended rows, give them another file for their results"
                    ) from None
                row, size_bytes = next(rows, None), size_bytes + len(line)
        return row

    def write(self, line: bytes, error: object) -> None:
        with self._explained():
            unwritten = memoryview(line + b"\n")
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            self._count(error)
            if time.monotonic() - self._synced_s > _SYNC_INTERVAL_S:
                self._sync()

    def close(self) -> None:
        with self._explained(), self._file:
            self._sync()

    def _count(self, error: object) -> None:
        self.row_count += 1
        self.failed_count += error is not None

    def _sync(self) -> None:
        self._synced_s = time.monotonic()
        if self._is_regular:
            os.fsync(self._file.fileno())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write {self.path}: {error.strerror}; mend that, and run again") from None
