"""The receiving end of shm between two GPU pools. The sender only names byte ranges, so it uses `ShmTransport`."""

import asyncio
import os

from baton.errors import SetupError
from baton.memory.pool_bytes import DeviceMemory, Move, PeerMemory
from baton.runtime import net
from baton.transport.channel import Channel, ChannelError
from baton.transport.device_copier import DeviceCopier
from baton.transport.fd_passing import FdReceiver
from baton.transport.shm import CopyRequest, ShmTransport


class DeviceShmReceiver(ShmTransport):
    """The link reads its next message only when a copy has landed, so `Copied` is never early."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, memoryview(b""))
        self._copier = DeviceCopier(channel)
        self._peer: PeerMemory | None = None

    async def open_peer(self, memory: DeviceMemory, fd_receiver: FdReceiver) -> str | None:
        """Open the pool whose descriptor the sender has sent. On failure, release everything and return the reason."""

        def attempt(descriptor: int) -> str | None:
            try:
                self._peer = memory.open_peer(descriptor)
            except (RuntimeError, OSError, SetupError) as error:
                return str(error)
            finally:
                os.close(descriptor)
            return None

        try:
            problem = await self._copier.call(attempt, fd_receiver.collect())
        except OSError as error:
            problem = f"no handle came: {net.describe(error)}"
        except asyncio.CancelledError:
            await self.close()
            raise
        if problem is not None:
            await self.close()
        return problem

    async def close_region(self, region: int) -> None:
        await super().close_region(region)
        await self._copier.drain()

    async def close(self) -> None:
        self._copier.close(self._close_peer)

    def _close_peer(self) -> None:
        """Unmap the sender's pool, or a dead sender's GPU memory would not be free for its replacement."""
        peer, self._peer = self._peer, None
        if peer is not None:
            peer.close()

    async def _copy(self, message: CopyRequest) -> None:
        peer = self._peer
        if peer is None or any(start + destination.size_bytes > len(peer) for start, destination in message.pieces):
            raise ChannelError("the sender named bytes outside its memory")
        moves = [
            Move(start, self._regions.locate(message.region, destination).start, destination.size_bytes)
            for start, destination in message.pieces
        ]
        await self._copier.call(peer.pull, moves)
