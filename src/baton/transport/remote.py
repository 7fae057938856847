"""The transport for one-sided writes (Mooncake, NIXL), in which the sender writes the receiver's memory.

The receiver cannot stop such a write, and neither does a timeout. So a receive region is closed only when the sender
says that its writes have drained. If the link is lost first, the region's pages stay out of use until the sender is
known, in some other way, to have stopped.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial

from msgspec import Struct

from baton.transport.channel import Channel, ChannelError
from baton.transport.library import Endpoint, EndpointThread, LibraryError, RemoteCopy
from baton.transport.receive_regions import Count, Extent, Piece, ReceiveRegions, in_frames

_FRAME_BYTES = 16 * 2**20  # the most that is still written after the sender learns that a region is closing


class Target(Struct, frozen=True, tag=True):
    """How to write to the receiver."""

    contact: bytes
    base_address: int
    gpu_index: Count | None = None


class Opened(Struct, frozen=True, tag=True):
    region: int
    extents: Sequence[Extent]


class Closing(Struct, frozen=True, tag=True):
    region: int


class Drained(Struct, frozen=True, tag=True):
    region: int


class RemoteReceiver:
    message_type = Drained

    def __init__(
        self,
        name: str,
        channel: Channel,
        endpoint: Endpoint,
        thread: EndpointThread,
        until_sender_stops: Callable[[], Awaitable[None]],
    ) -> None:
        self.name = name
        self._channel = channel
        self._endpoint = endpoint
        self._thread = thread
        self._until_sender_stops = until_sender_stops
        self._drained: dict[int, asyncio.Future[None]] = {}  # for each region in which a write may land
        self._progress_task: asyncio.Task[None] | None = None
        self._sender_stopped = asyncio.Event()

    def open_region(self, region: int, extents: Sequence[Extent]) -> None:
        if self._channel.is_closed:  # the sender will never hear of it
            return
        self._drained[region] = asyncio.get_running_loop().create_future()
        self._channel.send(Opened(region, extents))
        if self._progress_task is None and (progress := self._endpoint.progress):
            self._progress_task = asyncio.create_task(self._thread.repeat(progress))

    async def close_region(self, region: int) -> None:
        if drained := self._drained.get(region):
            self._channel.send(Closing(region))
            try:
                await self._channel.wait_for(drained)
            except ChannelError:
                await self._sender_stopped.wait()

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        raise ChannelError("this end of the link only receives")

    async def on_message(self, message: Drained) -> None:
        if drained := self._drained.pop(message.region, None):
            drained.set_result(None)
        if not self._drained:
            self._stop_progress()

    async def close(self) -> None:
        try:
            if self._drained:
                await self._until_sender_stops()
            self._sender_stopped.set()
        finally:
            self._stop_progress()
            self._thread.close(self._endpoint)

    def _stop_progress(self) -> None:
        if self._progress_task is not None:
            self._progress_task.cancel()
            self._progress_task = None


class RemoteSender:
    message_type = Opened | Closing

    def __init__(
        self,
        name: str,
        channel: Channel,
        endpoint: Endpoint,
        thread: EndpointThread,
        base_address: int,
        target: Target,
        on_stopped: Callable[[], object],
    ) -> None:
        """`on_stopped` is called once the link is closed and none of its writes can land any more."""
        self.name = name
        self._channel = channel
        self._endpoint = endpoint
        self._thread = thread
        self._base_address = base_address
        self._target = target
        self._on_stopped = on_stopped
        self._regions = ReceiveRegions()
        self._write_lock = asyncio.Lock()  # held while the library has a write under way
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_failed = False

    def open_region(self, region: int, extents: Sequence[Extent]) -> None:
        raise ChannelError("this end of the link only sends")

    async def close_region(self, region: int) -> None:
        raise ChannelError("this end of the link only sends")

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        # The write gets its own task, since it must be polled to its end even if the caller is cancelled.
        await self._channel.wait_for(self._spawn(self._write(region, pieces)))

    async def on_message(self, message: Opened | Closing) -> None:
        if isinstance(message, Opened):
            self._regions.open(message.region, message.extents)
        else:
            self._regions.close(message.region)
            self._spawn(self._confirm_drained(message.region))

    async def close(self) -> None:
        try:
            await asyncio.gather(*self._tasks)
            if not self._has_failed:
                self._on_stopped()
        finally:
            self._thread.close(self._endpoint)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _write(self, region: int, pieces: Sequence[Piece]) -> None:
        try:
            for frame in in_frames(pieces, _FRAME_BYTES):
                async with self._write_lock:
                    if self._channel.is_closed or region not in self._regions:
                        return
                    copies = [self._copy_of(region, piece) for piece in frame]
                    start = partial(self._endpoint.start_write, self._target.contact, self._target.gpu_index, copies)
                    await self._thread.poll(await self._thread.call(start))
        except ChannelError as error:
            self._channel.close(str(error))
        except LibraryError as error:
            self._has_failed = True
            self._channel.close(f"a {self.name} write failed: {error}")

    def _copy_of(self, region: int, piece: Piece) -> RemoteCopy:
        target_address = self._target.base_address + self._regions.locate(region, piece.destination).start
        return RemoteCopy(self._base_address + piece.source_offset_bytes, target_address, piece.destination.size_bytes)

    async def _confirm_drained(self, region: int) -> None:
        async with self._write_lock:  # a write that fails closes the channel before this gets the lock
            self._channel.send(Drained(region))
