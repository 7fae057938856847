"""Receive regions: the only memory that a peer may write.

The receiver opens one for each transfer, as a list of extents of its pool. The sender addresses bytes by extent and
offset, and every write is checked against those bounds.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

from baton.transport.channel import ChannelError

Count = Annotated[int, Meta(ge=0)]

_MAX_FRAME_PIECES = 512  # Mooncake fails a write of more than its queue holds


class Extent(NamedTuple):
    offset_bytes: int
    size_bytes: int


class RegionSlice(NamedTuple):
    """A byte range within one extent of a receive region."""

    extent: Count
    offset_bytes: Count
    size_bytes: Count


class Piece(NamedTuple):
    """One copy, from the sender's own memory into a receive region."""

    source_offset_bytes: Count
    destination: RegionSlice


class ReceiveRegions:
    def __init__(self) -> None:
        self._extents: dict[int, Sequence[Extent]] = {}

    def __contains__(self, region: int) -> bool:
        return region in self._extents

    def open(self, region: int, extents: Sequence[Extent]) -> None:
        self._extents[region] = extents

    def close(self, region: int) -> None:
        self._extents.pop(region, None)

    def locate(self, region: int, destination: RegionSlice) -> slice:
        """Where a slice of an open region lies in the receiver's memory."""
        extents = self._extents[region]
        if (
            destination.extent >= len(extents)
            or destination.offset_bytes + destination.size_bytes > extents[destination.extent].size_bytes
        ):
            raise ChannelError("the sender tried to write outside its receive region")
        start = extents[destination.extent].offset_bytes + destination.offset_bytes
        return slice(start, start + destination.size_bytes)


def in_frames(pieces: Sequence[Piece], frame_bytes: int) -> Iterator[list[Piece]]:
    """Group small pieces and split large ones into frames of about `frame_bytes`, so other work can run between."""
    frame: list[Piece] = []
    filled_bytes = 0
    for whole in pieces:
        for piece in (whole,) if whole.destination.size_bytes <= frame_bytes else _cut(whole, frame_bytes):
            frame.append(piece)
            filled_bytes += piece.destination.size_bytes
            if filled_bytes >= frame_bytes or len(frame) == _MAX_FRAME_PIECES:
                yield frame
                frame, filled_bytes = [], 0
    if frame:
        yield frame


def _cut(piece: Piece, max_bytes: int) -> Iterator[Piece]:
    source, (extent, offset_bytes, size_bytes) = piece
    for done_bytes in range(0, size_bytes, max_bytes):
        yield Piece(
            source + done_bytes,
            RegionSlice(extent, offset_bytes + done_bytes, min(max_bytes, size_bytes - done_bytes)),
        )
