"""One connection between a decode and a prefill worker, shared by all of their handoffs."""

import asyncio
from collections.abc import Callable
from itertools import count

import msgspec
from msgspec import Struct

from baton.core.handoff.protocol import Message
from baton.fingerprint import Fingerprint
from baton.transport.channel import Channel, ChannelError
from baton.transport.protocol import Transport

_HEARTBEAT_S = 1.0
_MISSED_HEARTBEATS = 3


class Hello(Struct, frozen=True, tag=True):
    """What a worker says of its model when a link is made."""

    fingerprint: Fingerprint
    numerics_id: str


class Heartbeat(Struct, frozen=True, tag=True):
    pass


_numbers = count(1)


class Link:
    def __init__(self, channel: Channel, transport: Transport, peer_hello: Hello, peer_instance: str) -> None:
        self.name = f"link {next(_numbers)}"
        self.channel = channel
        self.transport = transport
        self.peer_hello = peer_hello
        self.peer_instance = peer_instance
        self.windows_opened = 0

    async def run(self, on_message: Callable[[Message], None]) -> str:
        """Deliver the peer's messages until the link is lost, and say why it was."""
        decoder = msgspec.msgpack.Decoder(Message | Heartbeat | self.transport.message_type)
        heartbeats = asyncio.create_task(self._beat())
        reason = "the link was closed"
        try:
            while True:
                message = await self.channel.receive(decoder)
                if isinstance(message, Message):
                    on_message(message)
                elif not isinstance(message, Heartbeat):
                    await self.transport.on_message(message)
        except ChannelError as error:
            reason = str(error)
        finally:
            heartbeats.cancel()
            self.channel.close(reason)
        return reason

    async def _beat(self) -> None:
        # Counting beats, not seconds, keeps a pause of this process from being blamed on the peer.
        missed, received_bytes = 0, self.channel.received_bytes
        while missed < _MISSED_HEARTBEATS:
            self.channel.send(Heartbeat())
            await asyncio.sleep(_HEARTBEAT_S)
            missed = missed + 1 if self.channel.received_bytes == received_bytes else 0
            received_bytes = self.channel.received_bytes
        self.channel.close(f"it has been silent for {missed * _HEARTBEAT_S:.0f} s")
