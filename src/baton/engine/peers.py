"""A worker's links to other workers: making them, and carrying the core's handoff effects over them."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from baton import cluster_key, net, web
from baton.backends.runner import Runner
from baton.config import Role
from baton.core.handoff.protocol import CloseWindow, Message, OpenWindow, Send, SendPages, Transfer
from baton.core.worker import Core
from baton.engine import bootstrap
from baton.engine.choice import Meeting
from baton.engine.link import Hello, Link
from baton.engine.linker import PAIRING_TIMEOUT_S, Linker
from baton.engine.peer_settings import PeerSettings as PeerSettings
from baton.errors import RequestError
from baton.layout import PoolLayout
from baton.transport.channel import ChannelError
from baton.transport.selection import Transports
from baton.transport.windows import Piece, Place, Region

logger = logging.getLogger(__name__)

_ACCEPT_RETRY_S = 0.1


class _Destination(NamedTuple):
    host: str
    port: int
    is_vouched_for: bool  # or a caller without the key could use a link that one with the key has had made


class Peers:
    def __init__(
        self,
        core: Core,
        runner: Runner,
        layout: PoolLayout,
        hello: Hello,
        settings: PeerSettings,
        on_event: Callable[[], None],
    ) -> None:
        self.bootstrap_port = settings.role.disaggregation_bootstrap_port
        self._settings = settings
        self._service: AsyncExitStack | None = None
        self._core = core
        self._transports = Transports(settings.backend, runner.pool, runner.pool_descriptor)
        self._linker = Linker(hello, settings.cluster_key, self._transports)
        self._policy = settings.dial_policy()
        self._layout = layout
        self._hello = hello
        self._on_event = on_event
        self.on_sent: Callable[[int, float], None] = lambda size_bytes, seconds: None
        self._links: dict[str, Link] = {}
        self._dialled: dict[_Destination, asyncio.Task[Link]] = {}
        self._windows: dict[Transfer, Link] = {}  # a window may outlive its link
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def transport_names(self) -> list[str]:
        return sorted({link.transport.name for link in self._links.values()})

    async def prepare_for(self, role: Role) -> None:
        """Get ready to play `role`, at the start or later. What an earlier role needed stays."""
        settings = self._settings
        settings.check(role)
        if role != "unified":
            await self._transports.start(settings.advertised_host, settings.transfer.disaggregation_ib_device)
        if role == "prefill" and self._service is None:
            await self._open_listeners()

    async def link_to(self, meeting: Meeting) -> Link:
        """The live link to the prefill worker with this bootstrap address, made on first use."""
        is_vouched_for = cluster_key.is_signed(
            meeting.signature, self._settings.cluster_key, "prefill address", meeting.host, meeting.port
        )
        destination = _Destination(meeting.host, meeting.port or self.bootstrap_port, is_vouched_for)
        if destination not in self._dialled:
            self._dialled[destination] = self.spawn(self._dial(destination))
            # Every request that wanted it may have left by the time it fails, which asyncio would log as a fault.
            self._dialled[destination].add_done_callback(lambda task: task.cancelled() or task.exception())
        link = await asyncio.shield(self._dialled[destination])
        if link.name not in self._links:
            raise RequestError("lost the prefill worker while pairing", status=502)
        return link

    def carry_out(self, effect: Send | SendPages | OpenWindow | CloseWindow) -> None:
        link = self._links.get(effect.peer if isinstance(effect, Send) else effect.transfer.peer)
        match effect:
            case Send() if link:
                link.channel.send(effect.message)
            case SendPages():
                logger.debug("%d pages are ready to send at %.6f s", len(effect.pages), time.monotonic())
                self.spawn(self._send_pages(link, effect))
            case OpenWindow() if link:
                self._open_window(link, effect)
            case CloseWindow():
                self.spawn(self._close_window(effect.transfer))

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def release_memory(self) -> None:
        self._transports.memory = memoryview(b"")

    async def close(self) -> None:
        while self._tasks:  # a link that ends starts a task to close its transport
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        if self._service is not None:
            await self._service.aclose()

    async def _open_listeners(self) -> None:
        settings, role = self._settings, self._settings.role
        async with AsyncExitStack() as stack:  # so that a change of role that fails leaves no port taken
            service_socket = stack.enter_context(
                net.bind(settings.host, self.bootstrap_port, "--disaggregation-bootstrap-port")
            )
            rank_socket = stack.enter_context(
                net.bind(settings.host, role.disaggregation_transfer_port, "--disaggregation-transfer-port")
            )
            net.listen(rank_socket)
            rank_port = role.disaggregation_advertise_port or rank_socket.getsockname()[1]
            rank = bootstrap.Registration(settings.advertised_host, rank_port, page_size=self._layout.pages.page_size)
            self.bootstrap_port = service_socket.getsockname()[1]
            service = bootstrap.BootstrapService(rank, settings.cluster_key)
            await stack.enter_async_context(web.serving(service.app(), service_socket))
            self._service = stack.pop_all()
        self.spawn(self._accept(rank_socket))

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # such as running out of descriptors, which passes
                logger.warning("cannot accept a decode worker: %s", net.describe(error))
                await asyncio.sleep(_ACCEPT_RETRY_S)
            else:
                self.spawn(self._answer(sock))

    async def _answer(self, sock: socket.socket) -> None:
        try:
            async with asyncio.timeout(PAIRING_TIMEOUT_S):
                link = await self._linker.answer(sock)
        except (OSError, ChannelError) as error:
            logger.warning("dropped a connection to the transfer port: %s", net.describe(error))
        else:
            if link is not None:
                self._adopt(link)

    async def _dial(self, destination: _Destination) -> Link:
        try:
            async with asyncio.timeout(PAIRING_TIMEOUT_S):
                link = await self._find_and_call(*destination)
        except BaseException as error:
            del self._dialled[destination]
            if not isinstance(error, OSError | ValueError | ChannelError):
                raise
            place = f"bootstrap port {destination.port} on {destination.host!r}"
            raise RequestError(
                f"cannot reach the prefill worker's {place}: {net.describe(error)}", status=502
            ) from None
        self._adopt(link).add_done_callback(lambda _: self._dialled.pop(destination))
        return link

    async def _find_and_call(self, host: str, port: int, is_vouched_for: bool) -> Link:
        key = self._settings.cluster_key
        ips = await self._policy.addresses_of(host, is_vouched_for=is_vouched_for)
        rank = await net.first_to_answer(ips, lambda ip: bootstrap.find_rank(ip, port, key))
        rank_ips = await self._policy.addresses_of(rank.host, is_vouched_for=rank.is_signed or rank.host in ips)
        return await net.first_to_answer(rank_ips, lambda ip: self._linker.call(ip, rank.port))

    def _adopt(self, link: Link) -> asyncio.Task[None]:
        self._links[link.name] = link
        logger.debug("%s is up, to instance %s", link.name, link.peer_instance)
        if link.peer_hello.numerics_id != self._hello.numerics_id:
            logger.warning(
                "%s joins unlike numerics, %r and %r here: answers may differ in their last bits",
                *(link.name, link.peer_hello.numerics_id, self._hello.numerics_id),
            )
        return self.spawn(self._listen(link))

    async def _listen(self, link: Link) -> None:
        def deliver(message: Message) -> None:
            self._core.peer_message(link.name, message, time.monotonic())
            self._on_event()

        reason = "the link was closed"
        try:
            reason = await link.run(deliver)
        finally:
            self._lose(link, reason)
            self.spawn(link.transport.close())

    def _lose(self, link: Link, reason: str) -> None:
        if self._links.pop(link.name, None):
            logger.debug("%s is down: %s", link.name, reason)
            self._core.peer_lost(link.name, reason, time.monotonic())
            self._on_event()

    def _open_window(self, link: Link, effect: OpenWindow) -> None:
        link.windows_opened += 1
        # Under `baton up` the first may be the ready check's, before which nothing is to be printed.
        if link.windows_opened == 1 + self._settings.is_supervised:
            logger.info("KV from prefill instance %s comes over %s", link.peer_instance, link.transport.name)
        regions = [
            Region(self._layout.start_bytes(page, is_tail), self._layout.page_bytes(is_tail))
            for is_tail, pages in ((False, effect.pages), (True, effect.tail_pages))
            for page in pages
        ]
        link.transport.open_window(effect.transfer.number, regions)
        self._windows[effect.transfer] = link

    async def _close_window(self, transfer: Transfer) -> None:
        if link := self._windows.pop(transfer, None):
            await link.transport.close_window(transfer.number)
        self._core.window_closed(transfer)
        self._on_event()

    async def _send_pages(self, link: Link | None, effect: SendPages) -> None:
        page_bytes = self._layout.page_bytes(effect.are_tails)
        pieces = [
            Piece(self._layout.start_bytes(page, effect.are_tails), Place(region, 0, page_bytes))
            for region, page in enumerate(effect.pages, effect.window_page)
        ]
        if link and page_bytes:
            try:
                started_s = time.monotonic()
                await link.transport.write(effect.transfer.number, pieces)
                self.on_sent(len(pieces) * page_bytes, time.monotonic() - started_s)
            except ChannelError as error:
                self._lose(link, str(error))
        self._core.pages_sent(effect.ticket)
        self._on_event()
