"""One cache tier of one rank: a store with verified records, a measured read speed, and a back-off after faults."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import Struct

from baton.storage import record
from baton.storage.protocol import Key, Store

logger = logging.getLogger(__name__)

_BACKOFF_S = 5.0  # so that a store which is down costs one wait in this long, and not one for each request
_SPEED_MEMORY_S = 30.0  # or a store that was too slow once would never be tried again
_MAX_UNUSABLE_KEYS = 65536


class PageBuffer(NamedTuple):
    key: Key
    memory: memoryview


class TierStats(Struct):
    hit_pages: int = 0  # including state pages
    read_bytes: int = 0
    written_bytes: int = 0
    used_bytes: int = 0
    faults: int = 0


class Tier:
    """The methods block, and never raise. Whatever goes wrong is a miss."""

    def __init__(self, name: str, store: Store) -> None:
        self.name = name
        self.store = store
        self.stats = TierStats()
        self._unusable: set[Key] = set()  # these are treated as absent, and so are written again
        self._backoff_until_s = {"reading": 0.0, "writing": 0.0}  # a full disk can still be read
        self._read_s_per_byte, self._measured_at_s = 0.0, 0.0

    def seconds_to_read(self, size_bytes: int) -> float:
        return size_bytes * self._read_s_per_byte if time.monotonic() < self._measured_at_s + _SPEED_MEMORY_S else 0

    def has(self, keys: Sequence[Key]) -> list[bool]:
        if keys and not self._is_backing_off("reading"):
            with self._backing_off_on_error("reading"):
                answers = zip(keys, self.store.has(keys), strict=True)
                return [is_there and key not in self._unusable for key, is_there in answers]
        return [False] * len(keys)

    def read(self, pages: Sequence[PageBuffer], accepts: Callable[[str], bool]) -> list[bool]:
        """Whether each page's memory now holds a record that is intact, and whose numerics id `accepts` allows."""
        are_good = [False] * len(pages)
        if pages and not self._is_backing_off("reading"):
            with self._backing_off_on_error("reading"):
                started_s, headers = time.monotonic(), [memoryview(bytearray(record.HEADER_BYTES)) for _ in pages]
                targets = [(header, page.memory) for header, page in zip(headers, pages, strict=True)]
                for index, is_read in enumerate(self.store.read([page.key for page in pages], targets)):
                    key, memory = pages[index]
                    numerics_id = record.numerics_of(key, bytes(headers[index]), memory) if is_read else None
                    are_good[index] = numerics_id is not None and accepts(numerics_id)
                self._note_reading(pages, are_good, time.monotonic() - started_s)
        return are_good

    def write(self, pages: Sequence[PageBuffer], numerics_id: str) -> None:
        """Write the pages that the store does not have yet."""
        are_there = self.has([page.key for page in pages])
        lacking = [page for page, is_there in zip(pages, are_there, strict=True) if not is_there]
        if lacking and not any(map(self._is_backing_off, self._backoff_until_s)):
            with self._backing_off_on_error("writing"):
                keys = [page.key for page in lacking]
                headers = [memoryview(record.make_header(key, numerics_id, memory)) for key, memory in lacking]
                self.store.write(keys, [(header, page.memory) for header, page in zip(headers, lacking, strict=True)])
                self._unusable.difference_update(keys)
                self.stats.written_bytes += sum(len(page.memory) for page in lacking)

    def touch(self, keys: Sequence[Key]) -> None:
        if not any(map(self._is_backing_off, self._backoff_until_s)):
            with self._backing_off_on_error("writing"):
                self.store.touch(keys)
                self.stats.used_bytes = self.store.used_bytes() or 0

    def back_off(self, operation: str, reason: str) -> None:
        self.stats.faults += 1
        if not self._is_backing_off(operation):
            logger.warning("%s the %s tier is suspended for %.0f s: %s", operation, self.name, _BACKOFF_S, reason)
        self._backoff_until_s[operation] = time.monotonic() + _BACKOFF_S

    def _note_reading(self, pages: Sequence[PageBuffer], are_good: list[bool], seconds: float) -> None:
        if len(self._unusable) > _MAX_UNUSABLE_KEYS:
            self._unusable.clear()
        self._unusable.update(page.key for page, is_good in zip(pages, are_good, strict=True) if not is_good)
        if size_bytes := sum(len(page.memory) for page, is_good in zip(pages, are_good, strict=True) if is_good):
            self.stats.hit_pages += sum(are_good)
            self.stats.read_bytes += size_bytes
            earlier = self.seconds_to_read(1)
            self._read_s_per_byte = (earlier * 3 + seconds / size_bytes) / 4
            self._measured_at_s = time.monotonic()

    def _is_backing_off(self, operation: str) -> bool:
        return time.monotonic() < self._backoff_until_s[operation]

    @contextmanager
    def _backing_off_on_error(self, operation: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a store's fault must never stop the worker
            self.back_off(operation, str(error) or repr(error))
