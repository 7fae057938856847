"""The tcp transport: bytes follow their header on the link's own connection.

The receiver does the writing, so closing a window stops it at once. And a message sent after a write cannot
overtake it, so a write needs no acknowledgement.
"""

import asyncio
from collections.abc import Iterator, Sequence

from msgspec import Struct

from baton.transport.channel import Channel
from baton.transport.windows import Piece, Place, Region, Windows

_FRAME_BYTES = 2**20  # small enough that other messages and the event loop get their turn


class Write(Struct, frozen=True, tag=True):
    window: int
    places: list[Place]


class TcpTransport:
    name = "tcp"

    def __init__(self, channel: Channel, memory: memoryview) -> None:
        self._channel = channel
        self._memory = memory
        self._windows = Windows(memory)

    def open_window(self, window: int, regions: Sequence[Region]) -> None:
        self._windows.open(window, regions)

    def close_window(self, window: int) -> None:
        self._windows.close(window)

    async def write(self, window: int, pieces: Sequence[Piece]) -> None:
        """Return once the source may be reused. A message sent after that finds the bytes in place."""
        for frame in _frames(pieces):
            payload = [self._memory[source : source + place.size_bytes] for source, place in frame]
            self._channel.send(Write(window, [piece.place for piece in frame]), payload)
            await self._channel.flush()
            await asyncio.sleep(0)

    async def on_message(self, write: Write) -> None:
        for place in write.places:
            if write.window in self._windows:
                target = self._windows.view(write.window, place)
                await self._channel.receive_into(target, lambda: write.window in self._windows)
            else:
                for start in range(0, place.size_bytes, _FRAME_BYTES):
                    dropped = bytearray(min(_FRAME_BYTES, place.size_bytes - start))
                    await self._channel.receive_into(memoryview(dropped))
        await asyncio.sleep(0)


def _frames(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    frame: list[Piece] = []
    size_bytes = 0
    for piece in pieces:
        frame.append(piece)
        size_bytes += piece.place.size_bytes
        if size_bytes >= _FRAME_BYTES:
            yield frame
            frame, size_bytes = [], 0
    if frame:
        yield frame
