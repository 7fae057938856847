"""The rendezvous at start-up: followers connect to the leader, which checks them and assigns their shards."""

import asyncio
import logging
import socket
import time
from contextlib import suppress

from msgspec import Struct

from baton import __version__
from baton.checkpoint.checkpoint import Checkpoint
from baton.checkpoint.reader import sampled_id
from baton.config import RoleConfig, TransferConfig
from baton.engine.disagg.auth import authenticate_as_caller, authenticate_as_listener
from baton.engine.disagg.handshake import PAIRING_TIMEOUT_S
from baton.engine.disagg.link import PROTOCOL_VERSION
from baton.engine.ranks.launch import RENDEZVOUS_TIMEOUT_S, FollowerSpec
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
    """What each node derives on its own, and what must therefore be compared between nodes."""
    shape = {f"model {name}": value for name, value in checkpoint.shape.items()}
    tensors = {name: each for name, each in checkpoint.tensors.items() if name not in checkpoint.draft_tensor_names}
    return {
        "handoff protocol": PROTOCOL_VERSION,
        "Baton's version": __version__,
        "the parallel sizes": repr(sizes),
        "model": checkpoint.architecture,
        **shape,
        "a sample of the weights": sampled_id(tensors),
    }


async def gather(listener: socket.socket, key: str | None, own: Fingerprint, ranks: range) -> dict[int, Channel]:
    """Wait for these ranks to join. Any other caller is refused, with the reason."""
    channels: dict[int, Channel] = {}
    is_complete, handshakes = asyncio.Event(), Tasks()

    async def admit(sock: socket.socket) -> None:
        channel = Channel(sock)
        try:
            async with asyncio.timeout(PAIRING_TIMEOUT_S):
                await authenticate_as_listener(channel, key)
                request = await channel.expect(JoinRequest)
            if field := first_difference(own, request.description):
                channel.refuse(f"{field} is {own.get(field)} on node 0, and {request.description.get(field)} here")
            if request.rank not in ranks or request.rank in channels:
                channel.refuse(f"rank {request.rank} is taken; check --node-rank and --nnodes")
        except (TimeoutError, ChannelError) as error:
            logger.warning("turned a node away: %s", net.describe(error))
            channel.close()
            return
        channels[request.rank] = channel
        logger.log(logging.INFO if request.node else logging.DEBUG, "rank %d has come", request.rank)
        if len(channels) == len(ranks):
            is_complete.set()
        handshakes.spawn(watch(request.rank, channel))

    async def watch(rank: int, channel: Channel) -> None:
        with suppress(ChannelError):  # a follower is silent until its `JoinReply`, so this waits for a disconnect
            await channel.expect(JoinRequest)
        if not is_complete.is_set():  # it may be started again
            channels.pop(rank).close()

    try:
        with HandshakeListener(listener, admit, handshakes):
            await asyncio.wait_for(is_complete.wait(), RENDEZVOUS_TIMEOUT_S)
    except TimeoutError:
        missing = ", ".join(str(rank) for rank in ranks if rank not in channels)
        raise SetupError(
            f"ranks {missing} did not join within {RENDEZVOUS_TIMEOUT_S:.0f} s; "
            "start every node with one --dist-init-addr"
        ) from None
    finally:
        await handshakes.close()
    return channels


async def join(spec: FollowerSpec, rank: int, checkpoint: Checkpoint) -> tuple[Channel, JoinReply]:
    """Nodes may be started in any order, so a follower waits for its leader to listen."""
    place, deadline = net.host_and_port(spec.leader_host, spec.leader_port), time.monotonic() + RENDEZVOUS_TIMEOUT_S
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
        async with asyncio.timeout(RENDEZVOUS_TIMEOUT_S):
            await authenticate_as_caller(channel, spec.key)
            channel.send(JoinRequest(rank, spec.node, describe(spec.sizes, checkpoint)))
            return channel, await channel.expect(JoinReply)
    except (TimeoutError, ChannelError) as error:
        raise SetupError(f"cannot join node 0 at {place}: {net.describe(error)}") from None
