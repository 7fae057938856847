"""State pages: the KV of sliding-window layers and the state of recurrent (linear attention) layers.

Such layers need only the end of a sequence. A sequence has a slot for one state page beside each of its KV pages. It
fills the slots near its end, and releases them as it advances. A full state page is attached to its KV page's node in
the prefix tree, but is evicted separately. So a cached prefix can be resumed only where the state pages just before
that point are still cached.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from baton.core.step import NO_PAGE
from baton.core.tree import TreeNode


class StateShape(NamedTuple):
    page_size: int
    reach_tokens: int  # a token reads the state pages of this many tokens before it
    is_recurrent: bool  # if so, a step need only write the state page of its last token

    def first_needed(self, position: int) -> int:
        return max(position - self.reach_tokens, 0) // self.page_size

    def most_pages(self, token_count: int, step_tokens: int) -> int:
        """The most that a sequence holds during a step: those needed at its last page boundary, and all after it."""
        after_edge = self._pages_for(self.page_size - 1 + step_tokens)
        held = self._pages_for(self.reach_tokens) + (min(after_edge, 2) if self.is_recurrent else after_edge)
        return min(held, self._pages_for(token_count))

    def resumable(self, has_state_page: Iterable[bool], position: int | None) -> int:
        """The longest prefix, in pages, with the state pages needed to resume at `position`, or else at its end."""
        best = gap_end = 0
        for count, is_there in enumerate(has_state_page, 1):
            if not is_there:
                gap_end = count
            if gap_end <= self.first_needed(position or count * self.page_size):
                best = count
        return best

    def longest_step(self, page_count: int) -> int:
        """The most tokens that a step may have, at any position, for a sliding window to fit `page_count` pages."""
        return (page_count - self._pages_for(self.reach_tokens) - 1) * self.page_size + 1

    def _pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)


class StatePages:
    """One sequence's state pages."""

    __slots__ = ("draft_pages", "first", "held", "pages", "resume_points")

    def __init__(self) -> None:
        self.pages = array("i")  # parallel to the sequence's KV pages
        self.first = 0  # those before this index have been released
        self.held = 0
        self.draft_pages: list[int] = []  # for the recurrent state after each draft token; not counted in `held`
        self.resume_points: Sequence[int] = ()  # prefix lengths, in pages, that another request is likely to hit


class StatePool:
    def __init__(self, shape: StateShape, page_count: int) -> None:
        self.shape = shape
        self.page_count = page_count
        self._free = array("i", reversed(range(page_count)))
        self._holders = array("i", [0]) * page_count
        self._nodes: dict[int, TreeNode] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def cached_pages(self) -> int:
        return len(self._idle)

    @property
    def available_pages(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def spare_pages(self) -> int:
        """What drafts may take. A cached state is worth a whole prefill, so half of the pool may stay cached."""
        return len(self._free) + max(len(self._idle) - self.page_count // 2, 0)

    def in_use(self, nodes: Sequence[TreeNode]) -> int:
        return sum(self._holders[node.state_page] > 0 for node in nodes)

    def adopt(self, owned: StatePages, path: Sequence[TreeNode], first: int) -> None:
        """Initialize `owned` with the cached state pages of `path[first:]`."""
        owned.first, owned.held = first, len(path[first:])
        owned.pages = array("i", [NO_PAGE]) * min(first, len(path))
        for node in path[first:]:
            self._holders[node.state_page] += 1
            self._idle.pop(node.state_page, None)
            owned.pages.append(node.state_page)

    def cover(self, owned: StatePages, start: int, end: int) -> bool:
        """Allocate the state pages that the tokens at [start, end) write. False if the pool has too few."""
        first, last = start // self.shape.page_size, (end - 1) // self.shape.page_size
        owned.pages.extend([NO_PAGE] * (last + 1 - len(owned.pages)))
        written = range(last if self.shape.is_recurrent else first, last + 1)
        missing = [index for index in written if owned.pages[index] == NO_PAGE]
        if len(missing) > self.available_pages:
            return False
        snapshots = [point - 1 for point in owned.resume_points if first < point <= last]
        for index in missing + snapshots:
            if owned.pages[index] == NO_PAGE and self.available_pages:
                owned.pages[index] = self._take()
                owned.held += 1
        return True

    def cover_drafts(self, owned: StatePages, start: int, count: int) -> bool:
        """As `cover`, for draft tokens. A recurrent state cannot be rewound, so each draft gets a page for its own."""
        if not self.shape.is_recurrent:
            return self.cover(owned, start, start + count)
        if count > self.available_pages:
            return False
        owned.pages.extend([NO_PAGE] * ((start + count - 1) // self.shape.page_size + 1 - len(owned.pages)))
        owned.draft_pages = [self._take() for _ in range(count)]
        return True

    def rewind(self, owned: StatePages, start: int, accepted: int) -> None:
        """Keeps the state of the first `accepted` drafts from position `start`, and frees that of the rest."""
        for position, page in enumerate(owned.draft_pages[:accepted], start):
            index = position // self.shape.page_size
            owned.held += 1 - self._free_private(owned.pages[index])
            owned.pages[index] = page
        for page in owned.draft_pages[accepted:]:
            self._free_private(page)
        owned.draft_pages = []
        while len(owned.pages) > max((start + accepted - 1) // self.shape.page_size + 1, owned.first):
            owned.held -= self._free_private(owned.pages.pop())

    def publish(self, node: TreeNode, page: int) -> None:
        if page != NO_PAGE and node.state_page == NO_PAGE:
            node.state_page, self._nodes[page] = page, node

    def release_before(self, owned: StatePages, position: int) -> None:
        """Release the state pages that a token at `position` does not need."""
        while owned.first < self.shape.first_needed(position):
            page = self._release_first(owned)
            if page not in self._idle or any(
                owned.first - 1 in self._needed_at(point) for point in owned.resume_points
            ):
                continue
            if self._is_likely_branch_point(owned.first - 1, max(owned.resume_points)):
                self._idle.move_to_end(page, last=False)  # evict it first, so that a long prompt cannot flush the rest
            else:
                self.drop(self._nodes[page])

    def release(self, owned: StatePages) -> None:
        while owned.draft_pages:
            self._free_private(owned.draft_pages.pop())
        while owned.held:
            self._release_first(owned)

    def drop(self, node: TreeNode) -> None:
        """Detach the node's state page, if it has one. The page becomes free unless a copy still holds it."""
        if (page := node.state_page) != NO_PAGE:
            del self._nodes[page]
            node.state_page = NO_PAGE
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def indices_to_save(self, owned: StatePages, path: Sequence[TreeNode]) -> list[int]:
        """The indices in `path` of the state pages needed to resume at its end, or at one of the resume points."""
        points = [point for point in (*owned.resume_points, len(path)) if point <= len(path)]
        needed = {index for point in points for index in self._needed_at(point)}
        return sorted(index for index in needed if path[index].state_page != NO_PAGE)

    def is_consistent(self, owners: Iterable[StatePages], nodes: Iterable[TreeNode]) -> bool:
        """Whether each page is free, cached or held by exactly these owners."""
        held = Counter(page for owned in owners for page in (*owned.pages, *owned.draft_pages) if page != NO_PAGE)
        attached = {node.state_page: node for node in nodes if node.state_page != NO_PAGE}
        return (
            list(self._holders) == [held[page] for page in range(self.page_count)]
            and attached == self._nodes
            and self._idle.keys() == attached.keys() - held.keys()
            and sorted([*self._free, *self._idle, *held]) == list(range(self.page_count))
        )

    def _take(self) -> int:
        if not self._free:
            self.drop(self._nodes[next(iter(self._idle))])
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def _free_private(self, page: int) -> bool:
        if page != NO_PAGE:
            self._holders[page] = 0
            self._free.append(page)
        return page != NO_PAGE

    def _release_first(self, owned: StatePages) -> int:
        page, owned.pages[owned.first] = owned.pages[owned.first], NO_PAGE
        owned.first += 1
        if page != NO_PAGE:
            owned.held -= 1
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._nodes:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._free.append(page)
        return page

    def _is_likely_branch_point(self, index: int, prompt_pages: int) -> bool:
        """Prompts mostly diverge near their start or their end, and never within generated text.

        A recurrent model has only one snapshot per step, so it keeps all those of the prompt.
        """
        window_pages = len(self._needed_at(prompt_pages))
        is_near_an_end = index < window_pages or index >= prompt_pages - 2 * window_pages
        return index < prompt_pages and (is_near_an_end or self.shape.is_recurrent)

    def _needed_at(self, resume_point: int) -> range:
        return range(self.shape.first_needed(resume_point * self.shape.page_size), resume_point)
