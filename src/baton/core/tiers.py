"""The hierarchical cache's policy: when pages are saved to host memory or storage, and when they are loaded back.

A loaded page becomes an ordinary node of the prefix tree, so its request is then admitted with an ordinary cache hit.
Whatever is missing or late is recomputed. Each copy holds its pages until it has ended. The copies themselves are
effects, which the engine carries out.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, islice, takewhile
from typing import Literal

from msgspec import Struct

from baton.core.keys import all_images_keys, path_keys, sequence_keys
from baton.core.pages import Headroom, Lease, PagePool, Prefix
from baton.core.queue import Objection
from baton.core.sequence import Sequence
from baton.core.state_pages import StatePages
from baton.core.step import NO_PAGE
from baton.core.tree import TreeNode

WritePolicy = Literal["write_through", "write_through_selective", "write_back"]

_HITS_TO_BE_WRITTEN = 2
_PAGES_PER_WRITE = 16


class Lookup(Struct, frozen=True):
    """Which of these pages, and of their state pages, do the tiers have? Answered by `Tiers.on_found`."""

    ticket: int
    keys: list[bytes]


class PageCopy(Struct, frozen=True):
    """Consecutive pages of one sequence. The three lists are parallel, with `NO_PAGE` for what is not to be copied."""

    ticket: int
    keys: list[bytes]
    pages: list[int]
    state_pages: list[int]


class Load(PageCopy, frozen=True):
    """Answered by `Tiers.on_loaded` once nothing writes the pages any more."""


class Save(PageCopy, frozen=True):
    """Write those that the tiers lack, and mark all as used. Answered by `Tiers.on_saved` once nothing reads them."""


TierEffect = Lookup | Load | Save


class _FetchStage(Enum):
    LOOKING_UP = auto()
    FOUND = auto()  # until the pool has room
    FOLLOWING = auto()  # until another sequence's load has brought the prefix that they share
    LOADING = auto()


@dataclass(eq=False)
class _Fetch:
    sequence: Sequence
    keys: list[bytes]
    first_page: int  # of the lookup, and then of the load
    end_page: int = 0
    stage: _FetchStage = _FetchStage.LOOKING_UP
    lease: Lease | None = None
    first_find: tuple[int, list[bytes]] | None = None  # its end page and keys, if other keys are being tried


class Tiers:
    def __init__(self, pool: PagePool, policy: WritePolicy | None) -> None:
        self.policy = policy  # None writes nothing
        self.effects: list[TierEffect] = []
        self._pool = pool
        self._tickets = count()
        self._awaited: dict[Sequence, _Fetch] = {}
        self._expected_pages: dict[Sequence, int] = {}  # how many pages of each waiting sequence the tree had
        self._fetches: dict[int, _Fetch] = {}  # by ticket: lookups and loads in flight, even abandoned ones
        self._saves: dict[int, tuple[list[TreeNode], StatePages]] = {}

    @property
    def copies(self) -> int:
        return len(self._fetches) + len(self._saves)

    @property
    def holds_pages(self) -> bool:
        return bool(self._saves) or any(self.holds())

    def holds(self) -> Iterator[Lease]:
        return (fetch.lease for fetch in self._fetches.values() if fetch.lease)

    def saving(self) -> Iterable[tuple[list[TreeNode], StatePages]]:
        return self._saves.values()

    # Admission

    def check(self, sequence: Sequence) -> Objection | None:
        """Later sequences go ahead while its pages are fetched, but not while the fetch waits for room in the pool."""
        if (fetch := self._awaited.get(sequence)) is None:
            return None
        return "stop" if fetch.stage is _FetchStage.FOUND else "skip"

    def check_prefix(self, sequence: Sequence, prefix: Prefix) -> Objection | None:
        cached_pages = len(prefix.path)
        if cached_pages < self._expected_pages.get(sequence, 0):
            # The pool evicted part of its prefix while it waited. It is looked up again, but only once.
            del self._expected_pages[sequence]
            self._look_up(sequence)
            if sequence in self._awaited:
                return "skip"
        return None if self.write_back(self._pool.pages_for(len(sequence.tokens)) - cached_pages) else "stop"

    def on_admitted(self, sequence: Sequence) -> None:
        assert sequence.lease is not None
        self.forget(sequence)
        if self.policy == "write_through_selective" and not sequence.retractions:
            for node in sequence.lease.path:
                node.hits += 1

    # Loading

    def on_queued(self, sequence: Sequence) -> None:
        if not sequence.awaits_peer:
            self._expected_pages[sequence] = self._look_up(sequence)

    def on_retracted(self, sequence: Sequence) -> None:
        self._expected_pages[sequence] = min(sequence.computed, sequence.reusable_tokens) // self._pool.page_size

    def forget(self, sequence: Sequence) -> None:
        """Drop what is kept for a sequence that has left the waiting queue."""
        self._awaited.pop(sequence, None)
        self._expected_pages.pop(sequence, None)

    def is_awaited(self, ticket: int) -> bool:
        fetch = self._fetches[ticket]
        return self._awaited.get(fetch.sequence) is fetch

    def on_found(self, ticket: int, has_page: Iterable[bool], has_state_page: Iterable[bool]) -> None:
        fetch = self._fetches.pop(ticket)
        found_pages = len(list(takewhile(bool, has_page)))
        fetch.stage, fetch.end_page = _FetchStage.FOUND, fetch.first_page + found_pages
        if states := self._pool.states:
            from_root = [True] * fetch.first_page + list(islice(has_state_page, found_pages))
            fetch.end_page = states.shape.resumable(from_root, None)
        content, page_count = fetch.sequence.content, len(fetch.keys)
        if fetch.first_find:
            fetch.end_page, fetch.keys = max(fetch.first_find, (fetch.end_page, fetch.keys), key=lambda find: find[0])
        elif content.images and fetch.end_page < page_count and self._awaited.get(fetch.sequence) is fetch:
            fetch.stage, fetch.first_find = _FetchStage.LOOKING_UP, (fetch.end_page, fetch.keys)
            fetch.keys = all_images_keys(content, self._pool.page_size, page_count)
            self.effects.append(Lookup(self._register(fetch), fetch.keys[fetch.first_page :]))
            return
        if not fetch.end_page:
            self._stop_awaiting(fetch)

    def start_loads(self, waiting: Iterable[Sequence], headroom: Headroom) -> None:
        """Prefetch in queue order while the pool has room, so that no load evicts an earlier sequence's pages."""
        pool = self._pool
        due = sum(fetch.stage in (_FetchStage.FOUND, _FetchStage.FOLLOWING) for fetch in self._awaited.values())
        for sequence in waiting:
            if not due or headroom.pages > pool.available_pages:
                return
            fetch = self._awaited.get(sequence)
            if fetch and fetch.stage in (_FetchStage.FOUND, _FetchStage.FOLLOWING):
                due -= 1
                if not self._start_load(fetch, headroom):
                    return
            if not (fetch and fetch.lease):
                headroom = headroom._replace(pages=headroom.pages + pool.pages_for(len(sequence.tokens)))

    def give_up(self, ticket: int, good_pages: int) -> None:
        """Stop waiting, and let the request go on with the pages loaded so far. The load keeps its lease."""
        fetch = self._fetches[ticket]
        if fetch.lease and good_pages:
            sequence, end_page = fetch.sequence, fetch.first_page + good_pages
            end = end_page * self._pool.page_size
            self._pool.publish(fetch.lease, sequence.content, end)
            for node in fetch.lease.path[fetch.first_page : end_page]:
                node.is_stored = True
            if sequence in self._expected_pages:
                self._expected_pages[sequence] = end_page
        self._stop_awaiting(fetch)

    def on_loaded(self, ticket: int, good_pages: int) -> None:
        """`good_pages` counts those before the first that is missing or damaged."""
        self.give_up(ticket, good_pages)
        lease = self._fetches.pop(ticket).lease
        assert lease is not None
        self._pool.release(lease)

    # Saving

    def on_published(self, lease: Lease, earlier_pages: int) -> None:
        """Write through in batches, since a store's overhead is per call. `on_leaving` saves the remainder."""
        first, end = (pages - pages % _PAGES_PER_WRITE for pages in (earlier_pages, len(lease.path)))
        if self.policy == "write_through" and any(not node.is_stored for node in lease.path[first:end]):
            self._save(lease.path[:end], range(first, end), first_page=first)

    def on_leaving(self, lease: Lease) -> None:
        """Save the whole path, so that a tier regains any page that it has evicted and marks the rest as used."""
        if self.policy is None:
            return
        path = lease.path
        due = len(list(takewhile(self._is_due, path)))
        # State pages have a small pool of their own, and would be gone by the time that their pages are written back.
        end_page = len(path) if self.policy == "write_back" else due
        state_indices = self._pool.states.indices_to_save(lease.state, path[:end_page]) if self._pool.states else []
        if due or state_indices:
            self._save(path[: end_page if state_indices else due], range(due), state_indices)

    def write_back(self, new_pages: int) -> bool:
        """Start saving the pages that allocating `new_pages` would evict. Returns whether all are saved already."""
        if self.policy != "write_back":
            return True
        victims = list(islice(self._pool.eviction_order(), max(new_pages - self._pool.free_pages, 0)))
        for node in victims:
            if not node.is_stored:
                self._save_path_to(node)
        return not any(map(self._pool.is_pinned, victims))

    def write_everything_back(self) -> None:
        """Call this before the worker stops, or takes a role in which it saves nothing."""
        if self.policy == "write_back":
            for node in self._pool.nodes():
                if not node.children:
                    self._save_path_to(node)

    def on_saved(self, ticket: int, is_whole: bool = True) -> None:
        nodes, state = self._saves.pop(ticket)
        if not is_whole and self.policy != "write_back":  # under write_back, a retry would delay admission
            for node in nodes:
                node.is_stored = False
        self._pool.unpin(nodes)
        if self._pool.states:
            self._pool.states.release(state)

    def _look_up(self, sequence: Sequence) -> int:
        """Look up the pages that the tree lacks. Returns how many it has."""
        pool, limit = self._pool, sequence.reusable_tokens
        cached_pages = len(pool.match(sequence.content, limit, None).path)
        if cached_pages < (page_count := limit // pool.page_size):
            keys = sequence_keys(sequence.content, pool.page_size, page_count)
            self._awaited[sequence] = fetch = _Fetch(sequence, keys, cached_pages)
            self.effects.append(Lookup(self._register(fetch), keys[cached_pages:]))
        return cached_pages

    def _stop_awaiting(self, fetch: _Fetch) -> None:
        if self._awaited.get(fetch.sequence) is fetch:
            del self._awaited[fetch.sequence]

    def _save_path_to(self, node: TreeNode) -> None:
        """Save its ancestors too: a tier may have evicted one, and pages after a gap are never found."""
        self._save(path := node.path(), range(len(path)))

    def _is_due(self, node: TreeNode) -> bool:
        return self.policy == "write_through" or node.is_stored or node.hits >= _HITS_TO_BE_WRITTEN

    def _save(
        self, path: list[TreeNode], indices: Iterable[int], state_indices: Collection[int] = (), first_page: int = 0
    ) -> None:
        pages, state_pages, nodes, state = [NO_PAGE] * len(path), [NO_PAGE] * len(path), [], StatePages()
        for index in indices:
            nodes.append(node := path[index])
            pages[index], node.is_stored = node.page, True
        for index in state_indices:
            state_pages[index] = path[index].state_page
        self._pool.pin(nodes)
        if self._pool.states:
            self._pool.states.adopt(state, [path[index] for index in state_indices], 0)
        self._saves[ticket := next(self._tickets)] = nodes, state
        self.effects.append(Save(ticket, path_keys(path)[first_page:], pages[first_page:], state_pages[first_page:]))

    def _start_load(self, fetch: _Fetch, headroom: Headroom) -> bool:
        """False if the pool has no room for it yet."""
        pool, sequence = self._pool, fetch.sequence
        content, tokens, end = sequence.content, sequence.tokens, fetch.end_page * pool.page_size
        if len(pool.match(content, sequence.reusable_tokens, None).path) >= fetch.end_page:
            self._stop_awaiting(fetch)  # the tree has gained these pages meanwhile
            return True
        prefix = pool.match(content, end, end)
        first, end_page = len(prefix.path), fetch.end_page
        loads = (other for other in self._awaited.values() if other.lease and first < other.end_page)
        if any(other.keys[first] == fetch.keys[first] for other in loads):
            fetch.stage = _FetchStage.FOLLOWING
            return True
        fetch.stage = _FetchStage.FOUND
        if pool.states:
            headroom = headroom._replace(state_pages=headroom.state_pages + pool.states.shape.most_pages(end, 1))
        if not self.write_back(pool.pages_for(len(tokens)) - first):
            return False
        if (lease := pool.lease(prefix, len(tokens), end, headroom)) is None:
            return False
        fetch.stage, fetch.first_page, fetch.lease = _FetchStage.LOADING, first, lease
        state_pages = [*lease.state.pages[first:end_page], *[NO_PAGE] * end_page][: end_page - first]
        self.effects.append(
            Load(self._register(fetch), fetch.keys[first:end_page], list(lease.pages[first:end_page]), state_pages)
        )
        return True

    def _register(self, fetch: _Fetch) -> int:
        self._fetches[ticket := next(self._tickets)] = fetch
        return ticket
