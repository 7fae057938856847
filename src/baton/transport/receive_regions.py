"""The only memory that a peer can name: the regions that this worker has opened to it."""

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
    """Some bytes of one of a window's regions."""

    extent: Count
    offset_bytes: Count
    size_bytes: Count


class Piece(NamedTuple):
    """One copy, from the writer's own memory into a window."""

    source_offset_bytes: Count
    place: RegionSlice


class ReceiveRegions:
    def __init__(self) -> None:
        self._extents: dict[int, Sequence[Extent]] = {}

    def __contains__(self, region: int) -> bool:
        return region in self._extents

    def open(self, region: int, extents: Sequence[Extent]) -> None:
        self._extents[region] = extents

    def close(self, region: int) -> None:
        self._extents.pop(region, None)

    def locate(self, region: int, place: RegionSlice) -> slice:
        """Where a place in an open window lies in the receiver's memory."""
        extents = self._extents[region]
        if place.extent >= len(extents) or place.offset_bytes + place.size_bytes > extents[place.extent].size_bytes:
            raise ChannelError("the sender tried to write outside its window")
        start = extents[place.extent].offset_bytes + place.offset_bytes
        return slice(start, start + place.size_bytes)


def in_frames(pieces: Sequence[Piece], frame_bytes: int) -> Iterator[list[Piece]]:
    """Group small pieces and cut large ones, so that other work gets its turn between frames of about this size."""
    frame: list[Piece] = []
    filled_bytes = 0
    for whole in pieces:
        for piece in (whole,) if whole.place.size_bytes <= frame_bytes else _cut(whole, frame_bytes):
            frame.append(piece)
            filled_bytes += piece.place.size_bytes
            if filled_bytes >= frame_bytes or len(frame) == _MAX_FRAME_PIECES:
                yield frame
                frame, filled_bytes = [], 0
    if frame:
        yield frame


def _cut(piece: Piece, most_bytes: int) -> Iterator[Piece]:
    source, (extent, offset_bytes, size_bytes) = piece
    for done_bytes in range(0, size_bytes, most_bytes):
        yield Piece(
            source + done_bytes,
            RegionSlice(extent, offset_bytes + done_bytes, min(most_bytes, size_bytes - done_bytes)),
        )
