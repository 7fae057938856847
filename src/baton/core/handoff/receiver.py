"""The decode side of handoffs."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count

from baton.core.generation import Generation
from baton.core.handoff.protocol import (
    QUEUE_TIMEOUT_S,
    Cancel,
    CloseWindow,
    Commit,
    Effect,
    Join,
    OpenWindow,
    Ready,
    Reserve,
    Room,
    Send,
    Transfer,
    prompt_digest,
)
from baton.core.pages import Lease, PagePool
from baton.core.request import Failure, PromptReport
from baton.core.scheduler import Scheduler


class _State(Enum):
    JOINING = auto()  # until prefill is ready
    QUEUED = auto()  # until this worker has pages
    RECEIVING = auto()  # until the commit


@dataclass(eq=False)
class _Handoff:
    generation: Generation
    transfer: Transfer
    deadline: float
    state: _State = _State.JOINING


class Receiver:
    def __init__(self, scheduler: Scheduler, pool: PagePool, effects: list[Effect], vocab_size: int) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._effects = effects
        self._vocab_size = vocab_size
        self._by_request: dict[str, _Handoff] = {}
        self._by_transfer: dict[Transfer, _Handoff] = {}
        # A window outlives its handoff: giving up does not prove that the peer has stopped writing.
        self._windows: dict[Transfer, Lease] = {}
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._by_transfer.keys() | self._windows.keys())

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_request

    @property
    def reserved(self) -> int:
        return len(self._windows)

    def submit(self, generation: Generation, peer: str, room: Room, now: float) -> None:
        handoff = _Handoff(generation, Transfer(peer, next(self._numbers)), now + QUEUE_TIMEOUT_S)
        self._by_request[generation.request.id] = self._by_transfer[handoff.transfer] = handoff
        self._effects.append(Send(peer, Join(handoff.transfer.number, room, prompt_digest(generation))))

    def refuse(self, peer: str, room: Room, message: str, status: int) -> None:
        """This worker will not serve the room's request. It joins only to say so."""
        number = next(self._numbers)
        self._effects += [Send(peer, Join(number, room, b"")), Send(peer, Cancel(number, message, status))]

    def abort(self, request_id: str, message: str, status: int) -> None:
        self._cancel(self._by_request[request_id], message, status)

    def on_admitted(self, generation: Generation) -> None:
        handoff = self._by_request[generation.request.id]
        assert generation.lease is not None
        handoff.state = _State.RECEIVING
        first_page = generation.computed // self._pool.page_size
        lease = self._windows[handoff.transfer] = generation.lease.hold()
        tails = self._pool.tail_span(first_page, len(generation.tokens))
        self._effects.append(OpenWindow(handoff.transfer, lease.pages[first_page:], lease.tail.pages[tails.start :]))
        self._effects.append(Send(handoff.transfer.peer, Reserve(handoff.transfer.number, first_page)))

    def on_message(self, peer: str, message: Ready | Commit | Cancel) -> None:
        if (handoff := self._by_transfer.get(Transfer(peer, message.transfer))) is None:
            return
        match handoff.state, message:
            case _, Cancel() as cancel:
                self._fail(handoff, cancel.message, cancel.status)
            case _State.JOINING, Ready():
                handoff.state = _State.QUEUED
                self._scheduler.add(handoff.generation)
            case _State.RECEIVING, Commit() as commit if 0 <= (commit.token or 0) < self._vocab_size:
                self._take_over(handoff, commit)
            case _:
                self._cancel(handoff, "the prefill worker broke the handoff protocol", 502)

    def window_closed(self, transfer: Transfer) -> None:
        self._pool.release(self._windows.pop(transfer))

    def peer_lost(self, peer: str, reason: str) -> None:
        for handoff in [handoff for transfer, handoff in self._by_transfer.items() if transfer.peer == peer]:
            self._fail(handoff, f"lost the prefill worker: {reason}", 502)

    def expire(self, now: float) -> None:
        for handoff in [handoff for handoff in self._by_request.values() if handoff.deadline <= now]:
            self._cancel(handoff, "the handoff timed out in a queue", 504)

    def holds(self) -> Iterator[Lease]:
        return iter(self._windows.values())

    def _take_over(self, handoff: _Handoff, commit: Commit) -> None:
        generation = handoff.generation
        transferred_tokens = len(generation.tokens) - generation.computed
        generation.report = PromptReport(commit.cached_tokens, transferred_tokens, commit.prompt_logprobs)
        generation.awaits_peer = False
        self._scheduler.mark_computed(generation, len(generation.tokens))
        if output := self._scheduler.accept(generation, commit.token, commit.logprobs):
            self._effects.append(output)
            if output.finish:
                self._scheduler.remove(generation)
        self._forget(handoff)

    def _cancel(self, handoff: _Handoff, message: str, status: int) -> None:
        self._effects.append(Send(handoff.transfer.peer, Cancel(handoff.transfer.number, message, status)))
        self._fail(handoff, message, status)

    def _fail(self, handoff: _Handoff, message: str, status: int) -> None:
        self._scheduler.remove(handoff.generation)
        self._effects.append(Failure(handoff.generation.request.id, message, status))
        self._forget(handoff)

    def _forget(self, handoff: _Handoff) -> None:
        del self._by_request[handoff.generation.request.id], self._by_transfer[handoff.transfer]
        if handoff.state is _State.RECEIVING:
            self._effects.append(CloseWindow(handoff.transfer))
