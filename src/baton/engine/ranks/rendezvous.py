"""How followers and their leader find each other, and agree on who does what."""

import asyncio
import logging
import socket
import time
from contextlib import suppress

from msgspec import Struct

from baton import __version__
from baton.checkpoint.checkpoint import Checkpoint
from baton.checkpoint.tensors import sampled_id
from baton.config import RoleConfig, TransferConfig
from baton.engine.disagg.auth import authenticate_as_caller, authenticate_as_listener
from baton.engine.disagg.handshake import PAIRING_TIMEOUT_S
from baton.engine.disagg.link import PROTOCOL_VERSION
from baton.engine.ranks.launch import MUSTER_TIMEOUT_S, FollowerSpec
from baton.engine.ranks.rank import Assignment
from baton.errors import SetupError
from baton.http.fingerprint import Fingerprint, first_difference
from baton.layout.parallel import Parallelism
from baton.runtime import net
from baton.runtime.listener import HandshakeListener
from baton.runtime.tasks import Tasks
from baton.transport.channel import Channel, ChannelError

logger = logging.getLogger(__name__)

_REDIAL_S = 0.2


class JoinRequest(Struct, frozen=True, tag="Report"):
    """Carries the protocol's version. Its tag never changes, so that any other version is refused by name."""

    rank: int
    node: int
    description: Fingerprint


class JoinReply(Struct, frozen=True, tag=True):
    assignment: Assignment
    host: str  # that the leader listens on
    role: RoleConfig
    transfer: TransferConfig


def describe(sizes: Parallelism, checkpoint: Checkpoint) -> Fingerprint:
    """What a node works out for itself, and so may get wrong."""
    shape = {f"model {name}": value for name, value in checkpoint.shape.items()}
    return {
        "handoff protocol": PROTOCOL_VERSION,
        "Baton's version": __version__,
        "the parallel sizes": repr(sizes),
        "model": checkpoint.architecture,
        **shape,
        "a sample of the weights": sampled_id(checkpoint.tensors),
    }


async def gather(listener: socket.socket, key: str | None, own: Fingerprint, ranks: range) -> dict[int, Channel]:
    """Wait for these ranks to report. A caller that is not one of them is turned away, and told why."""
    channels: dict[int, Channel] = {}
    is_complete, greetings = asyncio.Event(), Tasks()

    async def greet(sock: socket.socket) -> None:
        channel = Channel(sock)
        try:
            async with asyncio.timeout(PAIRING_TIMEOUT_S):
                await authenticate_as_listener(channel, key)
                report = await channel.expect(JoinRequest)
            if field := first_difference(own, report.description):
                channel.refuse(f"{field} is {own.get(field)} on node 0, and {report.description.get(field)} here")
            if report.rank not in ranks or report.rank in channels:
                channel.refuse(f"rank {report.rank} is taken; check --node-rank and --nnodes")
        except (TimeoutError, ChannelError) as error:
            logger.warning("turned a node away: %s", net.describe(error))
            channel.close()
            return
        channels[report.rank] = channel
        logger.log(logging.INFO if report.node else logging.DEBUG, "rank %d has come", report.rank)
        if len(channels) == len(ranks):
            is_complete.set()
        greetings.spawn(watch(report.rank, channel))

    async def watch(rank: int, channel: Channel) -> None:
        with suppress(ChannelError):  # it says no more until it is welcomed, so this waits for it to go
            await channel.expect(JoinRequest)
        if not is_complete.is_set():  # it may be started again
            channels.pop(rank).close()

    try:
        with HandshakeListener(listener, greet, greetings):
            await asyncio.wait_for(is_complete.wait(), MUSTER_TIMEOUT_S)
    except TimeoutError:
        missing = ", ".join(str(rank) for rank in ranks if rank not in channels)
        raise SetupError(
            f"ranks {missing} did not come within {MUSTER_TIMEOUT_S:.0f} s; start every node with one --dist-init-addr"
        ) from None
    finally:
        await greetings.close()
    return channels


async def report(spec: FollowerSpec, rank: int, checkpoint: Checkpoint) -> tuple[Channel, JoinReply]:
    """Nodes may be started in any order, so a follower waits for its leader to listen."""
    place, deadline = net.host_and_port(spec.leader_host, spec.leader_port), time.monotonic() + MUSTER_TIMEOUT_S
    logger.log(logging.INFO if spec.node else logging.DEBUG, "waiting for node 0 at %s", place)
    while True:
        try:
            channel = Channel(await asyncio.wait_for(net.connect(spec.leader_host, spec.leader_port), 5))
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"cannot reach node 0 at {place}: {net.describe(error)}; check its flags") from None
            await asyncio.sleep(_REDIAL_S)
    try:
        async with asyncio.timeout(MUSTER_TIMEOUT_S):
            await authenticate_as_caller(channel, spec.key)
            channel.send(JoinRequest(rank, spec.node, describe(spec.sizes, checkpoint)))
            return channel, await channel.expect(JoinReply)
    except (TimeoutError, ChannelError) as error:
        raise SetupError(f"cannot join node 0 at {place}: {net.describe(error)}") from None
