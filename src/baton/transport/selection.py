"""Transport negotiation: the receiver says which backend it accepts, and the sender chooses."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from importlib.util import find_spec

from msgspec import Struct

from baton.errors import SetupError, install_hint
from baton.memory.pool_bytes import DeviceMemory, PoolBytes
from baton.transport.channel import Channel, ChannelError
from baton.transport.fd_passing import FdReceiver, SocketName, send_fd
from baton.transport.library import Endpoint, EndpointThread, Library, LibraryError, address_of, gpu_index_of
from baton.transport.mooncake import Mooncake
from baton.transport.nixl import Nixl
from baton.transport.protocol import Transport
from baton.transport.remote import RemoteReceiver, RemoteSender, Target
from baton.transport.shm import ShmTransport
from baton.transport.shm_device import DeviceShmReceiver
from baton.transport.tcp import TcpTransport
from baton.transport.tcp_staged import StagedTcpTransport

logger = logging.getLogger(__name__)

_FLAG = "--disaggregation-transfer-backend"
_LIBRARIES: dict[str, Callable[[PoolBytes, str, str | None], Library]] = {"mooncake": Mooncake, "nixl": Nixl}


class TransportRequest(Struct, frozen=True, tag=True):
    backend: str
    socket_name: SocketName  # where to send the pool's descriptor, for shm
    device_kind: str | None  # None for a pool in host memory


class TransportChoice(Struct, frozen=True, tag=True):
    backend: str


class OpenPoolResult(Struct, frozen=True, tag=True):
    """Says whether the receiver could open the sender's GPU pool for shm. If not, the sender chooses again."""

    problem: str | None


def pins_memory(backend: str) -> bool:
    return backend in _LIBRARIES


def check_backend(backend: str, devices: str | None) -> None:
    if devices and backend not in _LIBRARIES:
        logger.warning("--disaggregation-ib-device has no effect: for RDMA, pass %s mooncake or nixl", _FLAG)
    if backend in _LIBRARIES and find_spec(backend) is None:
        raise SetupError(f"{_FLAG} {backend} needs an extra; {install_hint(backend)}")
    if backend == "shm" and sys.platform != "linux":
        raise SetupError(f"{_FLAG} shm needs Linux; pass tcp")


class Transports:
    """Makes a transport over this worker's memory for each of its links."""

    def __init__(self, backend: str, memory: PoolBytes, descriptor: int | None) -> None:
        """`descriptor` is the file that opens `memory`, without which this worker cannot send over shm."""
        self.memory = memory
        self._backend = backend
        self._descriptor = descriptor
        self._library: Library | None = None
        self._remote_writers: dict[str, Channel] = {}  # by link id, for as long as a write may land

    @property
    def pinning_library(self) -> str | None:
        """The library that has registered the memory, if any. Registered memory cannot go back to the system."""
        return None if self._library is None else self._backend

    def attach(self, memory: PoolBytes, descriptor: int | None) -> None:
        """Use this memory for links that are made from now on."""
        self.memory, self._descriptor = memory, descriptor

    async def start(self, host: str, devices: str | None) -> None:
        if self._library is None and self._backend in _LIBRARIES:
            self._library = await asyncio.to_thread(_LIBRARIES[self._backend], self.memory, host, devices)

    async def for_receiving(self, channel: Channel, until_sender_stops: Callable[[], Awaitable[None]]) -> Transport:
        with FdReceiver() as fd_receiver:
            channel.send(TransportRequest(self._backend, fd_receiver.name, self._device_kind))
            chosen = await _expect_choice(channel, self._backend, _acceptable(self._backend))
            if chosen == "shm":
                if isinstance(self.memory, memoryview):
                    return ShmTransport(channel, self.memory, fd_receiver.map_received())
                if transport := await _open_device_pool(channel, self.memory, fd_receiver):
                    return transport
                chosen = await _expect_choice(channel, self._backend, _acceptable(self._backend) - {"shm"})
        if self._library is None:
            return self._tcp(channel)
        endpoint, thread = await _open_endpoint(self._library)
        channel.send(Target(endpoint.contact, address_of(self.memory), gpu_index_of(self.memory)))
        return RemoteReceiver(chosen, channel, endpoint, thread, until_sender_stops)

    async def for_sending(self, channel: Channel, link_id: str) -> Transport:
        chosen = await self._choose(channel, await channel.expect(TransportRequest))
        if self._library is None:
            return ShmTransport(channel, memoryview(b"")) if chosen == "shm" else self._tcp(channel)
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
        """Start no more writes on a link that its receiver has lost. Returns whether all its writes have ended."""
        if channel := self._remote_writers.get(link_id):
            channel.close("the receiver has abandoned the link")
        return channel is None

    def _tcp(self, channel: Channel) -> Transport:
        if isinstance(self.memory, memoryview):
            return TcpTransport(channel, self.memory)
        return StagedTcpTransport(channel, self.memory)

    @property
    def _device_kind(self) -> str | None:
        return None if isinstance(self.memory, memoryview) else self.memory.kind

    def _share_pool(self, request: TransportRequest) -> bool:
        """Whether the receiver has been sent the pool's descriptor, which only a pool of the same kind can use."""
        if self._descriptor is None or request.device_kind != self._device_kind:
            return False
        return send_fd(request.socket_name, self._descriptor)

    async def _choose(self, channel: Channel, request: TransportRequest) -> str:
        common = _acceptable(self._backend) & _acceptable(request.backend)
        both = f"{_FLAG} is {self._backend} on prefill and {request.backend} on decode"
        problem = None
        if "shm" in common and self._share_pool(request):
            channel.send(TransportChoice("shm"))
            if (
                isinstance(self.memory, memoryview)
                or (problem := (await channel.expect(OpenPoolResult)).problem) is None
            ):
                return "shm"
        if common == {"shm"}:
            cause = problem or "that takes one host, user and network namespace, and two pools on GPUs or two off them"
            channel.refuse(f"{both}, but they cannot share memory; {cause}")
        if not common:
            channel.refuse(f"{both}; give both the same")
        channel.send(TransportChoice(chosen := (common - {"shm"}).pop()))
        return chosen


def _acceptable(backend: str) -> set[str]:
    """`auto` never picks Mooncake or NIXL, because they open their own ports, which the operator must opt into."""
    return {"shm", "tcp"} if backend == "auto" else {backend}


async def _expect_choice(channel: Channel, backend: str, acceptable: set[str]) -> str:
    chosen = (await channel.expect(TransportChoice)).backend
    if chosen not in acceptable:
        raise ChannelError(f"the sender chose {chosen!r}, and {_FLAG} is {backend} here")
    return chosen


async def _open_device_pool(channel: Channel, memory: DeviceMemory, fd_receiver: FdReceiver) -> Transport | None:
    transport = DeviceShmReceiver(channel)
    if (problem := await transport.open_peer(memory, fd_receiver)) is None:
        channel.send(OpenPoolResult(None))
        return transport
    logger.warning("cannot open the prefill worker's KV pool for shm: %s", problem)
    channel.send(OpenPoolResult(f"decode cannot open prefill's pool: {problem}"))
    return None


async def _open_endpoint(library: Library) -> tuple[Endpoint, EndpointThread]:
    thread = EndpointThread()
    try:
        return await thread.call(library.open_endpoint), thread
    except LibraryError as error:
        raise ChannelError(f"{library.name} failed: {error}") from None
