"""The decode side's part in making a pairing: finding a prefill replica's ranks, and linking to them."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from baton import cluster_key, net
from baton.engine import bootstrap
from baton.engine.choice import Meeting
from baton.engine.link import Hello, Link, Paired, Purpose
from baton.engine.linker import PAIRING_TIMEOUT_S, Linker
from baton.engine.peer_settings import PeerSettings
from baton.engine.ranks.mover import Mover, Source
from baton.errors import RequestError
from baton.layout.parallel import Shard
from baton.tasks import all_of
from baton.transport.channel import ChannelError


class Destination(NamedTuple):
    host: str
    port: int
    replica: int
    is_vouched_for: bool  # or a caller without the key could use a link that one with the key has had made


class Dialler:
    def __init__(self, linker: Linker, settings: PeerSettings) -> None:
        self._linker = linker
        self._settings = settings
        self._policy = settings.dial_policy()

    @property
    def hello(self) -> Hello:
        return self._linker.hello

    def destination(self, meeting: Meeting, replica: int) -> Destination:
        settings, signed = self._settings, ("prefill address", meeting.host, meeting.port)
        is_vouched_for = cluster_key.is_signed(meeting.signature, settings.cluster_key, *signed)
        port = meeting.port or settings.role.disaggregation_bootstrap_port
        return Destination(meeting.host, port, replica, is_vouched_for)

    async def dial(self, destination: Destination, movers: Sequence[Mover]) -> Link:
        """The pairing's control link. If the workers' models differ, it is the only one, and carries the refusal."""
        purpose, link = Purpose(secrets.token_hex(16), replica=destination.replica), None
        try:
            async with asyncio.timeout(PAIRING_TIMEOUT_S):
                ips = await self._policy.addresses_of(destination.host, is_vouched_for=destination.is_vouched_for)
                leader = await self._find(ips, destination.port, Shard())
                link = await net.first_to_answer(leader.ips, lambda ip: self._linker.call(ip, leader.port, purpose))
                if link.peer_hello.fingerprint == self.hello.fingerprint:
                    shards = [shard for shard in link.peer_hello.sizes.shards() if shard.replica == destination.replica]
                    sources = await all_of(self._find(ips, destination.port, shard) for shard in shards)
                    names = await all_of(mover.connect(purpose.pairing, sources) for mover in movers)
                    link.transport_names = sorted(set().union(*names))
                    link.channel.send(Paired(link.transport_names))
                return link
        except BaseException as error:
            if link is not None:
                link.channel.close("the pairing failed")
                for mover in movers:
                    mover.disconnect(purpose.pairing)
            if not isinstance(error, OSError | ValueError | ChannelError):
                raise
            place = f"bootstrap port {destination.port} on {destination.host!r}"
            message = f"cannot reach the prefill worker's {place}: {net.describe(error)}"
            raise RequestError(message, status=502) from None

    async def _find(self, ips: list[str], port: int, shard: Shard) -> Source:
        rank = await net.first_to_answer(
            ips, lambda ip: bootstrap.find_rank(ip, port, self._settings.cluster_key, shard)
        )
        rank_ips = await self._policy.addresses_of(rank.host, is_vouched_for=rank.is_signed or rank.host in ips)
        return Source(shard, rank_ips, rank.port)
