"""The messages of a KV handoff, and the effects by which the core has them and the pages sent."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from baton.core.request import Failure, MilestoneReached, Output
from baton.core.step import Logprobs

# How long one side waits for the other to arrive. The router sends both their requests at the same moment.
BOOTSTRAP_TIMEOUT_S = 30.0
# After that, a request may wait in both workers' queues. A dead peer is noticed far sooner, by its connection.
QUEUE_TIMEOUT_S = 1800.0


class Room(NamedTuple):
    """Pairs the prefill worker's copy of a sequence with the decode worker's."""

    number: int  # the request's `bootstrap_room`
    choice: int = 0  # the sequence's index among the request's choices


class Transfer(NamedTuple):
    """One attempt at a handoff. Decode numbers them, so a late message cannot reach a later attempt."""

    peer: str
    number: int


class Join(Struct, frozen=True, tag=True):
    transfer: int
    room: Room
    digest: bytes


class Ready(Struct, frozen=True, tag=True):
    transfer: int


class Reserve(Struct, frozen=True, tag=True):
    transfer: int
    first_page: int  # decode has the pages before it already


class Commit(Struct, frozen=True, tag=True):
    transfer: int
    token: int | None
    logprobs: Logprobs | None
    cached_tokens: int
    prompt_logprobs: Sequence[Logprobs]


class Cancel(Struct, frozen=True, tag=True):
    transfer: int
    message: str
    status: int


Message = Join | Ready | Reserve | Commit | Cancel


class Send(Struct, frozen=True):
    peer: str
    message: Message


class SendPages(Struct, frozen=True):
    """Copy pages into the peer's receive region. Answered by `Core.pages_sent` once nothing reads them."""

    transfer: Transfer
    region_page: int  # the index in the receive region of the first of them
    pages: Sequence[int]
    are_state_pages: bool
    ticket: int


class OpenReceiveRegion(Struct, frozen=True):
    """Let the peer write these pages, and no others. In the region, the state pages follow the KV pages."""

    transfer: Transfer
    pages: Sequence[int]
    state_pages: Sequence[int]


class CloseReceiveRegion(Struct, frozen=True):
    """Answered by `Core.region_closed` once no write can land any more."""

    transfer: Transfer


Effect = Output | Failure | MilestoneReached | Send | SendPages | OpenReceiveRegion | CloseReceiveRegion
