"""The paged KV cache's allocator. Each page belongs to the free list, the prefix tree or one lease."""

from array import array
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from baton.core.keys import PrefixContent
from baton.core.state_pages import StatePages, StatePool
from baton.core.step import NO_PAGE
from baton.core.tree import PrefixTree, TreeNode

# A chat template may end a prompt with this many tokens, such as "<think>", that the next turn leaves out.
_TEMPLATE_END_TOKENS = 8


class OwnershipError(Exception):
    """The pool's reference counts are inconsistent, which is a bug in Baton."""


class Prefix(NamedTuple):
    """A sequence's prefix cache hit."""

    path: list[TreeNode]  # as far as it can be resumed
    known_pages: int  # the whole match, which is longer than `path` if state pages are missing


class Headroom(NamedTuple):
    """What must stay available after a lease is made."""

    pages: int = 0
    state_pages: int = 0


class Lease:
    """One sequence's page table, reference counted. Its request, steps in flight and transfers each hold it."""

    __slots__ = ("holders", "pages", "path", "state")

    def __init__(self, path: list[TreeNode]) -> None:
        self.path = path  # the tree's nodes for the leading full pages
        self.pages = array("i", [node.page for node in path])
        self.state = StatePages()
        self.holders = 1

    def hold(self) -> "Lease":
        self.holders += 1
        return self

    def private_pages(self) -> list[int]:
        """The pages that the tree does not own: those beyond the path, and duplicates of cached ones."""
        copies = [page for page, node in zip(self.pages, self.path, strict=False) if page != node.page]
        return [*copies, *self.pages[len(self.path) :]]


class PagePool:
    def __init__(
        self, page_count: int, page_size: int, *, caching: bool = True, states: StatePool | None = None
    ) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self.caching = caching
        self.states = states
        self._tree = PrefixTree()
        # A stack, so that memory which was touched before is used before memory which was not.
        self._free = array("i", reversed(range(page_count)))
        self._pins = Counter[TreeNode]()  # nodes being saved; one may be evicted, but its page is not reused

    @property
    def cached_pages(self) -> int:
        """Pages that nothing holds, kept for their prefix until they are needed."""
        return self._tree.idle_pages

    @property
    def available_pages(self) -> int:
        pinned_pages = sum(node.holders == 0 and node.parent is not None for node in self._pins) if self._pins else 0
        return len(self._free) + self._tree.idle_pages - pinned_pages

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def used_state_pages(self) -> int:
        return self.states.page_count - self.states.available_pages if self.states else 0

    def pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def state_span(self, first_page: int, token_count: int) -> range:
        """Which state pages, from `first_page` on, a sequence needs in order to go on after `token_count` tokens."""
        if not self.states:
            return range(0)
        return range(max(first_page, self.states.shape.first_needed(token_count)), self.pages_for(token_count))

    def match(self, content: PrefixContent, token_limit: int, resume_at: int | None) -> Prefix:
        """The cached pages that lie wholly within the first `token_limit` tokens.

        `resume_at` is where computing will start, if the pages between the prefix and there are to come from a peer.
        """
        path = self._tree.match(self._key(content, index) for index in range(token_limit // self.page_size))
        if self.states is None:
            return Prefix(path, len(path))
        resumable_pages = self.states.shape.resumable((node.state_page != NO_PAGE for node in path), resume_at)
        return Prefix(path[:resumable_pages], len(path))

    def lease(self, prefix: Prefix, token_count: int, resume_at: int | None, headroom: Headroom) -> Lease | None:
        """Allocate pages for `token_count` tokens that start with `prefix`. None if that would not leave `headroom`.

        State pages are allocated later, step by step, so `headroom` must count this sequence's too.
        """
        path, states = prefix.path, self.states
        revived_pages = sum(node.holders == 0 and node not in self._pins for node in path)
        if revived_pages + self.pages_for(token_count) - len(path) + headroom.pages > self.available_pages:
            return None
        lease = Lease(path)
        if states:
            first_state = states.shape.first_needed(resume_at or len(path) * self.page_size)
            if headroom.state_pages - states.in_use(path[first_state:]) > states.available_pages:
                return None
            if self.caching:  # keep state at its cache hit, where it leaves the tree, and at its prompt's end
                ends = (max(token_count - dropped, 0) // self.page_size for dropped in (1, _TEMPLATE_END_TOKENS))
                lease.state.resume_points = (len(path), prefix.known_pages, *ends)
            states.adopt(lease.state, path, first_state)
            if resume_at and (span := self.state_span(len(path), resume_at)):
                states.cover(lease.state, span.start * self.page_size, resume_at)
        self._tree.hold(path)
        self.grow(lease, token_count)
        return lease

    def prepare(self, lease: Lease, start: int, end: int) -> bool:
        """Give the lease all that a step over the tokens at [start, end) writes, or report that the pool cannot."""
        return self.grow(lease, end) and (self.states is None or self.states.cover(lease.state, start, end))

    def draft_room(self, wanted: int) -> int:
        """How many of that many drafts there are pages for, if each needs one for its recurrent state."""
        return min(wanted, self.states.spare_pages) if self.states and self.states.shape.is_recurrent else wanted

    def prepare_drafts(self, lease: Lease, start: int, count: int) -> bool:
        """As `prepare`, for draft tokens from position `start`. `rewind` must follow, unless it fails."""
        if not count:
            return True
        if self.grow(lease, start + count) and (not self.states or self.states.cover_drafts(lease.state, start, count)):
            return True
        self.rewind(lease, start, 0)
        return False

    def rewind(self, lease: Lease, start: int, accepted: int) -> None:
        """Gives back what the rejected drafts took. Their KV is overwritten before its page is full and published."""
        while len(lease.pages) > self.pages_for(start + accepted):
            self._free.append(lease.pages.pop())
        if self.states:
            self.states.rewind(lease.state, start, accepted)

    def grow(self, lease: Lease, token_count: int) -> bool:
        """Make the lease cover `token_count` tokens, or report that the pool cannot."""
        missing_pages = self.pages_for(token_count) - len(lease.pages)
        if missing_pages <= 0:
            return True
        if missing_pages > self.available_pages:
            return False
        for _ in range(missing_pages):
            while not self._free:
                self._evict()
            lease.pages.append(self._free.pop())
        return True

    def publish(self, lease: Lease, content: PrefixContent, computed_tokens: int) -> None:
        """Offer the lease's full, computed pages to other requests, and release the state pages that it has passed."""
        full_pages = computed_tokens // self.page_size
        if self.caching:
            for index in range(len(lease.path), full_pages):
                self._tree.extend(lease.path, self._key(content, index), lease.pages[index])
                if self.states and index >= lease.state.first:
                    self.states.publish(lease.path[index], lease.state.pages[index])
        if self.states:  # the sequence may end at any token, and a next turn resumes at the last page boundary
            self.states.release_before(lease.state, full_pages * self.page_size if self.caching else computed_tokens)

    def release(self, lease: Lease) -> None:
        """Drop one reference. The last one gives the pages back."""
        lease.holders -= 1
        if lease.holders == 0:
            self._free.extend(reversed(lease.private_pages()))
            self._tree.release(lease.path)
            if self.states:
                self.states.release(lease.state)

    def nodes(self) -> Iterator[TreeNode]:
        return self._tree.nodes()

    def eviction_order(self) -> Iterator[TreeNode]:
        return self._tree.idle_nodes()

    def pin(self, nodes: Iterable[TreeNode]) -> None:
        """Keep these nodes' pages from being reused. Unlike a hold, it does not count as a use."""
        self._pins.update(nodes)

    def is_pinned(self, node: TreeNode) -> bool:
        return node in self._pins

    def unpin(self, nodes: Iterable[TreeNode]) -> None:
        for node in nodes:
            self._pins[node] -= 1
            if not self._pins[node]:
                del self._pins[node]
                if node.parent is None:
                    self._free.append(node.page)

    def flush(self) -> None:
        """Forget every cached page that nothing holds."""
        while self._tree.idle_pages:
            self._evict()

    def check(self, holds: Iterable[Lease], saves: Collection[tuple[list[TreeNode], StatePages]] = ()) -> None:
        """Prove that each page has one owner, given every hold that exists. Costs a walk of the pool."""
        leases = Counter(holds)
        if any(lease.holders != count for lease, count in leases.items()):
            raise OwnershipError("a lease's count differs from its holders")
        nodes = list(self._tree.nodes())
        node_holds = Counter(node for lease in leases for node in lease.path)
        if any(node.holders != node_holds[node] for node in nodes) or not node_holds.keys() <= set(nodes):
            raise OwnershipError("a cached page's count differs from its holders")
        if sum(node.holders == 0 for node in nodes) != self._tree.idle_pages:
            raise OwnershipError("the eviction order is not the set of idle pages")
        if self._pins != Counter(node for pinned, _ in saves for node in pinned):
            raise OwnershipError("a page's pins differ from the copies that read it")
        private = [page for lease in leases for page in lease.private_pages()]
        private += [node.page for node in self._pins if node.parent is None]
        states = [*(lease.state for lease in leases), *(state for _, state in saves)]
        if sorted([*self._free, *(node.page for node in nodes), *private]) != list(range(self.page_count)):
            raise OwnershipError("a page has no owner, or two")
        if self.states and not self.states.is_consistent(states, nodes):
            raise OwnershipError("a state page's count differs from its holders")

    def _evict(self) -> None:
        node = self._tree.evict()
        if self.states:
            self.states.drop(node)
        if node not in self._pins:
            self._free.append(node.page)

    def _key(self, content: PrefixContent, index: int) -> Hashable:
        page = content.page(index, self.page_size)
        return page if index else (content.namespace, page)
