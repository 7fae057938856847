"""Who owns each page of the KV pool: the free list, the prefix tree or one lease."""

from array import array
from collections import Counter
from collections.abc import Hashable, Iterable

from baton.core.tree import Node, PrefixTree


class OwnershipError(Exception):
    """The books of the pool do not add up, which is a fault in Baton."""


class Lease:
    """One sequence's pages. Its request, its running steps and its transfers each hold it."""

    __slots__ = ("holders", "pages", "path")

    def __init__(self, path: list[Node]) -> None:
        self.path = path  # the tree's nodes for the leading full pages
        self.pages = array("i", [node.page for node in path])
        self.holders = 1

    def hold(self) -> "Lease":
        self.holders += 1
        return self

    def private_pages(self) -> list[int]:
        """Those that the tree has not taken: beyond the path, or computed when it had a copy."""
        copies = [page for page, node in zip(self.pages, self.path, strict=False) if page != node.page]
        return [*copies, *self.pages[len(self.path) :]]


class PagePool:
    def __init__(self, page_count: int, page_size: int, *, caching: bool = True) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self.caching = caching
        self._tree = PrefixTree()
        # A stack, so that memory which was touched before is used before memory which was not.
        self._free = array("i", reversed(range(page_count)))

    @property
    def cached_pages(self) -> int:
        """Pages that nothing holds, kept for their prefix until they are needed."""
        return self._tree.idle_pages

    @property
    def available_pages(self) -> int:
        return len(self._free) + self._tree.idle_pages

    def pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def match(self, namespace: Hashable, tokens: "array[int]", token_limit: int) -> list[Node]:
        """The cached pages that lie wholly within the first `token_limit` tokens."""
        return self._tree.match(self._key(namespace, tokens, index) for index in range(token_limit // self.page_size))

    def lease(self, prefix: list[Node], token_count: int, spare_pages: int) -> Lease | None:
        """Pages for `token_count` tokens that start with `prefix`, if that leaves `spare_pages`."""
        revived_pages = sum(node.holders == 0 for node in prefix)
        new_pages = self.pages_for(token_count) - len(prefix)
        if revived_pages + new_pages + spare_pages > self.available_pages:
            return None
        self._tree.hold(prefix)
        lease = Lease(prefix)
        self.grow(lease, token_count)
        return lease

    def grow(self, lease: Lease, token_count: int) -> bool:
        """Make the lease cover `token_count` tokens, or report that the pool cannot."""
        missing_pages = self.pages_for(token_count) - len(lease.pages)
        if missing_pages <= 0:
            return True
        if missing_pages > self.available_pages:
            return False
        for _ in range(missing_pages):
            lease.pages.append(self._free.pop() if self._free else self._tree.evict())
        return True

    def publish(self, lease: Lease, namespace: Hashable, tokens: "array[int]", computed_tokens: int) -> None:
        """Offer the lease's full, computed pages to other requests."""
        if self.caching:
            for index in range(len(lease.path), computed_tokens // self.page_size):
                self._tree.extend(lease.path, self._key(namespace, tokens, index), lease.pages[index])

    def release(self, lease: Lease) -> None:
        """Let go of one hold. The last one gives the pages back."""
        lease.holders -= 1
        if lease.holders == 0:
            self._free.extend(reversed(lease.private_pages()))
            self._tree.release(lease.path)

    def flush(self) -> None:
        """Forget every cached page that nothing holds."""
        while self._tree.idle_pages:
            self._free.append(self._tree.evict())

    def check(self, holds: Iterable[Lease]) -> None:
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
        private = [page for lease in leases for page in lease.private_pages()]
        if sorted([*self._free, *(node.page for node in nodes), *private]) != list(range(self.page_count)):
            raise OwnershipError("a page has no owner, or two")

    def _key(self, namespace: Hashable, tokens: "array[int]", index: int) -> Hashable:
        page_tokens = tokens[index * self.page_size : (index + 1) * self.page_size].tobytes()
        return page_tokens if index else (namespace, page_tokens)
