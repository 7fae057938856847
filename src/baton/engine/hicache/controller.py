"""Carries out a replica's copies to and from the tiers, and decides how long a request may wait for one."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from baton.config import PrefetchPolicy
from baton.core.step import NO_PAGE
from baton.core.tiers import Load, Lookup, PageCopy, Save, TierEffect, Tiers
from baton.engine.hicache.prefill_rate import PrefillRate
from baton.engine.hicache.rank_cache import READERS, RankCache
from baton.layout import PageLayout
from baton.runtime.notifier import Notifier
from baton.runtime.tasks import Tasks, all_of
from baton.transport.channel import ChannelError

_BATCH_BYTES = 8 * 2**20
_BASE_TIMEOUT_S = 1.0  # under `timeout`, added to the time that recomputing would take
_UNKNOWN_TOKEN_S = 0.005  # assumed until the prefill rate has been measured
_LONGEST_WAIT_S = 300.0  # under `wait_complete`
_SHORTEST_WAIT_S = 0.02  # under `best_effort`
_STALE_SAVE_S = 2.0  # a slower save is dropped, since it pins pages that requests need

CopyBatch = tuple[Sequence[bytes], Sequence[int], Sequence[int]]


def add_up_tiers(parts: Iterable[dict[str, dict[str, int]]]) -> dict[str, dict[str, int]]:
    """Sum the stats of several ranks or replicas, by tier."""
    totals: dict[str, Counter[str]] = {}
    for by_tier in parts:
        for name, stats in by_tier.items():
            totals.setdefault(name, Counter()).update(stats)
            if name == "storage":  # storage is shared, so each part reports the total
                totals[name]["used_bytes"] = stats["used_bytes"]
    return {name: dict(counts) for name, counts in totals.items()}


class CacheController:
    def __init__(
        self,
        tiers: Tiers,
        rank_caches: Sequence[RankCache],
        layout: PageLayout,
        policy: PrefetchPolicy,
        progress: Notifier,
        *,
        has_requests: Callable[[], bool],
        on_event: Callable[[], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self.stats: dict[str, dict[str, int]] = {}  # by tier
        self.prefill_rate = PrefillRate()
        self.tasks = Tasks(on_error=lambda error: on_failure(f"a copy of cached pages failed: {error}"))
        self._tiers = tiers
        self._rank_caches = rank_caches
        self._layout = layout
        self._policy = policy
        self._progress = progress
        self._has_requests = has_requests
        self._on_event = on_event
        self._save_lock = asyncio.Lock()

    def carry_out(self, effect: TierEffect) -> None:
        self.tasks.spawn(self._carry_out(effect))

    def note_other_numerics(self) -> None:
        for rank_cache in self._rank_caches:
            rank_cache.note_other_numerics()

    async def clear(self, names: Sequence[str]) -> None:
        async with self._save_lock:
            await all_of(rank_cache.clear(names) for rank_cache in self._rank_caches)
        await self.refresh_stats()

    async def refresh_stats(self) -> None:
        self.stats = add_up_tiers(await all_of(rank_cache.stats() for rank_cache in self._rank_caches))

    async def _carry_out(self, effect: TierEffect) -> None:
        with suppress(ChannelError):  # the loss of a rank ends the whole worker
            match effect:
                case Lookup():
                    await self._lookup(effect)
                case Load():
                    await self._load(effect)
                case Save():
                    await self._save(effect)
            self._on_event()

    async def _lookup(self, lookup: Lookup) -> None:
        compute_s = self.prefill_rate.seconds_for(self._layout.page_size) if self._policy != "wait_complete" else None
        looking = self.tasks.spawn(
            all_of(rank_cache.lookup(lookup.keys, compute_s or math.inf) for rank_cache in self._rank_caches)
        )
        if not await self._ends_in_time(looking, 0):
            self._tiers.give_up(lookup.ticket, 0)
            self._on_event()
        answers = await looking
        has_page, has_state = (
            [all(each) for each in zip(*by_rank, strict=True)] for by_rank in zip(*answers, strict=True)
        )
        self._tiers.on_found(lookup.ticket, has_page, has_state)

    async def _load(self, load: Load) -> None:
        queued = 0  # of the leading pages, which a GPU copies from the host tier while it computes
        batches, good_by_batch, unread = list[CopyBatch](), dict[int, int](), list[int]()

        def good_pages() -> int:
            total = queued
            for index, (keys, _, _) in enumerate(batches):
                total += good_by_batch.get(index, 0)
                if good_by_batch.get(index) != len(keys):
                    break
            return total

        async def read_batches() -> None:
            while unread and self._tiers.is_awaited(load.ticket):
                index = unread.pop()
                good_by_batch[index] = min(
                    await all_of(rank_cache.load(*batches[index]) for rank_cache in self._rank_caches)
                )
                if good_by_batch[index] < len(batches[index][0]):
                    unread.clear()

        async def read() -> None:
            nonlocal queued
            whole = load.keys, load.pages, load.state_pages
            queued = min(await all_of(rank_cache.start_load(*whole) for rank_cache in self._rank_caches))
            batches.extend(self._batches(load, queued))
            unread.extend(reversed(range(len(batches))))
            await all_of(read_batches() for _ in range(READERS))

        loading = self.tasks.spawn(read())
        if not await self._ends_in_time(loading, len(load.keys) * self._layout.page_size):
            self._tiers.give_up(load.ticket, good_pages())
            self._on_event()
        await loading
        await self.refresh_stats()
        self._tiers.on_loaded(load.ticket, good_pages())

    async def _save(self, save: Save) -> None:
        asked_s, saved = time.monotonic(), 0
        async with self._save_lock:
            for batch in self._batches(save):
                if time.monotonic() - asked_s > _STALE_SAVE_S and self._has_requests():
                    self._rank_caches[0].note_dropped_writes()
                    break
                await all_of(rank_cache.save(*batch) for rank_cache in self._rank_caches)
                # After each batch, or a prefix that is larger than a tier would evict its own start.
                saved += len(batch[0])
                await all_of(rank_cache.touch(save.keys[:saved]) for rank_cache in self._rank_caches)
            await self.refresh_stats()
        self._tiers.on_saved(save.ticket, is_whole=saved == len(save.keys))

    async def _ends_in_time(self, task: asyncio.Task[object], token_count: int) -> bool:
        timeout_s = _BASE_TIMEOUT_S + (self.prefill_rate.seconds_for(token_count) or token_count * _UNKNOWN_TOKEN_S)
        if self._policy == "best_effort":
            await asyncio.wait([task], timeout=_SHORTEST_WAIT_S)
            # Waiting is free while the replica is busy with other requests.
            task.add_done_callback(lambda _: self._progress.notify())
            await self._progress.wait_until(lambda: task.done() or not self.prefill_rate.is_stepping, timeout_s)
        else:
            await asyncio.wait([task], timeout=timeout_s if self._policy == "timeout" else _LONGEST_WAIT_S)
        return task.done()

    def _batches(self, copy: PageCopy, first: int = 0) -> Iterator[CopyBatch]:
        size_bytes = 0
        pages = zip(copy.pages[first:], copy.state_pages[first:], strict=True)
        for end, (page, state_page) in enumerate(pages, first + 1):
            size_bytes += (page != NO_PAGE) * self._layout.page_bytes
            size_bytes += (state_page != NO_PAGE) * self._layout.state_bytes
            if size_bytes >= _BATCH_BYTES or end == len(copy.keys):
                yield copy.keys[first:end], copy.pages[first:end], copy.state_pages[first:end]
                first, size_bytes = end, 0
