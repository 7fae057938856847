"""The messages of a handoff, and the effects by which the core asks for them to be carried."""

from collections import abc
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from baton.core.request import Failure, Output
from baton.core.sequence import Sequence
from baton.core.step import Logprobs

# The other side got its copy of the request at the same moment, so it should not be long.
MEETING_TIMEOUT_S = 30.0
# After that a request may stand in two queues. A dead peer is noticed far sooner, by its connection.
QUEUE_TIMEOUT_S = 1800.0


class Room(NamedTuple):
    """Where the two copies of one sequence meet."""

    number: int  # the request's `bootstrap_room`
    choice: int = 0  # the place of the sequence among all that the request asks for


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
    prompt_logprobs: abc.Sequence[Logprobs]


class Cancel(Struct, frozen=True, tag=True):
    transfer: int
    message: str
    status: int


Message = Join | Ready | Reserve | Commit | Cancel


class Send(Struct, frozen=True):
    peer: str
    message: Message


class SendPages(Struct, frozen=True):
    """Copy pages into the peer's window. Answered by `Core.pages_sent` once nothing reads them."""

    transfer: Transfer
    region_page: int  # the place in the window of the first of them
    pages: abc.Sequence[int]
    are_states: bool
    ticket: int


class OpenReceiveRegion(Struct, frozen=True):
    """Let the peer write these pages, and no others. In the window, the state pages follow the rest."""

    transfer: Transfer
    pages: abc.Sequence[int]
    state_pages: abc.Sequence[int]


class CloseReceiveRegion(Struct, frozen=True):
    """Answered by `Core.region_closed` once no write can land any more."""

    transfer: Transfer


Effect = Output | Failure | Send | SendPages | OpenReceiveRegion | CloseReceiveRegion


def prompt_digest(sequence: Sequence) -> bytes:
    """Catches two requests in one room, and workers that turn the same text into different tokens."""
    return blake2b(sequence.tokens.tobytes() + repr(sequence.request.namespace).encode(), digest_size=16).digest()
