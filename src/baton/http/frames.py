"""The framing of a worker's replies to Baton's router.

Each frame carries the bytes for the client together with the token behind them, so the router can resume the answer on
another worker without parsing it.
"""

from typing import Annotated, cast

import msgspec
from msgspec import Meta, Struct

from baton.http.sessions import Turn

CONTENT_TYPE = "application/x-baton-frames"
_LENGTH_BYTES = 4


class Part(Struct, array_like=True, tag=0):
    """One output of one choice."""

    choice: int
    token: int | None
    events: bytes  # empty if the client does not stream
    cached_tokens: int
    transferred_tokens: int


class Fragment(Struct, array_like=True, tag=2):
    """Leading bytes of the next part's events or the end's body, which are too long to be copied at once."""

    data: bytes


class NeedsPrefill(Struct, array_like=True, tag=3):
    """The decode worker has accepted a `SplitOffer`, so the router must now send the request to the prefill worker."""


class Resumed(Struct):
    """The output of one choice that the client already has. A router sends it with the next attempt."""

    tokens: list[Annotated[int, Meta(ge=0)]]
    outputs: int
    cached_tokens: int
    transferred_tokens: int


class StageDurations(Struct, array_like=True):
    """Durations on one worker's own clock, for the choice that ended last."""

    queue_s: float  # until it had KV pages
    prefill_s: float  # on the decode side of a handoff, the wait for the prefill worker
    transfer_s: float  # on the prefill side, what was left to send once the prompt was computed
    decode_s: float


class WorkerReport(Struct, array_like=True):
    """A request's timings and token counts on one worker. Tokens count once for each prompt, as in `usage`."""

    timing: StageDurations
    prompt_tokens: int
    cached_tokens: int  # on the worker that ran the prefill
    transferred_tokens: int
    full_s: float = 0.0  # of the queue's time, what was for lack of room; the rest was behind other prompts


class End(Struct, array_like=True, tag=1):
    """The last frame of a reply."""

    status: int
    body: bytes  # an error, the whole answer, or the last events of a stream
    turn: Turn | None = None  # for the router's session
    report: WorkerReport | None = None  # for the router's dashboard
    stored: bytes | None = None  # the response that the router is to store


Frame = Part | Fragment | NeedsPrefill | End

_DECODER = msgspec.msgpack.Decoder(Frame)


def encode(frame: Frame) -> bytes:
    encoded = msgspec.msgpack.encode(frame)
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def take(received: bytearray) -> list[Frame]:
    """Remove the whole frames from the front of `received`."""
    frames: list[Frame] = []
    while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES], "little")):
        frames.append(_DECODER.decode(received[_LENGTH_BYTES:end]))
        del received[:end]
    return frames


class FrameReader:
    """Joins fragments to their frame, so a client gets nothing of an event whose worker is lost halfway."""

    def __init__(self) -> None:
        self._received = bytearray()
        self._fragments = bytearray()

    def feed(self, data: bytes) -> list[Part | NeedsPrefill | End]:
        self._received += data
        whole: list[Part | NeedsPrefill | End] = []
        for frame in take(self._received):
            match frame:
                case Fragment():
                    self._fragments += frame.data
                    continue
                case Part() if self._fragments:
                    frame.events = self._after_fragments(frame.events)
                case End(200) if self._fragments:
                    frame.body = self._after_fragments(frame.body)
            whole.append(frame)
        return whole

    def _after_fragments(self, rest: bytes) -> bytes:
        joined, self._fragments = self._fragments, bytearray()
        joined += rest
        return cast(bytes, joined)  # converting it would be one long copy
