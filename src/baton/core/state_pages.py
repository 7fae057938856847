"""State pages: the state of layers that need only a sequence's end, a window of it or a recurrent summary.

A sequence has a place for one beside each of its pages, fills those near its end, and lets go of them as it moves
on. A full one hangs on its page's node in the prefix tree, but is evicted on its own. So a cached prefix can be
resumed only where the state pages before that point have survived.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from baton.core.step import NO_PAGE
from baton.core.tree import TreeNode


class StateShape(NamedTuple):
    page_size: int
    reach_tokens: int  # a token reads the state pages of this many before it
    is_recurrent: bool  # a step needs no state page for the pages that it passes over

    def first_needed(self, position: int) -> int:
        return max(position - self.reach_tokens, 0) // self.page_size

    def most_pages(self, token_count: int, step_tokens: int) -> int:
        """The most that a sequence holds during a step: what its last page edge needs, and what lies after that."""
        after_edge = self._pages_for(self.page_size - 1 + step_tokens)
        held = self._pages_for(self.reach_tokens) + (min(after_edge, 2) if self.is_recurrent else after_edge)
        return min(held, self._pages_for(token_count))

    def resumable(self, has_state_page: Iterable[bool], position: int | None) -> int:
        """The most leading pages that have what a token at `position`, or else right after them, needs of them."""
        best = gap_end = 0
        for count, is_there in enumerate(has_state_page, 1):
            if not is_there:
                gap_end = count
            if gap_end <= self.first_needed(position or count * self.page_size):
                best = count
        return best

    def longest_step(self, page_count: int) -> int:
        """The most tokens that a step may have, at any position, for a window to get by with so many pages."""
        return (page_count - self._pages_for(self.reach_tokens) - 1) * self.page_size + 1

    def _pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)


class StatePages:
    """One sequence's state pages."""

    __slots__ = ("first", "held", "pages", "resume_points")

    def __init__(self) -> None:
        self.pages = array("i")  # in step with the sequence's pages
        self.first = 0  # those before it are let go
        self.held = 0
        self.resume_points: Sequence[int] = ()  # page counts at which another request is likely to go on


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

    def in_use(self, nodes: Sequence[TreeNode]) -> int:
        return sum(self._holders[node.state_page] > 0 for node in nodes)

    def adopt(self, state: StatePages, path: Sequence[TreeNode], first: int) -> None:
        """Start a tail with the cached pages of `path[first:]`."""
        state.first, state.held = first, len(path[first:])
        state.pages = array("i", [NO_PAGE]) * min(first, len(path))
        for node in path[first:]:
            self._holders[node.state_page] += 1
            self._idle.pop(node.state_page, None)
            state.pages.append(node.state_page)

    def cover(self, state: StatePages, start: int, end: int) -> bool:
        """Give the tail the pages that the tokens at [start, end) write, or report that the pool cannot."""
        first, last = start // self.shape.page_size, (end - 1) // self.shape.page_size
        state.pages.extend([NO_PAGE] * (last + 1 - len(state.pages)))
        written = range(last if self.shape.is_recurrent else first, last + 1)
        missing = [index for index in written if state.pages[index] == NO_PAGE]
        if len(missing) > self.available_pages:
            return False
        snapshots = [point - 1 for point in state.resume_points if first < point <= last]
        for index in missing + snapshots:
            if state.pages[index] == NO_PAGE and self.available_pages:
                state.pages[index] = self._take()
                state.held += 1
        return True

    def publish(self, node: TreeNode, page: int) -> None:
        if page != NO_PAGE and node.state_page == NO_PAGE:
            node.state_page, self._nodes[page] = page, node

    def move_on(self, state: StatePages, position: int) -> None:
        """Let go of what a token at `position` does not need."""
        while state.first < self.shape.first_needed(position):
            page = self._let_go(state)
            if page not in self._idle or any(
                state.first - 1 in self._needed_at(point) for point in state.resume_points
            ):
                continue
            if self._may_be_branched_from(state.first - 1, max(state.resume_points)):
                self._idle.move_to_end(page, last=False)  # or one long prompt would push out every other's end
            else:
                self.drop(self._nodes[page])

    def release(self, state: StatePages) -> None:
        while state.held:
            self._let_go(state)

    def drop(self, node: TreeNode) -> None:
        """Take the page that hangs on `node` off it, if one does. It is free unless a copy still holds it."""
        if (page := node.state_page) != NO_PAGE:
            del self._nodes[page]
            node.state_page = NO_PAGE
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def worth_keeping(self, state: StatePages, path: Sequence[TreeNode]) -> list[int]:
        """Where on `path` hang the pages that its end, or one of the tail's resume points, needs."""
        points = [point for point in (*state.resume_points, len(path)) if point <= len(path)]
        needed = {index for point in points for index in self._needed_at(point)}
        return sorted(index for index in needed if path[index].state_page != NO_PAGE)

    def is_in_order(self, states: Iterable[StatePages], nodes: Iterable[TreeNode]) -> bool:
        """Whether each page is free, cached or held by just these tails."""
        held = Counter(page for state in states for page in state.pages if page != NO_PAGE)
        hanging = {node.state_page: node for node in nodes if node.state_page != NO_PAGE}
        return (
            list(self._holders) == [held[page] for page in range(self.page_count)]
            and hanging == self._nodes
            and self._idle.keys() == hanging.keys() - held.keys()
            and sorted([*self._free, *self._idle, *held]) == list(range(self.page_count))
        )

    def _take(self) -> int:
        if not self._free:
            self.drop(self._nodes[next(iter(self._idle))])
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def _let_go(self, state: StatePages) -> int:
        page, state.pages[state.first] = state.pages[state.first], NO_PAGE
        state.first += 1
        if page != NO_PAGE:
            state.held -= 1
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._nodes:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._free.append(page)
        return page

    def _may_be_branched_from(self, index: int, prompt_pages: int) -> bool:
        """Prompts mostly part near their start or their end, and never in the middle of an answer."""
        window_pages = len(self._needed_at(prompt_pages))
        is_near_an_end = index < window_pages or index >= prompt_pages - 2 * window_pages
        return index < prompt_pages and (is_near_an_end or self.shape.is_recurrent)  # which has few, a step apart

    def _needed_at(self, resume_point: int) -> range:
        return range(self.shape.first_needed(resume_point * self.shape.page_size), resume_point)
