"""The tcp transport for a pool on a device: the same bytes on the wire, by way of pinned buffers.

The link reads its next message only when a frame has landed, so still nothing overtakes a write.
"""

import asyncio
from collections.abc import Sequence
from itertools import accumulate

from baton.backends.pool_bytes import DeviceMemory, Move, Stage
from baton.transport.channel import Channel
from baton.transport.copier import Copier
from baton.transport.tcp import FRAME_BYTES, Write
from baton.transport.windows import Piece, Region, Windows, in_frames

_STAGE_BYTES = 2 * FRAME_BYTES  # a frame's last piece may take it past its size


class StagedTcpTransport:
    name = "tcp"
    message_type = Write

    def __init__(self, channel: Channel, memory: DeviceMemory) -> None:
        self._channel = channel
        self._memory = memory
        self._windows = Windows()
        self._copier = Copier(channel)
        self._turn = asyncio.Lock()  # of the writes, at the two stages that go out
        # Each is pinned at its first use, since most links carry pages one way only.
        self._incoming: Stage | None = None
        self._filling: Stage | None = None
        self._leaving: Stage | None = None  # the channel may still be reading it

    def open_window(self, window: int, regions: Sequence[Region]) -> None:
        self._windows.open(window, regions)

    async def close_window(self, window: int) -> None:
        self._windows.close(window)
        await self._copier.drain()

    async def write(self, window: int, pieces: Sequence[Piece]) -> None:
        for frame in in_frames(pieces, FRAME_BYTES):
            *starts, size_bytes = _starts_in_stage(frame)
            moves = [
                Move(source, start, place.size_bytes) for (source, place), start in zip(frame, starts, strict=True)
            ]
            async with self._turn:
                stage = self._filling = self._filling or await self._new_stage()
                await self._copier.call(stage.download, moves)
                await self._channel.flush()
                self._channel.send(Write(window, [piece.place for piece in frame]), [stage.buffer[:size_bytes]])
                self._filling, self._leaving = self._leaving, stage
        await self._channel.flush()

    async def on_message(self, message: Write) -> None:
        window = message.window
        if window in self._windows:
            for place in message.places:  # refuse at once, not after bytes that may never come
                self._windows.locate(window, place)
        stage = self._incoming = self._incoming or await self._new_stage()
        # The sender's frames need not fit the stage.
        for frame in in_frames([Piece(0, place) for place in message.places], FRAME_BYTES):
            *starts, size_bytes = _starts_in_stage(frame)
            await self._channel.receive_into(stage.buffer[:size_bytes])
            if window in self._windows:
                moves = [
                    Move(start, self._windows.locate(window, place).start, place.size_bytes)
                    for (_, place), start in zip(frame, starts, strict=True)
                ]
                await self._copier.call(stage.upload, moves)
            else:
                await asyncio.sleep(0)

    async def close(self) -> None:
        self._copier.close()
        self._incoming = self._filling = self._leaving = None

    async def _new_stage(self) -> Stage:
        return await self._copier.call(self._memory.new_stage, _STAGE_BYTES)


def _starts_in_stage(frame: Sequence[Piece]) -> list[int]:
    """And last, where the frame ends."""
    return list(accumulate((piece.place.size_bytes for piece in frame), initial=0))
