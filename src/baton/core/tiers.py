"""When the prefix tree's pages are copied to the tiers beyond the pool, and when they are brought back.

A page that is brought back becomes a node of the tree like any other, so its request is then admitted with an ordinary
cache hit. Whatever does not come, or not in time, is computed. Each copy holds its pages until it has ended.
"""

from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, islice, takewhile
from typing import Literal

from msgspec import Struct

from baton.core.keys import path_keys, sequence_keys
from baton.core.pages import Headroom, Lease, PagePool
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
    keys: abc.Sequence[bytes]


class PageCopy(Struct, frozen=True):
    """Consecutive pages of one sequence. The three lists are in step, with `NO_PAGE` for what is not to be copied."""

    ticket: int
    keys: abc.Sequence[bytes]
    pages: abc.Sequence[int]
    state_pages: abc.Sequence[int]


class Load(PageCopy, frozen=True):
    """Answered by `Tiers.on_loaded` once nothing writes the pages any more."""


class Save(PageCopy, frozen=True):
    """Write those that the tiers lack, and mark all as used. Answered by `Tiers.on_saved` once nothing reads them."""


TierEffect = Lookup | Load | Save


class _FetchStage(Enum):
    LOOKING = auto()
    FOUND = auto()  # until the pool has room
    FOLLOWING = auto()  # until another's load has brought the pages that they share
    LOADING = auto()


@dataclass(eq=False)
class _Fetch:
    sequence: Sequence
    keys: list[bytes]
    first_page: int  # of the look, and then of the load
    end_page: int = 0
    stage: _FetchStage = _FetchStage.LOOKING
    lease: Lease | None = None


class Tiers:
    def __init__(self, pool: PagePool, policy: WritePolicy | None) -> None:
        self.policy = policy  # None writes nothing
        self.effects: list[TierEffect] = []
        self._pool = pool
        self._tickets = count()
        self._awaited: dict[Sequence, _Fetch] = {}
        self._expected_pages: dict[Sequence, int] = {}  # that the tree had for a waiting generation
        self._fetches: dict[int, _Fetch] = {}  # with a look or a load under way, though it may be given up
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

    # Loading

    def on_queued(self, sequence: Sequence) -> None:
        if not sequence.awaits_peer:
            self._expected_pages[sequence] = self._look(sequence)

    def on_retracted(self, sequence: Sequence) -> None:
        self._expected_pages[sequence] = min(sequence.computed, sequence.reusable_tokens) // self._pool.page_size

    def looks_again(self, sequence: Sequence, cached_pages: int) -> bool:
        """Once, if the pool has dropped some of its prefix while it waited."""
        if cached_pages >= self._expected_pages.get(sequence, 0):
            return False
        del self._expected_pages[sequence]
        self._look(sequence)
        return sequence in self._awaited

    def forget(self, sequence: Sequence) -> None:
        """It has left the queue."""
        self._awaited.pop(sequence, None)
        self._expected_pages.pop(sequence, None)

    def is_awaited(self, ticket: int) -> bool:
        fetch = self._fetches[ticket]
        return self._awaited.get(fetch.sequence) is fetch

    def on_found(self, ticket: int, has_page: abc.Sequence[bool], has_state: abc.Sequence[bool]) -> None:
        fetch = self._fetches.pop(ticket)
        found_pages = len(list(takewhile(bool, has_page)))
        fetch.stage, fetch.end_page = _FetchStage.FOUND, fetch.first_page + found_pages
        if states := self._pool.states:
            fetch.end_page = states.shape.resumable([True] * fetch.first_page + list(has_state[:found_pages]), None)
        if not fetch.end_page:
            self._let_go(fetch)

    def start_loads(self, waiting: Iterable[Sequence], headroom: Headroom) -> None:
        """For as many of the queue's first as the pool has room for, so that one's pages push out no earlier one's."""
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

    def is_fetching(self, sequence: Sequence) -> bool:
        """Whether later generations should go ahead of this one meanwhile."""
        return (fetch := self._awaited.get(sequence)) is not None and fetch.stage is not _FetchStage.FOUND

    def awaits_room(self, sequence: Sequence) -> bool:
        return sequence in self._awaited

    def give_up(self, ticket: int, good_pages: int) -> None:
        """Let a load's request go on with the pages that have come. The load goes on holding its own."""
        fetch = self._fetches[ticket]
        if fetch.lease and good_pages:
            sequence, end_page = fetch.sequence, fetch.first_page + good_pages
            end = end_page * self._pool.page_size
            self._pool.publish(fetch.lease, sequence.request.namespace, sequence.tokens, end)
            for node in fetch.lease.path[fetch.first_page : end_page]:
                node.is_stored = True
            if sequence in self._expected_pages:
                self._expected_pages[sequence] = end_page
        self._let_go(fetch)

    def on_loaded(self, ticket: int, good_pages: int) -> None:
        """`good_pages` counts those before the first that is missing or damaged."""
        self.give_up(ticket, good_pages)
        lease = self._fetches.pop(ticket).lease
        assert lease is not None
        self._pool.release(lease)

    # Saving

    def on_admitted(self, sequence: Sequence, lease: Lease) -> None:
        self.forget(sequence)
        if self.policy == "write_through_selective" and not sequence.retractions:
            for node in lease.path:
                node.hits += 1

    def on_published(self, lease: Lease, earlier_pages: int) -> None:
        """A store's own books cost as much for one page as for many, so they go in runs. `on_leaving` has the rest."""
        first, end = (pages - pages % _PAGES_PER_WRITE for pages in (earlier_pages, len(lease.path)))
        if self.policy == "write_through" and any(not node.is_stored for node in lease.path[first:end]):
            self._save(lease.path[:end], range(first, end), first_page=first)

    def on_leaving(self, lease: Lease) -> None:
        """The whole path goes, so that a tier that has dropped a part gets it again, and knows it is in use."""
        if self.policy is None:
            return
        path = lease.path
        due = len(list(takewhile(self._is_due, path)))
        # State pages have a small pool of their own, and would be gone by the time that their pages are written back.
        end_page = len(path) if self.policy == "write_back" else due
        states = self._pool.states.worth_keeping(lease.state, path[:end_page]) if self._pool.states else []
        if due or states:
            self._save(path[: end_page if states else due], range(due), states)

    def has_written_back(self, new_pages: int) -> bool:
        """Whether so many pages can be had without losing any. If not, those that would be lost are being saved."""
        if self.policy != "write_back":
            return True
        doomed = list(islice(self._pool.eviction_order(), max(new_pages - self._pool.free_pages, 0)))
        for node in doomed:
            if not node.is_stored:
                self._save_path_to(node)
        return not any(map(self._pool.is_pinned, doomed))

    def write_everything_back(self) -> None:
        """Before the worker stops, or takes a role in which it writes nothing."""
        if self.policy == "write_back":
            for node in self._pool.nodes():
                if not node.children:
                    self._save_path_to(node)

    def on_saved(self, ticket: int, is_whole: bool = True) -> None:
        nodes, state = self._saves.pop(ticket)
        if not is_whole and self.policy != "write_back":  # there, requests would wait for a second try
            for node in nodes:
                node.is_stored = False
        self._pool.unpin(nodes)
        if self._pool.states:
            self._pool.states.release(state)

    def _look(self, sequence: Sequence) -> int:
        """Ask for the pages that the tree lacks, and say how many it has."""
        pool, namespace, limit = self._pool, sequence.request.namespace, sequence.reusable_tokens
        cached_pages = len(pool.match(namespace, sequence.tokens, limit, None).path)
        if cached_pages < (page_count := limit // pool.page_size):
            keys = sequence_keys(namespace, sequence.tokens, pool.page_size, page_count)
            self._awaited[sequence] = fetch = _Fetch(sequence, keys, cached_pages)
            self.effects.append(Lookup(self._start(fetch), keys[cached_pages:]))
        return cached_pages

    def _let_go(self, fetch: _Fetch) -> None:
        if self._awaited.get(fetch.sequence) is fetch:
            del self._awaited[fetch.sequence]

    def _save_path_to(self, node: TreeNode) -> None:
        """All of it: a tier may have dropped a page that it was once given, and the rest could not be found."""
        self._save(path := node.path(), range(len(path)))

    def _is_due(self, node: TreeNode) -> bool:
        return self.policy == "write_through" or node.is_stored or node.hits >= _HITS_TO_BE_WRITTEN

    def _save(
        self, path: list[TreeNode], indices: Iterable[int], states: abc.Sequence[int] = (), first_page: int = 0
    ) -> None:
        pages, state_pages, nodes, state = [NO_PAGE] * len(path), [NO_PAGE] * len(path), [], StatePages()
        for index in indices:
            nodes.append(node := path[index])
            pages[index], node.is_stored = node.page, True
        for index in states:
            state_pages[index] = path[index].state_page
        self._pool.pin(nodes)
        if self._pool.states:
            self._pool.states.adopt(state, [path[index] for index in states], 0)
        self._saves[ticket := next(self._tickets)] = nodes, state
        self.effects.append(Save(ticket, path_keys(path)[first_page:], pages[first_page:], state_pages[first_page:]))

    def _start_load(self, fetch: _Fetch, headroom: Headroom) -> bool:
        """False if the pool has no room for it yet."""
        pool, sequence = self._pool, fetch.sequence
        namespace, tokens, end = sequence.request.namespace, sequence.tokens, fetch.end_page * pool.page_size
        if len(pool.match(namespace, tokens, sequence.reusable_tokens, None).path) >= fetch.end_page:
            self._let_go(fetch)  # the tree has got there meanwhile
            return True
        prefix = pool.match(namespace, tokens, end, end)
        first, end_page = len(prefix.path), fetch.end_page
        loads = (other for other in self._awaited.values() if other.lease and first < other.end_page)
        if any(other.keys[first] == fetch.keys[first] for other in loads):
            fetch.stage = _FetchStage.FOLLOWING
            return True
        fetch.stage = _FetchStage.FOUND
        if pool.states:
            headroom = headroom._replace(state_pages=headroom.state_pages + pool.states.shape.most_pages(end, 1))
        if not self.has_written_back(pool.pages_for(len(tokens)) - first):
            return False
        if (lease := pool.lease(prefix, len(tokens), end, headroom)) is None:
            return False
        fetch.stage, fetch.first_page, fetch.lease = _FetchStage.LOADING, first, lease
        state_pages = [*lease.state.pages[first:end_page], *[NO_PAGE] * end_page][: end_page - first]
        self.effects.append(
            Load(self._start(fetch), fetch.keys[first:end_page], lease.pages[first:end_page], state_pages)
        )
        return True

    def _start(self, fetch: _Fetch) -> int:
        self._fetches[ticket := next(self._tickets)] = fetch
        return ticket
