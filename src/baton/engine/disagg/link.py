"""One connection between a decode and a prefill worker, shared by all of their handoffs."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import count

import msgspec
from msgspec import Struct

from baton.core.handoff.protocol import Message
from baton.http.fingerprint import Fingerprint
from baton.layout.parallel import Parallelism, Shard
from baton.transport.channel import Channel, ChannelError
from baton.transport.protocol import Transport

# Covers the messages between workers and the RPCs between ranks. Class and method names travel in both, so renaming
# one needs a new version.
PROTOCOL_VERSION = 7


class Hello(Struct, frozen=True, tag=True):
    """A worker's description of its model, which it sends in the handshake."""

    fingerprint: Fingerprint
    numerics_id: str
    sizes: Parallelism = Parallelism()
    mixes_numerics: bool = False  # its pages may come from workers with other numerics


class LinkPurpose(Struct, frozen=True):
    pairing: str = ""
    replica: int = 0  # of the prefill worker, for a control link
    shard: Shard | None = None  # of the decode rank, for a link that carries pages

    @property
    def is_control(self) -> bool:
        return self.shard is None


class Paired(Struct, frozen=True, tag=True):
    """Decode's ranks are linked to prefill's, over these transports."""

    transport_names: list[str]


class Heartbeat(Struct, frozen=True, tag=True):
    wants_echo: bool = False


class HeartbeatReply(Struct, frozen=True, tag=True):
    pass


_numbers = count(1)


class Link:
    def __init__(
        self, channel: Channel, purpose: LinkPurpose, transport: Transport, peer_hello: Hello, peer_instance: str
    ) -> None:
        self.name = f"link {next(_numbers)}"
        self.channel = channel
        self.purpose = purpose
        self.transport = transport
        self.peer_hello = peer_hello
        self.peer_instance = peer_instance
        self.transport_names: list[str] = []  # on a control link: the transports of all of the pairing's links
        self.regions_opened = 0
        self._awaited_replies: deque[asyncio.Future[None]] = deque()

    async def barrier(self) -> None:
        """Return once the peer has handled all that was sent, so that another link may rely on it."""
        self._awaited_replies.append(reply := asyncio.get_running_loop().create_future())
        self.channel.send(Heartbeat(wants_echo=True))
        await self.channel.wait_for(reply)

    async def run(self, on_message: Callable[[Message], None]) -> str:
        """Deliver the peer's messages until the link is lost, and say why it was."""
        decoder = msgspec.msgpack.Decoder(Message | Paired | Heartbeat | HeartbeatReply | self.transport.message_type)
        heartbeats = asyncio.create_task(self.channel.keep_alive(Heartbeat()))
        reason = "the link was closed"
        try:
            while True:
                match message := await self.channel.receive(decoder):
                    case _ if isinstance(message, Message):
                        on_message(message)
                    case Paired():
                        self.transport_names = message.transport_names
                    case Heartbeat():
                        if message.wants_echo:
                            self.channel.send(HeartbeatReply())
                    case HeartbeatReply():
                        if self._awaited_replies:
                            self._awaited_replies.popleft().set_result(None)
                    case _:
                        await self.transport.on_message(message)
        except ChannelError as error:
            reason = str(error)
        finally:
            heartbeats.cancel()
            self.channel.close(reason)
        return reason
