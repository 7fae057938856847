"""The tcp transport: bytes follow their header on the link's own connection.

The receiver does the writing, so closing a window stops it at once. And a message sent after a write cannot
overtake it, so a write needs no acknowledgement.
"""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from baton.transport.channel import Channel
from baton.transport.windows import Piece, Place, Region, Windows, in_frames

FRAME_BYTES = 4 * 2**20


class Write(Struct, frozen=True, tag=True):
    window: int
    places: list[Place]


class TcpTransport:
    name = "tcp"
    message_type = Write

    def __init__(self, channel: Channel, memory: memoryview) -> None:
        self._channel = channel
        self._memory = memory
        self._windows = Windows()

    def open_window(self, window: int, regions: Sequence[Region]) -> None:
        self._windows.open(window, regions)

    async def close_window(self, window: int) -> None:
        self._windows.close(window)

    async def write(self, window: int, pieces: Sequence[Piece]) -> None:
        for frame in in_frames(pieces, FRAME_BYTES):
            payload = [self._memory[source : source + place.size_bytes] for source, place in frame]
            self._channel.send(Write(window, [piece.place for piece in frame]), payload)
            await self._channel.flush()
            await asyncio.sleep(0)

    async def on_message(self, message: Write) -> None:
        for place in message.places:
            if message.window in self._windows:
                target = self._memory[self._windows.locate(message.window, place)]
                await self._channel.receive_into(target, lambda: message.window in self._windows)
            else:
                for start in range(0, place.size_bytes, FRAME_BYTES):
                    dropped = bytearray(min(FRAME_BYTES, place.size_bytes - start))
                    await self._channel.receive_into(memoryview(dropped))
        await asyncio.sleep(0)

    async def close(self) -> None:
        self._memory = memoryview(b"")
