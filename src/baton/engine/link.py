"""One connection between a decode and a prefill worker, shared by all of their handoffs."""

import asyncio
import socket
from collections.abc import Callable
from itertools import count

import msgspec
from msgspec import Struct

from baton.core.handoff.protocol import Message
from baton.fingerprint import Fingerprint
from baton.transport.channel import Channel, ChannelError
from baton.transport.tcp import TcpTransport, Write

_HEARTBEAT_S = 1.0
_MISSED_HEARTBEATS = 3


class Hello(Struct, frozen=True, tag=True):
    """The first message each way."""

    fingerprint: Fingerprint
    numerics_id: str


class Heartbeat(Struct, frozen=True, tag=True):
    pass


_HELLO = msgspec.msgpack.Decoder(Hello)
_TRAFFIC = msgspec.msgpack.Decoder(Message | Heartbeat | Write)
_numbers = count(1)


class Link:
    def __init__(self, channel: Channel, memory: memoryview, peer_hello: Hello) -> None:
        self.name = f"link {next(_numbers)}"
        self.peer_hello = peer_hello
        self.channel = channel
        self.transport = TcpTransport(channel, memory)

    @classmethod
    async def open(cls, sock: socket.socket, memory: memoryview, hello: Hello) -> "Link":
        channel = Channel(sock)
        try:
            channel.send(hello)
            return cls(channel, memory, await channel.receive(_HELLO))
        except BaseException:
            channel.close("the greeting failed")
            raise

    async def run(self, on_message: Callable[[Message], None]) -> str:
        """Deliver the peer's messages until the link is lost, and say why it was."""
        heartbeats = asyncio.create_task(self._beat())
        try:
            while True:
                match await self.channel.receive(_TRAFFIC):
                    case Heartbeat():
                        pass
                    case Write() as write:
                        await self.transport.on_message(write)
                    case message:
                        on_message(message)
        except ChannelError as error:
            return str(error)
        finally:
            heartbeats.cancel()
            self.channel.close("the link was closed")

    async def _beat(self) -> None:
        # Counting beats, not seconds, keeps a pause of this process from being blamed on the peer.
        missed, received_bytes = 0, self.channel.received_bytes
        while missed < _MISSED_HEARTBEATS:
            self.channel.send(Heartbeat())
            await asyncio.sleep(_HEARTBEAT_S)
            missed = missed + 1 if self.channel.received_bytes == received_bytes else 0
            received_bytes = self.channel.received_bytes
        self.channel.close(f"it has been silent for {missed * _HEARTBEAT_S:.0f} s")
