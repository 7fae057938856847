"""Admission: which waiting sequences start to run.

Each limited resource answers for itself whether it can take a sequence, and the first objection decides. The cheap
checks come first. Those that need the sequence's cached prefix follow, because matching it walks the prefix tree.
"""

from bisect import bisect_left

from baton.core.pages import Headroom, PagePool, Prefix
from baton.core.queue import Objection, WaitingQueue
from baton.core.sequence import Sequence
from baton.core.tiers import Tiers

_MAX_MATCHED_PAGES = 2**14  # per round of admission, which delays the next token of every running sequence


def cached_prefix(pool: PagePool, sequence: Sequence) -> Prefix:
    return pool.match(sequence.content, sequence.reusable_tokens, sequence.resume_at)


class Admission:
    """Moves sequences from the waiting queue to `running`. One call of `admit` is a round."""

    def __init__(
        self,
        running: list[Sequence],
        pool: PagePool,
        tiers: Tiers | None,
        *,
        max_running_requests: int,
        chunk_tokens: int,
        max_adapters: int,
    ) -> None:
        self.is_full = False  # the latest round ended for lack of room, and not because prompts are being computed
        self._running = running
        self._pool = pool
        self._tiers = tiers
        self._batch = batch = _BatchCapacity(running, max_running_requests, chunk_tokens)
        self._pages = pages = _PageBudget(running, pool, chunk_tokens)
        sharing, loras = _PrefixSharing(running, pool), _LoraSlots(running, max_adapters)
        # The order matters. A sequence that one resource skips cannot block the queue at a later one, and `pages`
        # is last because it allocates.
        self._checks = [each.check for each in (tiers, batch, loras, sharing) if each]
        self._prefix_checks = [each.check_prefix for each in (sharing, tiers, pages) if each]
        self._on_admitted = [each.on_admitted for each in (tiers, batch, pages) if each]
        self._start_round = [each.start_round for each in (batch, sharing, pages)]

    def admit(self, waiting: WaitingQueue) -> list[Sequence]:
        self.is_full = self._batch.is_full
        if self.is_full and not self._tiers:  # tiers prefetch even while the batch is full
            return []
        for start_round in self._start_round:
            start_round()
        queue = waiting.in_order()
        if self._tiers:
            self._tiers.start_loads(queue, self._pages.headroom)
        admitted, has_handoffs = [], any(each.awaits_peer for each in queue)
        for sequence in queue:
            objection = self._first_objection(sequence)
            if objection == "stop":
                self.is_full = self._batch.is_full or not self._batch.has_backlog_before(sequence)
                if self.is_full or not has_handoffs:  # a handoff adds nothing to the backlog, and need not wait for it
                    break
            if objection is None:
                for on_admitted in self._on_admitted:
                    on_admitted(sequence)
                self._running.append(sequence)
                admitted.append(sequence)
        waiting.take(admitted)
        return admitted

    def _first_objection(self, sequence: Sequence) -> Objection | None:
        """Why the sequence cannot start yet. With no objection, it has been given its pages."""
        for check in self._checks:
            if objection := check(sequence):
                return objection
        prefix = cached_prefix(self._pool, sequence)
        for check_prefix in self._prefix_checks:
            if objection := check_prefix(sequence, prefix):
                return objection
        return None


class _BatchCapacity:
    """Limits the running sequences, and the prompt tokens that wait for chunked prefill.

    A prompt that the next step could not start on stays in the queue, where it may yet get a longer cache hit.
    """

    def __init__(self, running: list[Sequence], max_running_requests: int, chunk_tokens: int) -> None:
        self._running = running
        self._max_running_requests = max_running_requests
        self._chunk_tokens = chunk_tokens
        self._backlog_tokens = self._on_time_tokens = 0

    @property
    def is_full(self) -> bool:
        return len(self._running) >= self._max_running_requests

    def start_round(self) -> None:
        self._backlog_tokens = self._on_time_tokens = 0
        for sequence in self._running:
            self.on_admitted(sequence)

    def has_backlog_before(self, sequence: Sequence) -> bool:
        ahead_tokens = self._backlog_tokens if sequence.is_late else self._on_time_tokens
        return ahead_tokens >= self._chunk_tokens and not sequence.awaits_peer

    def check(self, sequence: Sequence) -> Objection | None:
        return "stop" if self.is_full or self.has_backlog_before(sequence) else None

    def on_admitted(self, sequence: Sequence) -> None:
        tokens = len(sequence.tokens) - sequence.planned if sequence.awaits_prefill else 0
        self._backlog_tokens += tokens
        self._on_time_tokens += 0 if sequence.is_late else tokens


class _LoraSlots:
    """Limits the distinct LoRA adapters in a batch."""

    def __init__(self, running: list[Sequence], max_adapters: int) -> None:
        self._running = running
        self._max_adapters = max_adapters

    def check(self, sequence: Sequence) -> Objection | None:
        if not (adapter := sequence.request.adapter):
            return None
        adapters = {adapter, *(other.request.adapter for other in self._running)} - {0}
        # Skipping it could starve it, since later requests would keep the other adapters in use.
        return "stop" if len(adapters) > self._max_adapters else None


class _PrefixSharing:
    """Delays a sequence while a running one computes a prefix that they share, so that it is computed only once.

    It also bounds the prefix matching that one round does.
    """

    def __init__(self, running: list[Sequence], pool: PagePool) -> None:
        self._running = running
        self._pool = pool
        self._matched_pages = 0

    def start_round(self) -> None:
        self._matched_pages = 0

    def check(self, sequence: Sequence) -> Objection | None:
        if sequence.waits_for:  # remembered, to spare a walk of the prefix tree at every step
            other, lease, shared_tokens = sequence.waits_for
            if other.lease is lease and other.computed < shared_tokens:
                return "skip"
            sequence.waits_for = None
        return "stop" if self._matched_pages > _MAX_MATCHED_PAGES else None

    def check_prefix(self, sequence: Sequence, prefix: Prefix) -> Objection | None:
        self._matched_pages += prefix.known_pages
        for index in {len(prefix.path), prefix.known_pages}:
            if other := self._computing_page(sequence, index):
                assert other.lease is not None
                shared_tokens = _shared_length(other, sequence) // self._pool.page_size * self._pool.page_size
                sequence.waits_for = other, other.lease, shared_tokens
                return "skip"
        return None

    def _computing_page(self, sequence: Sequence, index: int) -> Sequence | None:
        """A running sequence that is about to publish this page of a waiting one."""
        cached_tokens = index * self._pool.page_size
        end = cached_tokens + self._pool.page_size
        if not self._pool.caching or end > sequence.reusable_tokens:
            return None
        for other in self._running:
            # Pages from a peer are published all at once, which is worth the wait only if most are shared.
            shared_end = max(end, (cached_tokens + len(other.tokens)) // 2) if other.awaits_peer else end
            if other.computed < end and other.content.shares(sequence.content, shared_end):
                return other
        return None


class _PageBudget:
    """Allocates KV pages and state pages, but keeps enough for each running sequence's next token.

    Without that headroom a new sequence would be retracted at once.
    """

    def __init__(self, running: list[Sequence], pool: PagePool, chunk_tokens: int) -> None:
        self._running = running
        self._pool = pool
        self._chunk_tokens = chunk_tokens
        self._headroom: Headroom | None = None

    @property
    def headroom(self) -> Headroom:
        """Counted on first use, because most rounds stop before they get to pages."""
        if self._headroom is None:
            running, state_pages = self._running, 0
            if self._pool.states:
                state_pages = sum(self._missing_state_pages(each, each.planned) for each in running)
            self._headroom = Headroom(sum(each.will_grow for each in running), state_pages)
        return self._headroom

    def start_round(self) -> None:
        self._headroom = None

    def check_prefix(self, sequence: Sequence, prefix: Prefix) -> Objection | None:
        """Allocates the sequence's lease, or says why it must wait."""
        cached_tokens = len(prefix.path) * self._pool.page_size
        pages, state_pages = self.headroom
        headroom = Headroom(pages, state_pages + self._missing_state_pages(sequence, cached_tokens))
        sequence.lease = self._pool.lease(prefix, len(sequence.tokens), sequence.resume_at, headroom)
        if sequence.lease is None:
            return "stop"
        sequence.computed = sequence.planned = cached_tokens
        if not sequence.retractions:
            sequence.cached_tokens = cached_tokens
        return None

    def on_admitted(self, sequence: Sequence) -> None:
        pages, state_pages = self.headroom
        state_pages += self._missing_state_pages(sequence, sequence.planned)
        self._headroom = Headroom(pages + sequence.will_grow, state_pages)

    def _missing_state_pages(self, sequence: Sequence, planned: int) -> int:
        """How many more state pages the sequence may need at once, up to and including its next token."""
        if not self._pool.states:
            return 0
        known = len(sequence.tokens)
        step_tokens = 1 if sequence.awaits_peer else min(max(known - planned, 1), self._chunk_tokens)
        most = self._pool.states.shape.most_pages(known + sequence.will_grow, step_tokens)
        return max(most - (sequence.lease.state.held if sequence.lease else 0), 0)


def _shared_length(running: Sequence, waiting: Sequence) -> int:
    lengths = range(1, min(len(running.tokens), waiting.reusable_tokens) + 1)
    return bisect_left(lengths, True, key=lambda length: running.tokens[:length] != waiting.tokens[:length])
