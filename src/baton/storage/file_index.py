"""The file store's LRU index, in SQLite. The files are authoritative, and the index can be rebuilt from them."""

import os
import sqlite3
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from baton.storage.protocol import Key

_PAGE_BYTES = 1024
_KEYS_PER_QUERY = 500
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE entries (
    last_use INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, size_bytes INTEGER NOT NULL, complete INTEGER NOT NULL
);
CREATE TABLE total (size_bytes INTEGER NOT NULL);
INSERT INTO total VALUES (0);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN UPDATE total SET size_bytes = size_bytes + new.size_bytes; END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN UPDATE total SET size_bytes = size_bytes - old.size_bytes; END;
COMMIT;
"""


# SQLite has no checksums, so damage may also show as text that does not decode, or a value of another type.
INDEX_ERRORS = (sqlite3.Error, ValueError, TypeError, AttributeError, OverflowError)


def is_damage(error: BaseException) -> bool:
    """Whether the index is corrupt, as opposed to its disk being full or failing. SQLITE_ERROR is a missing table."""
    if not hasattr(error, "sqlite_errorcode"):
        return isinstance(error, INDEX_ERRORS)
    code = error.sqlite_errorcode & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)


def delete_index(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)


class FileIndex:
    """The caller must hold the folder's lock. An entry that is not complete only reserves its space."""

    def __init__(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.lstat().st_mode):
                delete_index(path)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))  # SQLite would let others read it
        self._path = path
        self._identity = path.lstat()
        self._db = sqlite3.connect(path, timeout=1, check_same_thread=False)
        try:
            # The journal alone survives a kill. What a power cut leaves is caught as damage.
            self._db.executescript("PRAGMA synchronous = OFF; PRAGMA trusted_schema = OFF")
            self._db.executescript("PRAGMA journal_mode = TRUNCATE")  # creating the journal each time is slow
            if not self._number("SELECT count(*) FROM sqlite_master"):
                self._db.executescript(_SCHEMA)
        except INDEX_ERRORS:
            self._db.close()
            raise

    def is_current(self) -> bool:
        """False once the file has been deleted or replaced."""
        try:
            return os.path.samestat(self._identity, self._path.lstat())
        except FileNotFoundError:
            return False

    def used_bytes(self) -> int:
        """Includes the index itself, and its journal, which can grow as large."""
        pages = self._number("PRAGMA page_count") - self._number("PRAGMA freelist_count")
        return self._number("SELECT total(size_bytes) FROM total") + 2 * pages * _PAGE_BYTES

    def recorded_cap_bytes(self) -> int | None:
        """The size that the store was last given, if any."""
        has_table = self._number("SELECT count(*) FROM sqlite_master WHERE name = 'cap'")
        return (self._number("SELECT total(size_bytes) FROM cap") or None) if has_table else None

    def record_cap(self, size_bytes: int) -> None:
        if self.recorded_cap_bytes() != size_bytes:
            self._db.execute("CREATE TABLE IF NOT EXISTS cap (size_bytes INTEGER NOT NULL)")
            self._db.execute("REPLACE INTO cap (rowid, size_bytes) VALUES (1, ?)", (size_bytes,))

    def all_keys(self) -> set[Key]:
        return {key for (key,) in self._db.execute("SELECT key FROM entries")}

    def completeness(self, keys: Sequence[Key]) -> dict[Key, int]:
        """For those of `keys` that have an entry, whether it is complete."""
        found: dict[Key, int] = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[start : start + _KEYS_PER_QUERY]
            marks = ",".join("?" * len(some))
            found.update(self._db.execute(f"SELECT key, complete FROM entries WHERE key IN ({marks})", some))
        return found

    def newest_use(self) -> int:
        return self._number("SELECT coalesce(max(last_use), 0) FROM entries")

    def oldest(self, count: int, up_to_use: int) -> list[tuple[Key, int]]:
        """Keys and their sizes."""
        query = "SELECT key, size_bytes FROM entries WHERE last_use <= ? ORDER BY last_use LIMIT ?"
        return self._db.execute(query, (up_to_use, count)).fetchall()

    def reserve(self, sizes_bytes: Iterable[tuple[Key, int]]) -> None:
        self._db.executemany("INSERT INTO entries VALUES (NULL, ?, ?, FALSE)", sizes_bytes)

    def mark(self, keys: Iterable[Key], *, complete: bool) -> None:
        self._db.executemany("UPDATE entries SET complete = ? WHERE key = ?", ((complete, key) for key in keys))

    def touch(self, keys: Iterable[Key], past_use: int = 0) -> None:
        uses = enumerate(keys, max(self.newest_use(), past_use) + 1)
        self._db.executemany("UPDATE entries SET last_use = ? WHERE key = ?", uses)

    def remove(self, keys: Iterable[Key]) -> None:
        self._db.executemany("DELETE FROM entries WHERE key = ?", ((key,) for key in keys))

    def commit(self) -> None:
        self._db.commit()

    def roll_back(self) -> None:
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def _number(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])
