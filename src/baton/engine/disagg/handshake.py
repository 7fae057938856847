"""The handshake that opens a link, and the inquiry whether the sender on a lost link has stopped writing."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from msgspec import Struct

from baton.engine.disagg.auth import authenticate_as_caller, authenticate_as_listener
from baton.engine.disagg.link import Hello, Link, LinkPurpose
from baton.runtime import net
from baton.transport.channel import MISSED_HEARTBEATS, Channel, ChannelError
from baton.transport.protocol import Transport
from baton.transport.selection import Transports
from baton.transport.tcp import TcpTransport

logger = logging.getLogger(__name__)

PAIRING_TIMEOUT_S = 5.0
_INQUIRY_INTERVAL_S = 1.0


# These two carry the protocol's version. Their tags never change, so that any other version is refused by name.
class LinkRequest(Struct, frozen=True, tag="Call"):
    hello: Hello
    instance: str
    link_id: str
    purpose: LinkPurpose = LinkPurpose()
    is_inquiry: bool = False  # opens no link, and asks whether the writes of the lost `link_id` have ended


class LinkReply(Struct, frozen=True, tag="Answer"):
    hello: Hello
    instance: str
    has_stopped_writing: bool = False


class Handshaker:
    def __init__(
        self, hello: Hello, key: str | None, transports: Transports, missed_beats_allowed: float = MISSED_HEARTBEATS
    ) -> None:
        self.hello = hello
        self._key = key
        self._transports = transports
        self._missed_beats_allowed = missed_beats_allowed
        self._instance = secrets.token_hex(8)  # tells this process from an earlier one at the same address

    async def call(self, ip: str, port: int, purpose: LinkPurpose) -> Link:
        """Open a link on which this worker receives KV."""
        link_id = secrets.token_hex(16)
        with _closed_on_failure(self._channel(await net.connect(ip, port))) as channel:
            reply = await self._ask(channel, LinkRequest(self.hello, self._instance, link_id, purpose))
            if purpose.is_control:
                return Link(channel, purpose, _no_transport(channel), reply.hello, reply.instance)
            until_sender_stops = partial(self._until_sender_stops, ip, port, reply.instance, link_id)
            transport = await self._transports.for_receiving(channel, until_sender_stops)
            return Link(channel, purpose, transport, reply.hello, reply.instance)

    async def answer(self, sock: socket.socket) -> Link | None:
        """Accept a link on which this worker sends KV. Returns None if the caller only made an inquiry."""
        with _closed_on_failure(self._channel(sock)) as channel:
            await authenticate_as_listener(channel, self._key)
            request = await channel.expect(LinkRequest)
            if request.is_inquiry:
                channel.send(LinkReply(self.hello, self._instance, self._transports.stop_writing(request.link_id)))
                channel.close("the inquiry is answered")
                return None
            channel.send(LinkReply(self.hello, self._instance))
            is_control = request.purpose.is_control
            transport = (
                _no_transport(channel) if is_control else await self._transports.for_sending(channel, request.link_id)
            )
            return Link(channel, request.purpose, transport, request.hello, request.instance)

    def _channel(self, sock: socket.socket) -> Channel:
        channel = Channel(sock)
        channel.missed_beats_allowed = self._missed_beats_allowed
        return channel

    async def _ask(self, channel: Channel, request: LinkRequest) -> LinkReply:
        await authenticate_as_caller(channel, self._key)
        channel.send(request)
        return await channel.expect(LinkReply)

    async def _until_sender_stops(self, ip: str, port: int, instance: str, link_id: str) -> None:
        """Ask until the sender is gone or has stopped. A timeout is unsafe: a frozen sender resumes its writes."""
        logger.warning("holding KV pages until the lost prefill worker on %s is gone or has stopped writing", ip)
        inquiry = LinkRequest(self.hello, self._instance, link_id, is_inquiry=True)
        while True:
            with suppress(OSError, ChannelError):
                reply = await self._inquire(ip, port, inquiry)
                if reply is None or reply.instance != instance:
                    await asyncio.sleep(_INQUIRY_INTERVAL_S)  # lets its last writes land
                    return
                if reply.has_stopped_writing:
                    return
            await asyncio.sleep(_INQUIRY_INTERVAL_S)

    async def _inquire(self, ip: str, port: int, inquiry: LinkRequest) -> LinkReply | None:
        """None if nothing listens there any more. A worker keeps its port for as long as it lives."""
        async with asyncio.timeout(PAIRING_TIMEOUT_S):
            try:
                channel = Channel(await net.connect(ip, port))
            except ConnectionRefusedError:
                return None
            with closing(channel):
                return await self._ask(channel, inquiry)


def _no_transport(channel: Channel) -> Transport:
    """A control link's transport. It has no memory and no receive region, so it drops all writes."""
    return TcpTransport(channel, memoryview(b""))


@contextmanager
def _closed_on_failure(channel: Channel) -> Iterator[Channel]:
    try:
        yield channel
    except BaseException:
        channel.close("the handshake failed")
        raise
