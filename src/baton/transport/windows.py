"""The only memory that a peer can name: the regions that this worker has opened to it."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

from baton.transport.channel import ChannelError

Count = Annotated[int, Meta(ge=0)]


class Region(NamedTuple):
    offset_bytes: int
    size_bytes: int


class Place(NamedTuple):
    """Some bytes of one of a window's regions."""

    region: Count
    offset_bytes: Count
    size_bytes: Count


class Piece(NamedTuple):
    """One copy, from the writer's own memory into a window."""

    source_offset_bytes: int
    place: Place


class Windows:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._regions: dict[int, Sequence[Region]] = {}

    def __contains__(self, window: int) -> bool:
        return window in self._regions

    def open(self, window: int, regions: Sequence[Region]) -> None:
        self._regions[window] = regions

    def close(self, window: int) -> None:
        del self._regions[window]

    def view(self, window: int, place: Place) -> memoryview:
        regions = self._regions[window]
        if place.region >= len(regions) or place.offset_bytes + place.size_bytes > regions[place.region].size_bytes:
            raise ChannelError("the peer tried to write outside its window")
        start = regions[place.region].offset_bytes + place.offset_bytes
        return self._memory[start : start + place.size_bytes]
