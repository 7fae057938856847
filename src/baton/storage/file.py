"""The file backend: one file for each value, in a folder that a host's processes share under one size cap.

A kill at any moment leaves no file that the index does not count: an entry is committed before its file is made, and
removed after its file is. Files are created and deleted only under the folder's lock, but read and written outside it.
"""

import errno
import logging
import os
import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from baton.errors import SetupError
from baton.storage import direct_io
from baton.storage.buffers import size_bytes_of
from baton.storage.file_index import INDEX_ERRORS, FileIndex, delete_index, is_damage
from baton.storage.folder import locked, make_private
from baton.storage.protocol import DEFAULT_CAP_BYTES, Buffers, Key, StoreError

logger = logging.getLogger(__name__)

_SUBFOLDER = "baton-v1"
_INDEX = "index.sqlite"
_COMPLETE, _PARTIAL = "kv", "part"
_OWN_NAME = re.compile(rf"([0-9a-f]{{64}})\.({_COMPLETE}|{_PARTIAL})")
_FOLDER_ENTRY_BYTES = 256
_FILES_AT_ONCE = 64  # bounds the open descriptors, and the time for which the lock is held
_LOCK_TIMEOUT_S = 2.0
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class FileStore:
    def __init__(self, folder: Path, cap_bytes: int | None) -> None:
        """If `cap_bytes` is None, the cap last recorded in the folder applies."""
        self._folder = folder.absolute() / _SUBFOLDER
        self._given_cap_bytes = cap_bytes
        self._fallback_cap_bytes = DEFAULT_CAP_BYTES
        self._index: FileIndex | None = None
        self._index_lock = threading.Lock()
        make_private(self._folder)
        try:
            with self._transaction() as index, suppress(sqlite3.OperationalError):  # a full disk must still shrink
                self._resolve_cap(index)
            if cap_bytes is not None:
                self._shrink_to(cap_bytes)
        except StoreError as error:
            logger.warning("%s", error)

    def has(self, keys: Sequence[Key]) -> list[bool]:
        with self._transaction() as index:
            found = index.completeness(keys)
        return [bool(found.get(key)) for key in keys]

    def read(self, keys: Sequence[Key], targets: Sequence[Buffers]) -> list[bool]:
        hits, damaged = [], []
        for key, target, is_listed in zip(keys, targets, self.has(keys), strict=True):
            hits.append(is_listed and self._read_one(key, target))
            if is_listed and not hits[-1]:
                damaged.append(key)
        if damaged:
            with suppress(StoreError), self._transaction() as index:
                self._delete(index, damaged)  # so that they are written again
        return hits

    def write(self, keys: Sequence[Key], values: Sequence[Buffers]) -> None:
        pairs = list(zip(keys, values, strict=True))
        for start in range(0, len(pairs), _FILES_AT_ONCE):
            self._write_some(dict(pairs[start : start + _FILES_AT_ONCE]))

    def touch(self, keys: Sequence[Key]) -> None:
        with self._transaction() as index:
            index.touch(keys)

    def clear(self) -> None:
        self._shrink_to(0)

    def used_bytes(self) -> int:
        with self._transaction() as index:
            return index.used_bytes() if index.newest_use() else 0

    def close(self) -> None:
        with self._index_lock:
            self._close_index()

    def _read_one(self, key: Key, target: Buffers) -> bool:
        try:
            # Without O_NONBLOCK, a pipe in the file's place would block for ever.
            descriptor = os.open(self._path(key, _COMPLETE), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                return os.fstat(descriptor).st_size == size_bytes_of(target) and direct_io.read_file(descriptor, target)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in _RESOURCE_ERRNOS:
                raise self._failure(error) from None
            return False

    def _write_some(self, values: dict[Key, Buffers]) -> None:
        sizes_bytes = {key: _footprint_bytes(size_bytes_of(value)) for key, value in values.items()}
        with ExitStack() as stack:
            descriptors: dict[Key, int] = {}
            with self._transaction() as index:
                for key in self._reserve(index, sizes_bytes):
                    descriptors[key] = os.open(self._path(key, _PARTIAL), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                    stack.callback(os.close, descriptors[key])
            written = set()
            try:
                for key, descriptor in descriptors.items():
                    direct_io.write_file(descriptor, values[key])
                    written.add(key)
            except OSError as error:
                raise self._failure(error) from None
            finally:
                self._publish(descriptors, written)

    def _resolve_cap(self, index: FileIndex) -> int:
        """The cap in force. Only an explicit size may shrink the store, so the default grows to fit its contents."""
        if self._given_cap_bytes is not None:
            index.record_cap(self._given_cap_bytes)
            return self._given_cap_bytes
        if recorded_bytes := index.recorded_cap_bytes():
            return recorded_bytes
        self._fallback_cap_bytes = max(self._fallback_cap_bytes, index.used_bytes())
        return self._fallback_cap_bytes

    def _reserve(self, index: FileIndex, sizes_bytes: dict[Key, int]) -> list[Key]:
        """Reserve space, evicting as needed. Returns the keys that fit."""
        cap_bytes = self._resolve_cap(index)
        if max(sizes_bytes.values()) > cap_bytes:
            raise StoreError("one page is larger than the store; raise --hicache-storage-size")
        stuck = self._delete(index, index.completeness(list(sizes_bytes)))
        keys = [key for key in sizes_bytes if key not in stuck]
        up_to_use = index.newest_use() + len(keys)
        index.reserve((key, sizes_bytes[key]) for key in keys)
        while self._evict_some(index, cap_bytes, up_to_use):
            pass
        reserved = index.completeness(keys)  # a batch larger than the cap evicts its own start
        index.commit()
        return [key for key in keys if key in reserved]

    def _publish(self, descriptors: dict[Key, int], written: set[Key]) -> None:
        with self._transaction() as index:
            # An unlinked file was evicted meanwhile, or another writer has taken over its key.
            own = [key for key, descriptor in descriptors.items() if os.fstat(descriptor).st_nlink]
            self._delete(index, [key for key in own if key not in written])
            complete = [key for key in own if key in written]
            for key in complete:
                os.rename(self._path(key, _PARTIAL), self._path(key, _COMPLETE))  # noqa: PTH104
            index.mark(complete, complete=True)

    def _shrink_to(self, limit_bytes: int) -> None:
        """Evict in short transactions, so that other processes can take the lock in between."""
        with self._transaction() as index:
            up_to_use = index.newest_use()
        is_evicting = True
        while is_evicting:
            with self._transaction() as index:
                is_evicting = self._evict_some(index, limit_bytes, up_to_use)

    def _evict_some(self, index: FileIndex, limit_bytes: int, up_to_use: int) -> bool:
        """Evict one batch, and return whether there was any. `up_to_use` prevents retries of undeletable files."""
        excess_bytes = index.used_bytes() - limit_bytes
        victims = []
        for key, size_bytes in index.oldest(_FILES_AT_ONCE, up_to_use) if excess_bytes > 0 else []:
            victims.append(key)
            excess_bytes -= size_bytes
            if excess_bytes <= 0:
                break
        self._delete(index, victims, past_use=up_to_use)
        if victims and any(key == victims[0] for key, _ in index.oldest(1, up_to_use)):
            raise sqlite3.DatabaseError("an entry cannot be found by its key")
        return bool(victims)

    def _delete(self, index: FileIndex, keys: Iterable[Key], past_use: int = 0) -> list[Key]:
        """Returns the keys whose files cannot be deleted. Those still count, and become the most recently used."""
        deleted: list[Key] = []
        stuck: list[Key] = []
        for key in keys:
            (deleted if self._unlink(key) else stuck).append(key)
        if stuck:
            index.mark(stuck, complete=False)
            index.touch(stuck, past_use)
        index.remove(deleted)
        return stuck

    def _unlink(self, key: Key) -> bool:
        for suffix in (_COMPLETE, _PARTIAL):
            try:
                os.unlink(self._path(key, suffix))  # noqa: PTH108
            except FileNotFoundError:
                continue
            except OSError:
                return False
        return True

    @contextmanager
    def _transaction(self) -> Iterator[FileIndex]:
        if not self._index_lock.acquire(timeout=_LOCK_TIMEOUT_S):
            raise self._failure(TimeoutError())
        try:
            if not (self._index and self._index.is_current()):
                make_private(self._folder)
            with locked(self._folder, _LOCK_TIMEOUT_S):
                index = self._current_index()
                try:
                    yield index
                    index.commit()
                except BaseException as error:
                    self._abandon(index, error)
                    raise
        except (OSError, SetupError, *INDEX_ERRORS) as error:
            raise self._failure(error) from None
        finally:
            self._index_lock.release()

    def _abandon(self, index: FileIndex, error: BaseException) -> None:
        if is_damage(error):
            self._discard_index()
        else:
            index.roll_back()

    def _current_index(self) -> FileIndex:
        if self._index and self._index.is_current():
            return self._index
        self._close_index()
        try:
            self._index = self._open_index()
        except INDEX_ERRORS as error:
            if not is_damage(error):
                raise
            self._discard_index()
            self._index = self._open_index()
        return self._index

    def _open_index(self) -> FileIndex:
        with ExitStack() as on_failure:
            index = FileIndex(self._folder / _INDEX)
            on_failure.callback(index.close)
            self._index_orphans(index)
            index.commit()
            on_failure.pop_all()
        return index

    def _index_orphans(self, index: FileIndex) -> None:
        """Index the files whose entries were lost, with the whole index or in a power cut."""
        known = index.all_keys()
        orphans = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if not (match := _OWN_NAME.fullmatch(entry.name)) or (key := bytes.fromhex(match[1])) in known:
                    continue
                if entry.is_file(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    orphans.append((status.st_mtime_ns, key, _footprint_bytes(status.st_size), match[2] == _COMPLETE))
                    known.add(key)
        index.reserve((key, size_bytes) for _, key, size_bytes, _ in sorted(orphans))
        index.mark((key for _, key, _, is_complete in orphans if is_complete), complete=True)
        self._delete(index, [key for _, key, _, is_complete in orphans if not is_complete])

    def _discard_index(self) -> None:
        logger.warning("the index in %s is damaged, and will be rebuilt", self._folder)
        self._close_index()
        delete_index(self._folder / _INDEX)

    def _close_index(self) -> None:
        if self._index:
            self._index.close()
        self._index = None

    def _path(self, key: Key, suffix: str) -> str:
        return f"{self._folder}/{key.hex()}.{suffix}"  # a Path for each file would cost as much as opening it

    def _failure(self, error: Exception) -> StoreError:
        reason = getattr(error, "strerror", None) or str(error) or "it stays busy"
        return StoreError(f"cannot use the store in {self._folder}: {reason}")


def _footprint_bytes(size_bytes: int) -> int:
    return direct_io.whole_blocks_bytes(size_bytes) + _FOLDER_ENTRY_BYTES
