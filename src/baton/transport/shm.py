"""The shm transport: the receiver maps the sender's memory, and copies from it what the sender names.

The receiver does the writing, so closing a window stops it at once. A sender that gives up on a frozen receiver
may reuse the source: what is copied after that is wrong, but the link is closed, so it is never called good.
"""

import asyncio
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from baton.transport.channel import Channel, ChannelError
from baton.transport.windows import Piece, Region, Windows, in_frames

_FRAME_BYTES = 16 * 2**20  # about a millisecond of the event loop's time


class Copy(Struct, frozen=True, tag=True):
    window: int
    pieces: list[Piece]


class EndOfWrite(Struct, frozen=True, tag=True):
    pass


class Copied(Struct, frozen=True, tag=True):
    """Answers the oldest `EndOfWrite` that has no answer."""


class ShmTransport:
    name = "shm"
    message_type = Copy | EndOfWrite | Copied

    def __init__(self, channel: Channel, memory: memoryview, peer_memory: memoryview | None = None) -> None:
        """Only the receiving end has `peer_memory`."""
        self._channel = channel
        self._memory = memory
        self._peer_memory = peer_memory or memoryview(b"")
        self._windows = Windows()
        self._unanswered: deque[asyncio.Future[None]] = deque()

    def open_window(self, window: int, regions: Sequence[Region]) -> None:
        self._windows.open(window, regions)

    async def close_window(self, window: int) -> None:
        self._windows.close(window)

    async def write(self, window: int, pieces: Sequence[Piece]) -> None:
        for frame in in_frames(pieces, _FRAME_BYTES):
            self._channel.send(Copy(window, frame))
        self._channel.send(EndOfWrite())
        self._unanswered.append(asyncio.get_running_loop().create_future())
        await self._channel.wait_for(self._unanswered[-1])

    async def on_message(self, message: Copy | EndOfWrite | Copied) -> None:
        match message:
            case Copy() if message.window in self._windows:
                await self._copy(message)
            case EndOfWrite():
                self._channel.send(Copied())
            case Copied() if self._unanswered:
                self._unanswered.popleft().set_result(None)

    async def close(self) -> None:
        self._memory = self._peer_memory = memoryview(b"")  # or a dead sender's pool would stay in memory

    async def _copy(self, message: Copy) -> None:
        for start, place in message.pieces:
            source = self._peer_memory[start : start + place.size_bytes]
            if len(source) != place.size_bytes:
                raise ChannelError("the sender named bytes outside its memory")
            self._memory[self._windows.locate(message.window, place)] = source
        await asyncio.sleep(0)
