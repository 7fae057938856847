"""Transfers one rank's shard of the KV pages, over a link to each peer rank whose shard overlaps it."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from baton.config import Role
from baton.engine.disagg.handshake import PAIRING_TIMEOUT_S, Handshaker
from baton.engine.disagg.link import Hello, Link, LinkPurpose
from baton.engine.disagg.peer_settings import PeerSettings
from baton.layout import PageLayout, PoolLayout
from baton.layout.parallel import Parallelism, Shard, Span, spans
from baton.memory.pool_bytes import PoolBytes, layer_loader_of
from baton.runtime import net
from baton.runtime.listener import HandshakeListener
from baton.runtime.tasks import Tasks, all_of
from baton.runtime.tracing import Tracer
from baton.transport.channel import ChannelError
from baton.transport.receive_regions import Extent, Piece, RegionSlice
from baton.transport.selection import Transports

logger = logging.getLogger(__name__)

_KNOWN_PEER_RANKS = 4096


class TransferAddress(NamedTuple):
    host: str
    port: int


class PrefillRank(NamedTuple):
    """A rank of a prefill worker."""

    shard: Shard
    ips: list[str]
    port: int


class KVTransfer:
    """`pairing` identifies the links between two replicas. A `ChannelError` means that the pairing is lost."""

    def __init__(
        self,
        pool: PoolLayout,
        whole: PageLayout,
        shard: Shard,
        settings: PeerSettings,
        tracer: Tracer,
        on_control_link: Callable[[Link], None],
    ) -> None:
        self._tracer = tracer
        self._on_control_link = on_control_link
        self._transports = Transports(settings.backend, memoryview(b""), None)
        # The hello depends on the loaded weights, so `set_hello` supplies it before any link opens.
        self.handshaker = Handshaker(
            Hello({}, ""), settings.cluster_key, self._transports, settings.missed_beats_allowed
        )
        self._pool = pool
        self._shard = replace(shard, replica=0)  # all replicas lay their pages out alike
        self._settings = settings
        self._spans = lru_cache(_KNOWN_PEER_RANKS)(
            lambda source, target, is_state: spans(whole, source, target, is_state)
        )
        self._address: TransferAddress | None = None
        self._incoming: dict[str, dict[Link, asyncio.Task[str]]] = {}
        self._outgoing: dict[LinkPurpose, Link] = {}
        self._regions: dict[tuple[str, int], list[Link]] = {}  # a region may outlive its links
        self._tasks = Tasks()

    @property
    def pinning_library(self) -> str | None:
        return self._transports.pinning_library

    def attach(self, memory: PoolBytes, descriptor: int | None) -> None:
        self._transports.attach(memory, descriptor)

    def set_hello(self, hello: Hello) -> None:
        self.handshaker.hello = hello

    async def prepare_for(self, role: Role) -> TransferAddress | None:
        """Start what `role` needs, and return where this rank listens, if it does. Nothing is stopped."""
        settings = self._settings
        if role != "unified":
            await self._transports.start(settings.advertised_host, settings.transfer.disaggregation_ib_device)
        if role == "prefill" and self._address is None:
            port = settings.role.disaggregation_transfer_port
            listener = net.bind(settings.host, port, "--disaggregation-transfer-port")
            net.listen(listener)
            advertised_port = settings.role.disaggregation_advertise_port or listener.getsockname()[1]
            self._address = TransferAddress(settings.advertised_host, advertised_port)
            self._tasks.spawn(self._accept(listener))
        return self._address

    # Receiving

    async def connect(self, pairing: str, sources: Sequence[PrefillRank]) -> list[str]:
        """Link to the sources whose shards overlap this rank's, and return the names of the transports."""
        links = self._incoming[pairing] = {}
        purpose = LinkPurpose(pairing, shard=self._shard)
        for shard, ips, port in sources:
            if self._spans(shard, self._shard, False) or self._spans(shard, self._shard, True):
                try:
                    link = await net.connect_to_first(ips, lambda ip: self.handshaker.call(ip, port, purpose))  # noqa: B023
                except OSError as error:
                    raise ChannelError(net.describe(error)) from None
                links[link] = self._tasks.spawn(self._run_link(link))
                if pairing not in self._incoming:
                    link.channel.close("the pairing was given up")
        return [link.transport.name for link in links]

    async def until_lost(self, pairing: str) -> str:
        if not (links := self._incoming.get(pairing)):
            return "the link was closed"
        lost, _ = await asyncio.wait(links.values(), return_when=asyncio.FIRST_COMPLETED)
        return lost.pop().result()

    def disconnect(self, pairing: str) -> None:
        for link in self._incoming.pop(pairing, ()):
            link.channel.close("the link was closed")

    async def open_region(self, pairing: str, region: int, pages: Sequence[int], state_pages: Sequence[int]) -> None:
        """Return once the senders may write these pages."""
        extents = [
            Extent(self._pool.start_bytes(page, is_state), self._pool.page_bytes(is_state))
            for is_state, some_pages in ((False, pages), (True, state_pages))
            for page in some_pages
        ]
        links = self._regions[pairing, region] = list(self._incoming.get(pairing, ()))
        if not links:
            raise ChannelError("the link was closed")
        for link in links:
            link.transport.open_region(region, extents)
        await all_of(link.barrier() for link in links)
        await self._until_loaded()  # a load for a request that has gone may still be writing them

    async def close_region(self, pairing: str, region: int) -> None:
        """Return once no write can land any more."""
        await all_of(link.transport.close_region(region) for link in self._regions.pop((pairing, region), ()))

    # Sending

    async def write(
        self, pairing: str, peer: Parallelism, region: int, first_extent: int, pages: Sequence[int], is_state: bool
    ) -> int:
        """Return how many bytes were sent, once they have landed and nothing reads the pages any more."""

        async def write_to(target: Shard, page_spans: list[Span]) -> int:
            if (link := self._outgoing.get(LinkPurpose(pairing, shard=target))) is None:
                raise ChannelError("the link was closed")
            pieces = [
                Piece(
                    self._pool.start_bytes(page, is_state) + source_bytes, RegionSlice(extent, target_bytes, size_bytes)
                )
                for extent, page in enumerate(pages, first_extent)
                for source_bytes, target_bytes, size_bytes in page_spans
            ]
            await link.transport.write(region, pieces)
            await link.barrier()
            return len(pages) * sum(span.size_bytes for span in page_spans)

        await self._until_loaded()
        spans_by_target = {
            target: self._spans(self._shard, target, is_state) for target in peer.shards() if not target.replica
        }
        with self._tracer.span("transfers", "send pages", pages=len(pages)):
            return sum(
                await all_of(
                    write_to(target, page_spans) for target, page_spans in spans_by_target.items() if page_spans
                )
            )

    async def close(self) -> None:
        await self._tasks.close()
        self._transports.memory = memoryview(b"")

    async def _until_loaded(self) -> None:
        if (loader := layer_loader_of(self._transports.memory)) and loader.is_loading:
            await asyncio.to_thread(loader.wait)

    async def _accept(self, listener: socket.socket) -> None:
        with listener, HandshakeListener(listener, self._answer, self._tasks):
            await asyncio.Future()  # until `close` cancels this task

    async def _answer(self, sock: socket.socket) -> None:
        try:
            async with asyncio.timeout(PAIRING_TIMEOUT_S):
                link = await self.handshaker.answer(sock)
        except (OSError, ChannelError) as error:
            logger.warning("dropped a connection to the transfer port: %s", net.describe(error))
            return
        if link is not None and link.purpose.is_control:
            self._on_control_link(link)
        elif link is not None:
            self._outgoing[link.purpose] = link
            self._tasks.spawn(self._run_outgoing_link(link))

    async def _run_outgoing_link(self, link: Link) -> None:
        await self._run_link(link)
        self._outgoing.pop(link.purpose, None)

    async def _run_link(self, link: Link) -> str:
        try:
            return await link.run(lambda message: link.channel.close("a control message came over a data link"))
        finally:
            self._tasks.spawn(link.transport.close())
