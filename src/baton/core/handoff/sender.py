"""The prefill side of KV handoffs: pairs requests with decode workers, and sends pages as they are computed."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from baton.core.handoff.protocol import (
    BOOTSTRAP_TIMEOUT_S,
    QUEUE_TIMEOUT_S,
    Cancel,
    Commit,
    Effect,
    Join,
    Ready,
    Reserve,
    Room,
    Send,
    SendPages,
    Transfer,
)
from baton.core.pages import Lease, PagePool
from baton.core.request import Failure, Output, Request
from baton.core.scheduler import Scheduler
from baton.core.sequence import Sequence


@dataclass(eq=False)
class _Outgoing:
    room: Room
    deadline: float
    sequence: Sequence | None = None  # once the request has come
    transfer: Transfer | None = None  # once decode has joined
    digest: bytes = b""
    first_page: int | None = None  # once decode has reserved
    next_page: int = 0
    sends_in_flight: int = 0
    output: Output | None = None  # once the prompt is computed


@dataclass(frozen=True)
class _RefusedRoom:
    """The error of the side that failed first, kept for the side that has yet to arrive."""

    message: str
    status: int
    deadline: float


class HandoffSender:
    def __init__(self, scheduler: Scheduler, pool: PagePool, effects: list[Effect]) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._effects = effects
        self._rooms: dict[Room, _Outgoing] = {}
        self._by_request: dict[str, _Outgoing] = {}
        self._by_transfer: dict[Transfer, _Outgoing] = {}
        self._refusals: dict[Room, _RefusedRoom] = {}
        self._sends: dict[int, tuple[_Outgoing, Lease]] = {}
        self._tickets = count()

    def __len__(self) -> int:
        return len({*self._rooms.values(), *(handoff for handoff, _ in self._sends.values())})

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_request

    @property
    def reserved(self) -> int:
        return sum(handoff.first_page is not None for handoff in self._rooms.values())

    def submit(self, request: Request, room: Room, now: float) -> None:
        if refusal := self._refusals.pop(room, None):
            self._effects.append(Failure(request.id, refusal.message, refusal.status))
            return
        handoff = self._rooms.setdefault(room, _Outgoing(room, now + BOOTSTRAP_TIMEOUT_S))
        if handoff.sequence is not None:
            self._effects.append(Failure(request.id, f"bootstrap_room {room.number} is in use", 400))
            return
        handoff.sequence = Sequence(request, first_token_only=True)
        self._by_request[request.id] = handoff
        self._pair_up(handoff, now)

    def refuse(self, room: Room, message: str, status: int, now: float) -> None:
        """Reject the room's request, and tell the decode worker now or when it joins."""
        handoff = self._rooms.get(room)
        if handoff is None and self._refusals.pop(room, None) is None:
            self._refusals[room] = _RefusedRoom(message, status, now + BOOTSTRAP_TIMEOUT_S)
        elif handoff is not None and handoff.sequence is None:
            self._cancel(handoff, message, status, now)
            del self._refusals[room]  # both sides know of it now

    def abort(self, request_id: str, message: str, status: int, now: float) -> None:
        self._cancel(self._by_request[request_id], message, status, now)

    def on_join(self, peer: str, join: Join, now: float) -> None:
        if refusal := self._refusals.pop(join.room, None):
            self._effects.append(Send(peer, Cancel(join.transfer, refusal.message, refusal.status)))
            return
        handoff = self._rooms.setdefault(join.room, _Outgoing(join.room, now + BOOTSTRAP_TIMEOUT_S))
        if handoff.transfer is not None:
            message = f"bootstrap_room {join.room.number} is in use"
            self._effects.append(Send(peer, Cancel(join.transfer, message, 400)))
            return
        handoff.transfer, handoff.digest = Transfer(peer, join.transfer), join.digest
        self._by_transfer[handoff.transfer] = handoff
        self._pair_up(handoff, now)

    def on_reserve(self, peer: str, reserve: Reserve, now: float) -> None:
        if (handoff := self._by_transfer.get(Transfer(peer, reserve.transfer))) is None:
            return
        sequence = handoff.sequence
        if (
            sequence is None
            or handoff.first_page is not None
            or not 0 <= reserve.first_page * self._pool.page_size <= len(sequence.tokens)
        ):
            self._cancel(handoff, "the decode worker broke the handoff protocol", 502, now)
            return
        handoff.first_page = handoff.next_page = reserve.first_page
        self._scheduler.add(sequence)

    def on_cancel(self, peer: str, cancel: Cancel, now: float) -> None:
        if handoff := self._by_transfer.get(Transfer(peer, cancel.transfer)):
            self._fail(handoff, cancel.message, cancel.status, now)

    def on_progress(self, sequence: Sequence, output: Output | None) -> None:
        """Send the pages that will not change again: the full ones, and the partial last one once prefill ends."""
        handoff = self._by_request[sequence.request.id]
        assert sequence.lease is not None and handoff.transfer is not None and handoff.first_page is not None
        handoff.output = output
        computed = sequence.computed
        end_page = computed // self._pool.page_size if output is None else self._pool.pages_for(computed)
        if end_page > handoff.next_page:
            lease, start_page = sequence.lease, handoff.next_page
            self._send(handoff, lease, start_page - handoff.first_page, lease.pages[start_page:end_page], False)
            states = self._pool.state_span(handoff.first_page, sequence.given_length)
            if states and (start_page := max(start_page, states.start)) < end_page:
                region_page = states.stop - handoff.first_page + start_page - states.start
                self._send(handoff, lease, region_page, lease.state.pages[start_page:end_page], True)
            handoff.next_page = end_page
        self._commit_if_complete(handoff)

    def pages_sent(self, ticket: int) -> None:
        handoff, lease = self._sends.pop(ticket)
        self._pool.release(lease)
        handoff.sends_in_flight -= 1
        if self._rooms.get(handoff.room) is handoff:
            self._commit_if_complete(handoff)

    def peer_lost(self, peer: str, reason: str, now: float) -> None:
        for handoff in [handoff for transfer, handoff in self._by_transfer.items() if transfer.peer == peer]:
            self._fail(handoff, f"lost the decode worker: {reason}", 502, now)

    def expire(self, now: float) -> None:
        self._refusals = {room: refusal for room, refusal in self._refusals.items() if refusal.deadline > now}
        for handoff in [handoff for handoff in self._rooms.values() if handoff.deadline <= now]:
            if handoff.transfer is None:
                message = "no decode worker joined the request's bootstrap_room in time"
            elif handoff.sequence is None:
                message = "the prefill worker never got the request for this bootstrap_room"
            else:
                message = "the handoff timed out in a queue"
            self._cancel(handoff, message, 504, now)

    def holds(self) -> Iterator[Lease]:
        return (lease for _, lease in self._sends.values())

    def _pair_up(self, handoff: _Outgoing, now: float) -> None:
        if handoff.sequence is None or handoff.transfer is None:
            return
        if handoff.digest and handoff.digest != handoff.sequence.prompt_digest():
            self._cancel(handoff, "the prefill and decode workers have different prompts for one room", 400, now)
            return
        handoff.deadline = now + QUEUE_TIMEOUT_S
        self._effects.append(Send(handoff.transfer.peer, Ready(handoff.transfer.number)))

    def _send(
        self, handoff: _Outgoing, lease: Lease, region_page: int, pages: "array[int]", are_state_pages: bool
    ) -> None:
        assert handoff.transfer is not None
        ticket = next(self._tickets)
        self._sends[ticket] = (handoff, lease.hold())
        self._effects.append(SendPages(handoff.transfer, region_page, pages, are_state_pages, ticket))
        handoff.sends_in_flight += 1

    def _commit_if_complete(self, handoff: _Outgoing) -> None:
        output = handoff.output
        if output is None or handoff.sends_in_flight:
            return
        assert handoff.transfer is not None
        peer, number = handoff.transfer
        commit = Commit(number, output.token, output.logprobs, output.prompt.cached_tokens, output.prompt.logprobs)
        self._effects += [Send(peer, commit), output]
        self._forget(handoff)

    def _cancel(self, handoff: _Outgoing, message: str, status: int, now: float) -> None:
        if handoff.transfer is not None:
            self._effects.append(Send(handoff.transfer.peer, Cancel(handoff.transfer.number, message, status)))
        self._fail(handoff, message, status, now)

    def _fail(self, handoff: _Outgoing, message: str, status: int, now: float) -> None:
        if handoff.sequence is not None:
            self._scheduler.remove(handoff.sequence)
            self._effects.append(Failure(handoff.sequence.request.id, message, status))
        if handoff.sequence is None or handoff.transfer is None:
            self._refusals[handoff.room] = _RefusedRoom(message, status, now + BOOTSTRAP_TIMEOUT_S)
        self._forget(handoff)

    def _forget(self, handoff: _Outgoing) -> None:
        del self._rooms[handoff.room]
        if handoff.sequence is not None:
            del self._by_request[handoff.sequence.request.id]
        if handoff.transfer is not None:
            del self._by_transfer[handoff.transfer]
