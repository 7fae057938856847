"""A worker's links to other workers: making them, and carrying the core's handoff effects over them."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from baton import net, web
from baton.backends.runner import Runner
from baton.config import Role, RoleConfig, TransferConfig
from baton.core.handoff.protocol import CloseWindow, Message, OpenWindow, Send, SendPages
from baton.core.worker import Core
from baton.engine import bootstrap
from baton.engine.choice import Meeting
from baton.engine.link import Hello, Link
from baton.errors import RequestError
from baton.layout import PageLayout
from baton.transport.channel import ChannelError
from baton.transport.windows import Piece, Place, Region

logger = logging.getLogger(__name__)

_PAIRING_TIMEOUT_S = 5.0
_ACCEPT_RETRY_S = 0.1


@dataclass(frozen=True)
class PeerSettings:
    host: str = "127.0.0.1"  # the address that the worker listens on
    role: RoleConfig = field(default_factory=RoleConfig)
    transfer: TransferConfig = field(default_factory=TransferConfig)
    cluster_key: str | None = field(default=None, repr=False)


class Peers:
    def __init__(
        self,
        core: Core,
        runner: Runner,
        layout: PageLayout,
        hello: Hello,
        settings: PeerSettings,
        on_event: Callable[[], None],
    ) -> None:
        self.bootstrap_port = settings.role.disaggregation_bootstrap_port
        self._settings = settings
        self._service: AsyncExitStack | None = None
        self._core = core
        self._memory = runner.pool
        self._layout = layout
        self._hello = hello
        self._on_event = on_event
        self.on_sent: Callable[[int, float], None] = lambda size_bytes, seconds: None
        self._links: dict[str, Link] = {}
        self._dialled: dict[tuple[str, int], asyncio.Task[Link]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def transport_names(self) -> list[str]:
        return sorted({link.transport.name for link in self._links.values()})

    async def prepare_for(self, role: Role) -> None:
        """Get ready to play `role`, at the start or later. What an earlier role needed stays."""
        if role == "prefill" and self._service is None:
            host = self._settings.host
            service_socket = net.bind(host, self.bootstrap_port, "--disaggregation-bootstrap-port")
            self.bootstrap_port = service_socket.getsockname()[1]
            rank_socket = net.bind(host, 0)
            net.listen(rank_socket)
            self.spawn(self._accept(rank_socket))
            rank_ip, rank_port = rank_socket.getsockname()[:2]
            service = bootstrap.BootstrapService(
                bootstrap.Registration(rank_ip, rank_port, page_size=self._layout.page_size)
            )
            self._service = AsyncExitStack()
            await self._service.enter_async_context(web.serving(service.app(), service_socket))

    async def link_to(self, meeting: Meeting) -> Link:
        """The live link to the prefill worker with this bootstrap address, made on first use."""
        host, port = meeting.host, meeting.port or self.bootstrap_port
        if (host, port) not in self._dialled:
            self._dialled[host, port] = self.spawn(self._dial(host, port))
        link = await asyncio.shield(self._dialled[host, port])
        if link.name not in self._links:
            raise RequestError("lost the prefill worker while pairing", status=502)
        return link

    def carry_out(self, effect: Send | SendPages | OpenWindow | CloseWindow) -> None:
        link = self._links.get(effect.peer if isinstance(effect, Send) else effect.transfer.peer)
        match effect:
            case Send() if link:
                link.channel.send(effect.message)
            case SendPages():
                self.spawn(self._send_pages(link, effect))
            case OpenWindow() if link:
                stride_bytes, page_bytes = self._layout.page_stride_bytes, self._layout.page_bytes
                regions = [Region(page * stride_bytes, page_bytes) for page in effect.pages]
                link.transport.open_window(effect.transfer.number, regions)
            case CloseWindow():
                if link:
                    link.transport.close_window(effect.transfer.number)
                self._core.window_closed(effect.transfer)
                self._on_event()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def release_memory(self) -> None:
        self._memory = memoryview(b"")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._service is not None:
            await self._service.aclose()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:  # such as running out of descriptors, which passes
                    logger.warning("cannot accept a decode worker: %s", net.describe(error))
                    await asyncio.sleep(_ACCEPT_RETRY_S)
                else:
                    self.spawn(self._greet(sock))

    async def _greet(self, sock: socket.socket) -> None:
        try:
            async with asyncio.timeout(_PAIRING_TIMEOUT_S):
                link = await Link.open(sock, self._memory, self._hello)
        except (OSError, ChannelError) as error:
            logger.warning("dropped a connection that is no decode worker: %s", net.describe(error))
        else:
            self._adopt(link)

    async def _dial(self, host: str, port: int) -> Link:
        try:
            async with asyncio.timeout(_PAIRING_TIMEOUT_S):
                sock = await net.connect(*await bootstrap.find_rank(host, port))
                link = await Link.open(sock, self._memory, self._hello)
        except (OSError, ValueError, ChannelError) as error:
            del self._dialled[host, port]
            message = f"cannot reach the prefill worker's bootstrap port {port} on {host!r}: {net.describe(error)}"
            raise RequestError(message, status=502) from None
        self._adopt(link).add_done_callback(lambda _: self._dialled.pop((host, port)))
        return link

    def _adopt(self, link: Link) -> asyncio.Task[None]:
        self._links[link.name] = link
        logger.debug("%s is up, over %s", link.name, link.transport.name)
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

    def _lose(self, link: Link, reason: str) -> None:
        if self._links.pop(link.name, None):
            logger.debug("%s is down: %s", link.name, reason)
            self._core.peer_lost(link.name, reason, time.monotonic())
            self._on_event()

    async def _send_pages(self, link: Link | None, effect: SendPages) -> None:
        pieces = [
            Piece(page * self._layout.page_stride_bytes, Place(region, 0, self._layout.page_bytes))
            for region, page in enumerate(effect.pages, effect.window_page)
        ]
        if link:
            try:
                started_s = time.monotonic()
                await link.transport.write(effect.transfer.number, pieces)
                self.on_sent(len(pieces) * self._layout.page_bytes, time.monotonic() - started_s)
            except ChannelError as error:
                self._lose(link, str(error))
        self._core.pages_sent(effect.ticket)
        self._on_event()
