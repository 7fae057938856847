"""The tcp transport for a GPU pool: the same bytes on the wire, copied through pinned staging buffers.

The link reads its next message only when a frame has landed, so here too no message overtakes a write.
"""

import asyncio
from collections.abc import Sequence
from itertools import accumulate

from baton.memory.pool_bytes import DeviceMemory, Move, StagingBuffer
from baton.transport.channel import Channel
from baton.transport.device_copier import DeviceCopier
from baton.transport.receive_regions import Extent, Piece, ReceiveRegions, in_frames
from baton.transport.tcp import FRAME_BYTES, Write

_STAGING_BYTES = 2 * FRAME_BYTES  # a frame's last piece may take it past its size


class StagedTcpTransport:
    name = "tcp"
    message_type = Write

    def __init__(self, channel: Channel, memory: DeviceMemory) -> None:
        self._channel = channel
        self._memory = memory
        self._regions = ReceiveRegions()
        self._copier = DeviceCopier(channel)
        self._write_lock = asyncio.Lock()  # guards the two outgoing buffers
        # Each is pinned at its first use, since most links carry pages one way only.
        self._incoming: StagingBuffer | None = None
        self._filling: StagingBuffer | None = None
        self._sending: StagingBuffer | None = None  # the channel may still be reading it

    def open_region(self, region: int, extents: Sequence[Extent]) -> None:
        self._regions.open(region, extents)

    async def close_region(self, region: int) -> None:
        self._regions.close(region)
        await self._copier.drain()

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        for frame in in_frames(pieces, FRAME_BYTES):
            *starts, size_bytes = _buffer_offsets(frame)
            moves = [
                Move(source, start, destination.size_bytes)
                for (source, destination), start in zip(frame, starts, strict=True)
            ]
            async with self._write_lock:
                staging = self._filling = self._filling or await self._new_buffer()
                await self._copier.call(staging.download, moves)
                await self._channel.flush()
                self._channel.send(Write(region, [piece.destination for piece in frame]), [staging.buffer[:size_bytes]])
                self._filling, self._sending = self._sending, staging
        await self._channel.flush()

    async def on_message(self, message: Write) -> None:
        region = message.region
        if region in self._regions:
            for destination in message.destinations:  # refuse at once, not after bytes that may never come
                self._regions.locate(region, destination)
        staging = self._incoming = self._incoming or await self._new_buffer()
        # The sender's frames may be larger than the staging buffer.
        for frame in in_frames([Piece(0, destination) for destination in message.destinations], FRAME_BYTES):
            *starts, size_bytes = _buffer_offsets(frame)
            await self._channel.receive_into(staging.buffer[:size_bytes])
            if region in self._regions:
                moves = [
                    Move(start, self._regions.locate(region, destination).start, destination.size_bytes)
                    for (_, destination), start in zip(frame, starts, strict=True)
                ]
                await self._copier.call(staging.upload, moves)
            else:
                await asyncio.sleep(0)

    async def close(self) -> None:
        self._copier.close()
        self._incoming = self._filling = self._sending = None

    async def _new_buffer(self) -> StagingBuffer:
        return await self._copier.call(self._memory.new_staging_buffer, _STAGING_BYTES)


def _buffer_offsets(frame: Sequence[Piece]) -> list[int]:
    """Each piece's offset in the staging buffer, followed by the frame's size."""
    return list(accumulate((piece.destination.size_bytes for piece in frame), initial=0))
