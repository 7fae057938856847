"""The tcp transport for a pool on a device: the same bytes on the wire, by way of pinned buffers.

The link reads its next message only when a frame has landed, so still nothing overtakes a write.
"""

import asyncio
from collections.abc import Sequence
from itertools import accumulate

from baton.memory.pool_bytes import DeviceMemory, Move, StagingBuffer
from baton.transport.channel import Channel
from baton.transport.device_copier import DeviceCopier
from baton.transport.receive_regions import Extent, Piece, ReceiveRegions, in_frames
from baton.transport.tcp import FRAME_BYTES, Write

_STAGE_BYTES = 2 * FRAME_BYTES  # a frame's last piece may take it past its size


class StagedTcpTransport:
    name = "tcp"
    message_type = Write

    def __init__(self, channel: Channel, memory: DeviceMemory) -> None:
        self._channel = channel
        self._memory = memory
        self._regions = ReceiveRegions()
        self._copier = DeviceCopier(channel)
        self._turn = asyncio.Lock()  # of the writes, at the two stages that go out
        # Each is pinned at its first use, since most links carry pages one way only.
        self._incoming: StagingBuffer | None = None
        self._filling: StagingBuffer | None = None
        self._leaving: StagingBuffer | None = None  # the channel may still be reading it

    def open_region(self, region: int, extents: Sequence[Extent]) -> None:
        self._regions.open(region, extents)

    async def close_region(self, region: int) -> None:
        self._regions.close(region)
        await self._copier.drain()

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        for frame in in_frames(pieces, FRAME_BYTES):
            *starts, size_bytes = _starts_in_stage(frame)
            moves = [
                Move(source, start, place.size_bytes) for (source, place), start in zip(frame, starts, strict=True)
            ]
            async with self._turn:
                stage = self._filling = self._filling or await self._new_stage()
                await self._copier.call(stage.download, moves)
                await self._channel.flush()
                self._channel.send(Write(region, [piece.place for piece in frame]), [stage.buffer[:size_bytes]])
                self._filling, self._leaving = self._leaving, stage
        await self._channel.flush()

    async def on_message(self, message: Write) -> None:
        region = message.region
        if region in self._regions:
            for place in message.places:  # refuse at once, not after bytes that may never come
                self._regions.locate(region, place)
        stage = self._incoming = self._incoming or await self._new_stage()
        # The sender's frames need not fit the stage.
        for frame in in_frames([Piece(0, place) for place in message.places], FRAME_BYTES):
            *starts, size_bytes = _starts_in_stage(frame)
            await self._channel.receive_into(stage.buffer[:size_bytes])
            if region in self._regions:
                moves = [
                    Move(start, self._regions.locate(region, place).start, place.size_bytes)
                    for (_, place), start in zip(frame, starts, strict=True)
                ]
                await self._copier.call(stage.upload, moves)
            else:
                await asyncio.sleep(0)

    async def close(self) -> None:
        self._copier.close()
        self._incoming = self._filling = self._leaving = None

    async def _new_stage(self) -> StagingBuffer:
        return await self._copier.call(self._memory.new_stage, _STAGE_BYTES)


def _starts_in_stage(frame: Sequence[Piece]) -> list[int]:
    """And last, where the frame ends."""
    return list(accumulate((piece.place.size_bytes for piece in frame), initial=0))
