"""The tcp transport: bytes follow their header on the link's own connection.

The receiver does the writing, so closing a receive region stops it at once. A message sent after a write cannot
overtake it, so a write needs no acknowledgement.
"""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from baton.transport.channel import Channel
from baton.transport.receive_regions import Extent, Piece, ReceiveRegions, RegionSlice, in_frames

FRAME_BYTES = 4 * 2**20


class Write(Struct, frozen=True, tag=True):
    region: int
    destinations: list[RegionSlice]


class TcpTransport:
    name = "tcp"
    message_type = Write

    def __init__(self, channel: Channel, memory: memoryview) -> None:
        self._channel = channel
        self._memory = memory
        self._regions = ReceiveRegions()

    def open_region(self, region: int, extents: Sequence[Extent]) -> None:
        self._regions.open(region, extents)

    async def close_region(self, region: int) -> None:
        self._regions.close(region)

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        for frame in in_frames(pieces, FRAME_BYTES):
            payload = [self._memory[source : source + destination.size_bytes] for source, destination in frame]
            self._channel.send(Write(region, [piece.destination for piece in frame]), payload)
            await self._channel.flush()
            await asyncio.sleep(0)

    async def on_message(self, message: Write) -> None:
        for destination in message.destinations:
            if message.region in self._regions:
                target = self._memory[self._regions.locate(message.region, destination)]
                await self._channel.receive_into(target, lambda: message.region in self._regions)
            else:
                for start in range(0, destination.size_bytes, FRAME_BYTES):
                    dropped = bytearray(min(FRAME_BYTES, destination.size_bytes - start))
                    await self._channel.receive_into(memoryview(dropped))
        await asyncio.sleep(0)

    async def close(self) -> None:
        self._memory = memoryview(b"")
