"""The decode side of pairing: looks up a prefill replica's ranks, and connects to them."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from baton.engine.disagg import bootstrap
from baton.engine.disagg.bootstrap_info import BootstrapInfo
from baton.engine.disagg.handshake import PAIRING_TIMEOUT_S, Handshaker
from baton.engine.disagg.kv_transfer import KVTransfer, PrefillRank
from baton.engine.disagg.link import Hello, Link, LinkPurpose, Paired
from baton.engine.disagg.peer_settings import PeerSettings
from baton.errors import RequestError
from baton.http import cluster_key
from baton.layout.parallel import Shard
from baton.runtime import net
from baton.runtime.tasks import all_of
from baton.transport.channel import ChannelError


class Destination(NamedTuple):
    host: str
    port: int
    replica: int
    is_vouched_for: bool  # by a signature; part of the key, so that unsigned requests cannot reuse a signed link


class PeerConnector:
    def __init__(self, handshaker: Handshaker, settings: PeerSettings) -> None:
        self._handshaker = handshaker
        self._settings = settings
        self._policy = settings.dial_policy()

    @property
    def hello(self) -> Hello:
        return self._handshaker.hello

    def destination(self, bootstrap_info: BootstrapInfo, replica: int) -> Destination:
        settings, signed = self._settings, ("prefill address", bootstrap_info.host, bootstrap_info.port)
        is_vouched_for = cluster_key.is_signed(bootstrap_info.signature, settings.cluster_key, *signed)
        port = bootstrap_info.port or settings.role.disaggregation_bootstrap_port
        return Destination(bootstrap_info.host, port, replica, is_vouched_for)

    async def dial(self, destination: Destination, kv_transfers: Sequence[KVTransfer]) -> Link:
        """Pair, and return the control link. If the fingerprints differ, only that link opens, to carry the refusal."""
        purpose, link = LinkPurpose(secrets.token_hex(16), replica=destination.replica), None
        try:
            async with asyncio.timeout(PAIRING_TIMEOUT_S):
                ips = await self._policy.addresses_of(destination.host, is_vouched_for=destination.is_vouched_for)
                leader = await self._find(ips, destination.port, Shard())
                link = await net.connect_to_first(
                    leader.ips, lambda ip: self._handshaker.call(ip, leader.port, purpose)
                )
                if link.peer_hello.fingerprint == self.hello.fingerprint:
                    shards = [shard for shard in link.peer_hello.sizes.shards() if shard.replica == destination.replica]
                    sources = await all_of(self._find(ips, destination.port, shard) for shard in shards)
                    names = await all_of(kv_transfer.connect(purpose.pairing, sources) for kv_transfer in kv_transfers)
                    link.transport_names = sorted(set().union(*names))
                    link.channel.send(Paired(link.transport_names))
                return link
        except BaseException as error:
            if link is not None:
                link.channel.close("the pairing failed")
                for kv_transfer in kv_transfers:
                    kv_transfer.disconnect(purpose.pairing)
            if not isinstance(error, OSError | ValueError | ChannelError):
                raise
            place = f"bootstrap port {destination.port} on {destination.host!r}"
            message = f"cannot reach the prefill worker's {place}: {net.describe(error)}"
            raise RequestError(message, status=502) from None

    async def _find(self, ips: list[str], port: int, shard: Shard) -> PrefillRank:
        rank = await net.connect_to_first(
            ips, lambda ip: bootstrap.find_rank(ip, port, self._settings.cluster_key, shard)
        )
        rank_ips = await self._policy.addresses_of(rank.host, is_vouched_for=rank.is_signed or rank.host in ips)
        return PrefillRank(shard, rank_ips, rank.port)
