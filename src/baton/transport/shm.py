"""The shm transport: the receiver maps the sender's memory, and copies the byte ranges that the sender names.

The receiver does the writing, so closing a receive region stops it at once. A sender that gives up on a frozen receiver
may reuse the source. What is copied after that is wrong, but the link is closed, so it is never committed.
"""

import asyncio
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from baton.transport.channel import Channel, ChannelError
from baton.transport.receive_regions import Extent, Piece, ReceiveRegions, in_frames

_FRAME_BYTES = 16 * 2**20  # about a millisecond of the event loop's time


class CopyRequest(Struct, frozen=True, tag=True):
    region: int
    pieces: list[Piece]


class EndOfWrite(Struct, frozen=True, tag=True):
    pass


class Copied(Struct, frozen=True, tag=True):
    """Answers the oldest `EndOfWrite` that has no answer."""


class ShmTransport:
    name = "shm"
    message_type = CopyRequest | EndOfWrite | Copied

    def __init__(self, channel: Channel, memory: memoryview, peer_memory: memoryview | None = None) -> None:
        """Only the receiving end has `peer_memory`."""
        self._channel = channel
        self._memory = memory
        self._peer_memory = peer_memory or memoryview(b"")
        self._regions = ReceiveRegions()
        self._unanswered: deque[asyncio.Future[None]] = deque()

    def open_region(self, region: int, extents: Sequence[Extent]) -> None:
        self._regions.open(region, extents)

    async def close_region(self, region: int) -> None:
        self._regions.close(region)

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        for frame in in_frames(pieces, _FRAME_BYTES):
            self._channel.send(CopyRequest(region, frame))
        self._channel.send(EndOfWrite())
        self._unanswered.append(asyncio.get_running_loop().create_future())
        await self._channel.wait_for(self._unanswered[-1])

    async def on_message(self, message: CopyRequest | EndOfWrite | Copied) -> None:
        match message:
            case CopyRequest() if message.region in self._regions:
                await self._copy(message)
            case EndOfWrite():
                self._channel.send(Copied())
            case Copied() if self._unanswered:
                self._unanswered.popleft().set_result(None)

    async def close(self) -> None:
        self._memory = self._peer_memory = memoryview(b"")  # or a dead sender's pool would stay in memory

    async def _copy(self, message: CopyRequest) -> None:
        for start, destination in message.pieces:
            source = self._peer_memory[start : start + destination.size_bytes]
            if len(source) != destination.size_bytes:
                raise ChannelError("the sender named bytes outside its memory")
            self._memory[self._regions.locate(message.region, destination)] = source
        await asyncio.sleep(0)
