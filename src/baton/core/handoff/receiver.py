"""The decode side of KV handoffs: allocates pages for a prompt's KV, and resumes its sequence on the commit."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count

from baton.core.handoff.protocol import (
    QUEUE_TIMEOUT_S,
    Cancel,
    CloseReceiveRegion,
    Commit,
    Effect,
    Join,
    OpenReceiveRegion,
    Ready,
    Reserve,
    Room,
    Send,
    Transfer,
)
from baton.core.pages import Lease, PagePool
from baton.core.request import Failure, PromptReport
from baton.core.scheduler import Scheduler
from baton.core.sequence import Sequence


class _State(Enum):
    JOINING = auto()  # until prefill is ready
    QUEUED = auto()  # until this worker has pages
    RECEIVING = auto()  # until the commit


@dataclass(eq=False)
class _Incoming:
    sequence: Sequence
    transfer: Transfer
    deadline: float
    state: _State = _State.JOINING


class HandoffReceiver:
    def __init__(self, scheduler: Scheduler, pool: PagePool, effects: list[Effect], vocab_size: int) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._effects = effects
        self._vocab_size = vocab_size
        self._by_request: dict[str, _Incoming] = {}
        self._by_transfer: dict[Transfer, _Incoming] = {}
        # A receive region outlives its handoff, because the peer may still be writing after an abort.
        self._regions: dict[Transfer, Lease] = {}
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._by_transfer.keys() | self._regions.keys())

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_request

    @property
    def reserved(self) -> int:
        return len(self._regions)

    def submit(self, sequence: Sequence, peer: str, room: Room, now: float) -> None:
        handoff = _Incoming(sequence, Transfer(peer, next(self._numbers)), now + QUEUE_TIMEOUT_S)
        self._by_request[sequence.request.id] = self._by_transfer[handoff.transfer] = handoff
        self._effects.append(Send(peer, Join(handoff.transfer.number, room, sequence.prompt_digest())))

    def refuse(self, peer: str, room: Room, message: str, status: int) -> None:
        """Reject the room's request. This worker joins only to tell the prefill worker so."""
        number = next(self._numbers)
        self._effects += [Send(peer, Join(number, room, b"")), Send(peer, Cancel(number, message, status))]

    def abort(self, request_id: str, message: str, status: int) -> None:
        self._cancel(self._by_request[request_id], message, status)

    def on_admitted(self, sequence: Sequence) -> None:
        handoff = self._by_request[sequence.request.id]
        assert sequence.lease is not None
        handoff.state = _State.RECEIVING
        first_page = sequence.computed // self._pool.page_size
        lease = self._regions[handoff.transfer] = sequence.lease.hold()
        states = self._pool.state_span(first_page, len(sequence.tokens))
        self._effects.append(
            OpenReceiveRegion(handoff.transfer, lease.pages[first_page:], lease.state.pages[states.start :])
        )
        self._effects.append(Send(handoff.transfer.peer, Reserve(handoff.transfer.number, first_page)))

    def on_message(self, peer: str, message: Ready | Commit | Cancel) -> None:
        if (handoff := self._by_transfer.get(Transfer(peer, message.transfer))) is None:
            return
        match handoff.state, message:
            case _, Cancel() as cancel:
                self._fail(handoff, cancel.message, cancel.status)
            case _State.JOINING, Ready():
                handoff.state = _State.QUEUED
                self._scheduler.add(handoff.sequence)
            case _State.RECEIVING, Commit() as commit if 0 <= (commit.token or 0) < self._vocab_size:
                self._on_commit(handoff, commit)
            case _:
                self._cancel(handoff, "the prefill worker broke the handoff protocol", 502)

    def region_closed(self, transfer: Transfer) -> None:
        self._pool.release(self._regions.pop(transfer))

    def peer_lost(self, peer: str, reason: str) -> None:
        for handoff in [handoff for transfer, handoff in self._by_transfer.items() if transfer.peer == peer]:
            self._fail(handoff, f"lost the prefill worker: {reason}", 502)

    def expire(self, now: float) -> None:
        for handoff in [handoff for handoff in self._by_request.values() if handoff.deadline <= now]:
            self._cancel(handoff, "the handoff timed out in a queue", 504)

    def holds(self) -> Iterator[Lease]:
        return iter(self._regions.values())

    def _on_commit(self, handoff: _Incoming, commit: Commit) -> None:
        sequence = handoff.sequence
        transferred_tokens = len(sequence.tokens) - sequence.computed
        sequence.report = PromptReport(commit.cached_tokens, transferred_tokens, commit.prompt_logprobs)
        sequence.awaits_peer = False
        self._scheduler.mark_computed(sequence, len(sequence.tokens))
        if output := self._scheduler.accept_from_peer(sequence, commit.token, commit.logprobs):
            self._effects.append(output)
            if output.finish:
                self._scheduler.remove(sequence)
        self._forget(handoff)

    def _cancel(self, handoff: _Incoming, message: str, status: int) -> None:
        self._effects.append(Send(handoff.transfer.peer, Cancel(handoff.transfer.number, message, status)))
        self._fail(handoff, message, status)

    def _fail(self, handoff: _Incoming, message: str, status: int) -> None:
        self._scheduler.remove(handoff.sequence)
        self._effects.append(Failure(handoff.sequence.request.id, message, status))
        self._forget(handoff)

    def _forget(self, handoff: _Incoming) -> None:
        del self._by_request[handoff.sequence.request.id], self._by_transfer[handoff.transfer]
        if handoff.state is _State.RECEIVING:
            self._effects.append(CloseReceiveRegion(handoff.transfer))
