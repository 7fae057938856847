"""Keeps a replica's links to other workers, and carries out the core's handoff effects over them.

Two replicas make a **pairing**: one control link between their leaders for the core's messages, and a link between
each two of their ranks that share pages. If any of these is lost, so is the pairing.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from baton.core.handoff.protocol import (
    CloseReceiveRegion,
    Message,
    OpenReceiveRegion,
    Reserve,
    Send,
    SendPages,
    Transfer,
)
from baton.core.worker import Core
from baton.engine.disagg.bootstrap_info import BootstrapInfo
from baton.engine.disagg.connector import PeerConnector
from baton.engine.disagg.handshake import PAIRING_TIMEOUT_S
from baton.engine.disagg.kv_transfer import KVTransfer
from baton.engine.disagg.link import Link
from baton.errors import RequestError
from baton.runtime.tasks import Tasks, all_of, ignore_failure
from baton.transport.channel import ChannelError

logger = logging.getLogger(__name__)


class Peers:
    def __init__(
        self,
        core: Core,
        kv_transfers: Sequence[KVTransfer],
        connector: PeerConnector,
        is_supervised: bool,
        *,
        on_event: Callable[[], None],
        on_sent: Callable[[int, float], None],
        on_other_numerics: Callable[[], None],
    ) -> None:
        """`on_sent` gets each transfer's bytes and seconds. `on_other_numerics` precedes any page from such a peer."""
        self._on_sent = on_sent
        self._on_other_numerics = on_other_numerics
        self.tasks = Tasks()
        self._core = core
        self._kv_transfers = kv_transfers
        self._connector = connector
        self._on_event = on_event
        self._is_supervised = is_supervised
        self._links: dict[str, Link] = {}
        self._dials: dict[object, asyncio.Task[Link]] = {}
        self._regions: dict[Transfer, tuple[str, asyncio.Task[None]]] = {}  # the pairing, and the task that opens it

    @property
    def transport_names(self) -> set[str]:
        return {name for link in self._links.values() for name in link.transport_names}

    async def link_to(self, bootstrap_info: BootstrapInfo) -> Link:
        """The live control link to the prefill replica that has this request, made on first use."""
        link = await self._link_to(bootstrap_info, 0)  # replica 0's hello gives the replica count
        replica = bootstrap_info.replica_among(link.peer_hello.sizes.data, bootstrap_info.prefill_replica)
        return await self._link_to(bootstrap_info, replica) if replica else link

    def adopt(self, link: Link) -> asyncio.Task[None]:
        self._links[link.name] = link
        logger.debug("%s is up, to instance %s", link.name, link.peer_instance)
        if link.peer_hello.numerics_id != (own_id := self._connector.hello.numerics_id):
            logger.warning(
                "%s joins different numerics, %r and %r here: answers may differ in their last bits",
                *(link.name, link.peer_hello.numerics_id, own_id),
            )
        return self.tasks.spawn(self._listen(link))

    async def drop_links(self, reason: str) -> None:
        """Close every link after its peer has handled all that was sent, so that finished handoffs finish there too."""

        async def drop(link: Link) -> None:
            with suppress(ChannelError, TimeoutError):
                await asyncio.wait_for(link.barrier(), PAIRING_TIMEOUT_S)
            self._lose(link, reason)

        await all_of(map(drop, list(self._links.values())))

    def carry_out(self, effect: Send | SendPages | OpenReceiveRegion | CloseReceiveRegion) -> None:
        link = self._links.get(effect.peer if isinstance(effect, Send) else effect.transfer.peer)
        match effect:
            case Send(message=Reserve() as reserve) if link:
                _, opening = self._regions[Transfer(link.name, reserve.transfer)]
                opening.add_done_callback(lambda _: link.channel.send(reserve))
            case Send() if link:
                link.channel.send(effect.message)
            case SendPages():
                logger.debug("%d pages are ready to send at %.6f s", len(effect.pages), time.monotonic())
                self.tasks.spawn(self._send_pages(link, effect))
            case OpenReceiveRegion() if link:
                opening = self.tasks.spawn(self._open_region(link, effect))
                self._regions[effect.transfer] = link.purpose.pairing, opening
            case CloseReceiveRegion():
                self.tasks.spawn(self._close_region(effect.transfer))

    async def _link_to(self, bootstrap_info: BootstrapInfo, replica: int) -> Link:
        destination = self._connector.destination(bootstrap_info, replica)

        async def dial() -> Link:
            try:
                link = await self._connector.dial(destination, self._kv_transfers)
            except BaseException:
                del self._dials[destination]
                raise
            if link.peer_hello.mixes_numerics or link.peer_hello.numerics_id != self._connector.hello.numerics_id:
                self._on_other_numerics()
            self.adopt(link).add_done_callback(lambda _: self._dials.pop(destination))
            for kv_transfer in self._kv_transfers if link.transport_names else ():
                self.tasks.spawn(self._watch_rank_links(link, kv_transfer))
            return link

        if destination not in self._dials:
            self._dials[destination] = self.tasks.spawn(dial())
            # Every waiting request may be gone when the dial fails, and asyncio would log the unread error.
            ignore_failure(self._dials[destination])
        link = await asyncio.shield(self._dials[destination])
        if link.name not in self._links:
            raise RequestError("lost the prefill worker while pairing", status=502)
        return link

    async def _watch_rank_links(self, link: Link, kv_transfer: KVTransfer) -> None:
        with suppress(ChannelError):  # the loss of a rank ends the whole worker
            self._lose(link, await kv_transfer.until_lost(link.purpose.pairing))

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
            link.channel.close(reason)
            for kv_transfer in self._kv_transfers:
                kv_transfer.disconnect(link.purpose.pairing)
            self._core.peer_lost(link.name, reason, time.monotonic())
            self._on_event()

    async def _open_region(self, link: Link, effect: OpenReceiveRegion) -> None:
        link.regions_opened += 1
        # Under `baton up` the first transfer may be the readiness check, and nothing is logged before that.
        if link.regions_opened == 1 + self._is_supervised:
            logger.info(
                "KV from prefill instance %s comes over %s", link.peer_instance, ", ".join(link.transport_names)
            )
        region = link.purpose.pairing, effect.transfer.number, effect.pages, effect.state_pages
        try:
            await all_of(kv_transfer.open_region(*region) for kv_transfer in self._kv_transfers)
        except ChannelError as error:
            self._lose(link, str(error))

    async def _close_region(self, transfer: Transfer) -> None:
        if transfer in self._regions:
            pairing, opening = self._regions.pop(transfer)
            await opening
            with suppress(ChannelError):
                await all_of(kv_transfer.close_region(pairing, transfer.number) for kv_transfer in self._kv_transfers)
        self._core.region_closed(transfer)
        self._on_event()

    async def _send_pages(self, link: Link | None, effect: SendPages) -> None:
        if link:
            target = link.purpose.pairing, link.peer_hello.sizes, effect.transfer.number, effect.region_page
            try:
                started_s = time.monotonic()
                sizes_bytes = await all_of(
                    kv_transfer.write(*target, effect.pages, effect.are_state_pages)
                    for kv_transfer in self._kv_transfers
                )
                if any(sizes_bytes):
                    self._on_sent(sum(sizes_bytes), time.monotonic() - started_s)
            except ChannelError as error:
                self._lose(link, str(error))
        self._core.pages_sent(effect.ticket)
        self._on_event()
