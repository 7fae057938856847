"""The receiving end of shm between two pools on devices. The sending end only names bytes, so it is the same."""

import asyncio
import os

from baton.errors import SetupError
from baton.memory.pool_bytes import DeviceMemory, Move, PeerMemory
from baton.runtime import net
from baton.transport.channel import Channel, ChannelError
from baton.transport.device_copier import DeviceCopier
from baton.transport.fd_passing import FdPassing
from baton.transport.shm import CopyRequest, ShmTransport


class DeviceShmReceiver(ShmTransport):
    """The link reads its next message only when a copy has landed, so `Copied` is never early."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, memoryview(b""))
        self._copier = DeviceCopier(channel)
        self._peer: PeerMemory | None = None

    async def open_peer(self, memory: DeviceMemory, mailbox: FdPassing) -> str | None:
        """Open the pool that the sender has posted. If that fails, say why, and hold nothing."""

        def attempt(descriptor: int) -> str | None:
            try:
                self._peer = memory.open_peer(descriptor)
            except (RuntimeError, OSError, SetupError) as error:
                return str(error)
            finally:
                os.close(descriptor)
            return None

        try:
            problem = await self._copier.call(attempt, mailbox.collect())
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
        self._copier.close(self._let_go)

    def _let_go(self) -> None:
        """Or a dead sender's pool would stay on its device, in the way of the worker that replaces it."""
        peer, self._peer = self._peer, None
        if peer is not None:
            peer.close()

    async def _copy(self, message: CopyRequest) -> None:
        peer = self._peer
        if peer is None or any(start + place.size_bytes > len(peer) for start, place in message.pieces):
            raise ChannelError("the sender named bytes outside its memory")
        moves = [
            Move(start, self._regions.locate(message.region, place).start, place.size_bytes)
            for start, place in message.pieces
        ]
        await self._copier.call(peer.pull, moves)
