"""How a worker answers Baton's own router: the bytes for the client, each with the token behind them."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton.sessions import Turn
from baton.web import END_OF_STREAM

CONTENT_TYPE = "application/x-baton-frames"
NEEDS_SPLIT = 409  # the status with which a decode worker declines to read a long prompt itself
_LENGTH_BYTES = 4


class Part(Struct, array_like=True, tag=0):
    choice: int
    token: int | None
    events: bytes  # empty if the client does not stream
    cached_tokens: int
    transferred_tokens: int


class Resumed(Struct):
    """What the client has had of one choice, which a router sends with the next try."""

    tokens: list[Annotated[int, Meta(ge=0)]]
    outputs: int
    cached_tokens: int
    transferred_tokens: int


class Timing(Struct, array_like=True):
    """Durations on one worker's own clock, for the choice that ended last."""

    queue_s: float  # until it had pages
    prefill_s: float  # on the decode side of a handoff, the wait for the prefill worker
    transfer_s: float  # on the prefill side, what was left to send once the prompt was computed
    decode_s: float


class Account(Struct, array_like=True):
    """What a request took on one worker. Tokens are summed over its choices."""

    timing: Timing
    prompt_tokens: int
    cached_tokens: int  # by the worker that read the prompt
    transferred_tokens: int


class End(Struct, array_like=True, tag=1):
    status: int
    body: bytes  # an error, the whole answer, or the last events of a stream
    turn: Turn | None = None  # for the router's session
    account: Account | None = None  # for the router's dashboard

    def as_events(self) -> bytes:
        return self.body if self.status == 200 else b"data: %b\n\n%b" % (self.body, END_OF_STREAM)


_DECODER = msgspec.msgpack.Decoder(Part | End)


def encode(frame: Part | End) -> bytes:
    encoded = msgspec.msgpack.encode(frame)
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def take(received: bytearray) -> list[Part | End]:
    """Remove the whole frames from the front of `received`."""
    frames: list[Part | End] = []
    while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")):
        frames.append(_DECODER.decode(received[_LENGTH_BYTES:end]))
        del received[:end]
    return frames
