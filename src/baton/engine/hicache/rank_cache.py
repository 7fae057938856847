"""Copies one rank's shard of the KV pages between its pool and its cache tiers, on background threads."""

import asyncio
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from typing import NamedTuple

import msgspec

from baton.config import EngineConfig
from baton.core.step import NO_PAGE
from baton.engine.hicache.staging import InPlace, PageAccess, Slot, Staged
from baton.engine.hicache.tier import PageBuffer, Tier
from baton.errors import RequestError
from baton.layout import PageLayout, PoolLayout
from baton.layout.parallel import Shard
from baton.memory.pool_bytes import HostPage, PoolBytes, layer_loader_of
from baton.runtime.tracing import Tracer
from baton.sizing.tier_settings import GB, host_tier_bytes
from baton.storage.host import HostStore
from baton.storage.protocol import Key, StoreError
from baton.storage.record import HEADER_BYTES, record_key, stated_numerics
from baton.storage.selection import open_store

READERS = 2

_SLOW_LOOKUP_S = 0.5
_MIXED = "+mixed"


class LookupResult(NamedTuple):
    has_page: list[bool]
    has_state: list[bool]


class _PagePart(NamedTuple):
    """What one record holds of a page. A draft head has its own, so that workers without one share the others."""

    scope: str
    is_state: bool
    offset_bytes: int
    size_bytes: int
    is_optional: bool = False  # it only bears on drafts, and is loaded as zeros if no tier has it

    def key(self, page_key: bytes) -> Key:
        return record_key(self.scope, self.is_state, page_key)


class RankCache:
    """`page_keys` are the core's chained page hashes. A stored record's key adds the model and the shard."""

    def __init__(
        self, config: EngineConfig, pool: PoolLayout, whole: PageLayout, shard: Shard, host: str, tracer: Tracer
    ) -> None:
        self._tracer = tracer
        self._config = config
        self._pool = pool
        self._host = host
        self._shard_description = _describe_shard(whole, shard, shard.layers(whole.model_layers))
        self._draft_description = _describe_shard(whole, shard, range(whole.model_layers, len(whole.layers)))
        self._rank_count = shard.sizes.rank_count
        self._memory: PoolBytes = memoryview(b"")
        self._access: PageAccess = InPlace(memoryview(b""))
        self._tiers: list[Tier] = []
        self._parts: list[_PagePart] = []
        self._own_numerics_id = self._written_numerics_id = ""
        self._readers = ThreadPoolExecutor(READERS, "baton-load")
        self._writer = ThreadPoolExecutor(1, "baton-save", _use_batch_scheduling)

    def attach(self, memory: PoolBytes) -> None:
        self._memory = memory

    async def open(self, model_id: str, numerics_id: str) -> None:
        config = self._config
        self._own_numerics_id = numerics_id
        self.change_model(model_id)
        if size_bytes := host_tier_bytes(config, self._pool.size_bytes, 1 / self._rank_count):
            loader = layer_loader_of(self._memory)
            self._tiers.append(Tier("host", HostStore(size_bytes, loader.new_record if loader else None)))
        if backend := config.storage_backend:
            cap_bytes = int(config.hicache_storage_size * GB) if config.hicache_storage_size else None
            store = await asyncio.to_thread(open_store, backend, config.hicache_storage_path, cap_bytes, self._host)
            self._tiers.append(Tier("storage", store))
            self._writer.submit(self._tiers[-1].touch, [])  # this reads how full the store is
        await self.reattach(self._memory)

    async def reattach(self, memory: PoolBytes) -> None:
        self._memory = memory
        if isinstance(self._memory, memoryview):
            self._access = InPlace(self._memory)
        elif self._tiers:
            largest_page_bytes = max(self._pool.page_bytes(is_state) for is_state in (False, True))
            self._access = await asyncio.to_thread(Staged, self._memory, READERS + 1, largest_page_bytes)

    def change_model(self, model_id: str) -> None:
        """Call this only while the pool is empty and no copy is under way."""
        scope, pages = f"{model_id}\n{self._shard_description}", self._pool.pages
        model_bytes = pages.page_bytes - pages.draft_head_bytes
        parts = (
            _PagePart(scope, False, 0, model_bytes),
            _PagePart(f"{scope}\n{self._draft_description}", False, model_bytes, pages.draft_head_bytes, True),
            _PagePart(scope, True, 0, pages.state_bytes),
        )
        self._parts = [part for part in parts if part.size_bytes]
        self._written_numerics_id = self._own_numerics_id

    def note_other_numerics(self) -> None:
        """Mark later writes as mixed: the pool has pages of other numerics, which affect the pages after them."""
        self._written_numerics_id = self._own_numerics_id + _MIXED

    async def lookup(self, page_keys: Sequence[bytes], page_compute_s: float) -> LookupResult:
        """Search only the tiers that can load a page faster than it can be recomputed."""
        page_bytes = self._pool.pages.page_bytes or self._pool.pages.state_bytes
        tiers = [tier for tier in self._tiers if tier.seconds_to_read(page_bytes) <= page_compute_s]

        def look_for(is_state: bool) -> list[bool]:
            part = next((each for each in self._parts if each.is_state == is_state and not each.is_optional), None)
            if part is None:
                return [True] * len(page_keys)
            keys = [part.key(page_key) for page_key in page_keys]
            return [
                any(answers) for answers in zip([False] * len(keys), *(ask(tier, keys) for tier in tiers), strict=True)
            ]

        def ask(tier: Tier, keys: list[bytes]) -> list[bool]:
            started_s = time.monotonic()
            answers = tier.has(keys)
            if (seconds := time.monotonic() - started_s) > _SLOW_LOOKUP_S + page_compute_s * len(keys):
                tier.back_off("reading", f"it took {seconds:.1f} s to answer, which is longer than computing does")
            return answers

        return await asyncio.wrap_future(self._readers.submit(lambda: LookupResult(look_for(False), look_for(True))))

    async def start_load(self, page_keys: Sequence[bytes], pages: Sequence[int], state_pages: Sequence[int]) -> int:
        """Queues a GPU's copies of the leading pages that the host tier has, and returns their number.

        They count as loaded at once. These records have never left the process, so they are not verified.
        """
        tier, loader = self._tiers[0], layer_loader_of(self._memory)
        if loader is None or not isinstance(store := tier.store, HostStore):
            return 0

        def start() -> int:
            count, found = len(page_keys), []
            for index, slot in self._slots(page_keys, pages, state_pages):
                if not ((record := store.view(slot.key)) and self._accepts(stated_numerics(record))):
                    count = index
                    break
                found.append((index, HostPage(record[HEADER_BYTES:], slot.offset_bytes)))
            loader.start(whole := [page for index, page in found if index < count])
            tier.stats.hit_pages += len(whole)
            tier.stats.read_bytes += sum(len(page.memory) for page in whole)
            return count

        with self._tracer.span("tier copies", "queue pages", pages=len(page_keys)):
            return await asyncio.wrap_future(self._readers.submit(start))

    async def load(self, page_keys: Sequence[bytes], pages: Sequence[int], state_pages: Sequence[int]) -> int:
        """Returns how many pages were loaded before the first miss."""

        optional_keys = {part.key(page_key) for part in self._parts if part.is_optional for page_key in page_keys}

        def read(records: list[PageBuffer]) -> int:
            missing = list(enumerate(records))
            for tier in self._tiers:
                are_good = tier.read([page for _, page in missing], self._accepts)
                missing = [entry for entry, is_good in zip(missing, are_good, strict=True) if not is_good]
            for index, (key, memory) in missing:
                if key not in optional_keys:
                    return index
                memory[:] = bytes(len(memory))
            return len(records)

        def fill() -> int:
            slots = self._slots(page_keys, pages, state_pages)
            count = self._access.fill([slot for _, slot in slots], read)
            return slots[count][0] if count < len(slots) else len(page_keys)

        with self._tracer.span("tier copies", "load pages", pages=len(page_keys)):
            return await asyncio.wrap_future(self._readers.submit(fill))

    async def save(self, page_keys: Sequence[bytes], pages: Sequence[int], state_pages: Sequence[int]) -> None:
        def write(records: list[PageBuffer]) -> None:
            for tier in self._tiers:
                tier.write(records, self._written_numerics_id)

        def lend() -> None:
            self._access.lend([slot for _, slot in self._slots(page_keys, pages, state_pages)], write)

        with self._tracer.span("tier copies", "save pages", pages=len(page_keys)):
            await asyncio.wrap_future(self._writer.submit(lend))

    async def touch(self, page_keys: Sequence[bytes]) -> None:
        """Mark the pages as recently used. The first goes last, since the others cannot be found without it."""

        def mark() -> None:
            keys = [part.key(page_key) for page_key in reversed(page_keys) for part in reversed(self._parts)]
            for tier in self._tiers:
                tier.touch(keys)

        await asyncio.wrap_future(self._writer.submit(mark))

    def note_dropped_writes(self) -> None:
        self._tiers[-1].back_off("writing", "it has fallen behind, and requests need the pages")

    async def clear(self, names: Sequence[str]) -> None:
        for tier in self._tiers:
            if tier.name in names:
                try:
                    await asyncio.wrap_future(self._writer.submit(tier.store.clear))
                except StoreError as error:
                    raise RequestError(f"the {tier.name} tier was not cleared: {error}") from None
                tier.stats.used_bytes = 0

    async def stats(self) -> dict[str, dict[str, int]]:
        return {tier.name: msgspec.structs.asdict(tier.stats) for tier in self._tiers}

    async def close(self) -> None:
        def finish() -> None:
            for threads in (self._readers, self._writer):
                threads.shutdown(cancel_futures=True)
            for tier in self._tiers:
                tier.store.close()

        if self._tiers:
            await asyncio.to_thread(finish)
        self._memory = memoryview(b"")
        self._access = InPlace(self._memory)

    def _accepts(self, numerics_id: str) -> bool:
        if numerics_id != self._own_numerics_id and self._config.hicache_allow_other_numerics:
            self.note_other_numerics()
            return True
        return numerics_id == self._own_numerics_id

    def _slots(
        self, page_keys: Sequence[bytes], pages: Sequence[int], state_pages: Sequence[int]
    ) -> list[tuple[int, Slot]]:
        """The slots to copy, each with the index of its page key."""
        start_bytes = self._pool.start_bytes
        return [
            (index, Slot(part.key(page_key), start_bytes(number, part.is_state) + part.offset_bytes, part.size_bytes))
            for index, (page_key, *numbers) in enumerate(zip(page_keys, pages, state_pages, strict=True))
            for part in self._parts
            if (number := numbers[part.is_state]) != NO_PAGE
        ]


def _use_batch_scheduling() -> None:
    """Keep this thread from preempting a compute thread in the middle of a tile, which would stall all of them."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _describe_shard(whole: PageLayout, shard: Shard, layers: range) -> str:
    """Which bytes a rank's pages hold. It is part of each stored key, so it must never change."""
    lines = [f"page_size {whole.page_size}", f"kv {whole.dtype}", f"recurrent {whole.recurrent_dtype}"]
    for layer in layers:
        heads = shard.heads_of(state := whole.layers[layer])
        lines.append(f"layer {layer} heads {heads.start}-{heads.stop} of {' '.join(map(str, astuple(state)))}")
    return "\n".join(lines)
