"""How the two ends of a link agree on a transport: the receiver says what it wants, and the sender chooses."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from importlib.util import find_spec

from msgspec import Struct

from baton.errors import SetupError
from baton.transport.channel import Channel, ChannelError
from baton.transport.library import Endpoint, EndpointThread, Library, LibraryError, address_of
from baton.transport.mailbox import Mailbox, MailboxName, post
from baton.transport.mooncake import Mooncake
from baton.transport.nixl import Nixl
from baton.transport.protocol import Transport
from baton.transport.remote import RemoteReceiver, RemoteSender, Target
from baton.transport.shm import ShmTransport
from baton.transport.tcp import TcpTransport

_FLAG = "--disaggregation-transfer-backend"
_LIBRARIES: dict[str, Callable[[memoryview, str, str | None], Library]] = {"mooncake": Mooncake, "nixl": Nixl}


class Wish(Struct, frozen=True, tag=True):
    backend: str
    mailbox: MailboxName


class Chosen(Struct, frozen=True, tag=True):
    backend: str


def check_backend(backend: str, devices: str | None) -> None:
    if devices and backend not in _LIBRARIES:
        raise SetupError(f"--disaggregation-ib-device does nothing with {backend}; pass {_FLAG} mooncake or nixl")
    if backend in _LIBRARIES and find_spec(backend) is None:
        raise SetupError(f'{_FLAG} {backend} needs an extra; in a clone of Baton, run: pip install ".[{backend}]"')
    if backend == "shm" and sys.platform != "linux":
        raise SetupError(f"{_FLAG} shm needs Linux; pass tcp")


class Transports:
    """Makes a transport over this worker's memory for each of its links."""

    def __init__(self, backend: str, memory: memoryview, descriptor: int | None) -> None:
        """`descriptor` is the file behind `memory`, without which this worker cannot send over shm."""
        self.memory = memory
        self._backend = backend
        self._descriptor = descriptor
        self._library: Library | None = None
        self._remote_writers: dict[str, Channel] = {}  # by link id, for as long as a write may land

    async def start(self, host: str, devices: str | None) -> None:
        if self._library is None and self._backend in _LIBRARIES:
            self._library = await asyncio.to_thread(_LIBRARIES[self._backend], self.memory, host, devices)

    async def for_receiving(self, channel: Channel, until_sender_stops: Callable[[], Awaitable[None]]) -> Transport:
        with Mailbox() as mailbox:
            channel.send(Wish(self._backend, mailbox.name))
            chosen = (await channel.expect(Chosen)).backend
            if chosen not in _acceptable(self._backend):
                raise ChannelError(f"the sender chose {chosen!r}, and {_FLAG} is {self._backend} here")
            if chosen == "shm":
                return ShmTransport(channel, self.memory, mailbox.map_posted())
        if self._library is None:
            return TcpTransport(channel, self.memory)
        endpoint, thread = await _open_endpoint(self._library)
        channel.send(Target(endpoint.contact, address_of(self.memory)))
        return RemoteReceiver(chosen, channel, endpoint, thread, until_sender_stops)

    async def for_sending(self, channel: Channel, link_id: str) -> Transport:
        chosen = self._choose(channel, await channel.expect(Wish))
        channel.send(Chosen(chosen))
        if self._library is None:
            return ShmTransport(channel, self.memory) if chosen == "shm" else TcpTransport(channel, self.memory)
        target = await channel.expect(Target)
        endpoint, thread = await _open_endpoint(self._library)
        self._remote_writers[link_id] = channel
        return RemoteSender(
            chosen,
            channel,
            endpoint,
            thread,
            address_of(self.memory),
            target,
            lambda: self._remote_writers.pop(link_id),
        )

    def stop_writing(self, link_id: str) -> bool:
        """Start no more writes for a link that its receiver has lost. Whether none can land any more."""
        if channel := self._remote_writers.get(link_id):
            channel.close("the receiver has given the link up")
        return channel is None

    def _choose(self, channel: Channel, wish: Wish) -> str:
        common = _acceptable(self._backend) & _acceptable(wish.backend)
        both = f"{_FLAG} is {self._backend} on prefill and {wish.backend} on decode"
        if "shm" in common and self._descriptor is not None and post(wish.mailbox, self._descriptor):
            return "shm"
        if common == {"shm"}:
            channel.refuse(f"{both}, but they cannot share memory; that takes one host, user and network namespace")
        if not common:
            channel.refuse(f"{both}; give both the same")
        return (common - {"shm"}).pop()


def _acceptable(backend: str) -> set[str]:
    """`auto` never takes a library: they open listeners of their own, which only the operator may ask for."""
    return {"shm", "tcp"} if backend == "auto" else {backend}


async def _open_endpoint(library: Library) -> tuple[Endpoint, EndpointThread]:
    thread = EndpointThread()
    try:
        return await thread.call(library.open_endpoint), thread
    except LibraryError as error:
        raise ChannelError(f"{library.name} failed: {error}") from None
