"""The prefix cache's index (SGLang's radix cache): which page holds the KV of which tokens."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from baton.core.step import NO_PAGE


class TreeNode:
    """One full page of tokens that follow those of its parent."""

    __slots__ = ("children", "digest", "hits", "holders", "is_stored", "key", "page", "parent", "state_page")

    def __init__(self, parent: "TreeNode | None", key: Any, page: int) -> None:
        self.parent = parent
        self.key = key
        self.page = page
        self.state_page = NO_PAGE
        self.children: dict[Hashable, TreeNode] = {}
        self.holders = 0
        # For the hierarchical cache: the page's key, its hit count, and whether a tier has it.
        self.digest = b""
        self.hits = 0
        self.is_stored = False

    def path(self) -> list["TreeNode"]:
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class PrefixTree:
    """A radix tree with one page per node, so no node is ever split.

    A holder holds a whole path from the root and releases it leaf first. A node therefore becomes idle after all of its
    children, and the least recently used idle node is always a leaf.
    """

    def __init__(self) -> None:
        self._root = TreeNode(None, None, -1)
        self._idle: OrderedDict[TreeNode, None] = OrderedDict()

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    def idle_nodes(self) -> Iterator[TreeNode]:
        """In the order of eviction."""
        return iter(self._idle)

    def match(self, keys: Iterable[Hashable]) -> list[TreeNode]:
        """The longest path that matches a prefix of `keys`."""
        path: list[TreeNode] = []
        children = self._root.children
        for key in keys:
            if (node := children.get(key)) is None:
                break
            path.append(node)
            children = node.children
        return path

    def extend(self, path: list[TreeNode], key: Hashable, page: int) -> None:
        """Lengthen a held path by `key`. The tree takes `page` unless it has one for that key already."""
        parent = path[-1] if path else self._root
        if (node := parent.children.get(key)) is None:
            node = parent.children[key] = TreeNode(parent, key, page)
        self.hold([node])
        path.append(node)

    def hold(self, path: Sequence[TreeNode]) -> None:
        for node in path:
            node.holders += 1
            self._idle.pop(node, None)

    def release(self, path: Sequence[TreeNode]) -> None:
        for node in reversed(path):
            node.holders -= 1
            if node.holders == 0:
                self._idle[node] = None

    def evict(self) -> TreeNode:
        """Drop the least recently used idle node."""
        node, _ = self._idle.popitem(last=False)
        assert node.parent is not None and not node.children
        del node.parent.children[node.key]
        node.parent = None
        return node

    def nodes(self) -> Iterator[TreeNode]:
        stack = list(self._root.children.values())
        while stack:
            node = stack.pop()
            stack.extend(node.children.values())
            yield node
