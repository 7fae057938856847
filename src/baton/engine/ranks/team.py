"""All ranks of a worker, as their leader sees them."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from baton import net
from baton.config import EngineConfig
from baton.engine.peer_settings import PeerSettings
from baton.engine.ranks import launch, muster
from baton.engine.ranks.calls import Connection
from baton.engine.ranks.desk import Desk
from baton.engine.ranks.follower import Follower
from baton.engine.ranks.intake import Intake
from baton.engine.ranks.mover import Mover
from baton.engine.ranks.probe import Probe
from baton.engine.ranks.rack import Rack
from baton.engine.ranks.rank import Assignment, Loaded, Rank
from baton.engine.ranks.shelf import Shelf
from baton.engine.ranks.vault import Digests, Vault
from baton.engine.sizing import Sizes
from baton.errors import SetupError
from baton.layout.parallel import Shard
from baton.models.checkpoint import Checkpoint
from baton.models.tensors import weights_id
from baton.tasks import Tasks, ignore_failure
from baton.tracing import Tracer
from baton.transport.channel import MISSED_HEARTBEATS, Channel, ChannelError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Member(NamedTuple):
    shard: Shard
    rank: Rank
    mover: Mover
    shelf: Shelf
    rack: Rack
    probe: Probe
    vault: Vault
    intake: Intake


@dataclass(frozen=True)
class Team:
    members: list[Member]  # the leader's own first
    desk: Desk
    numerics_id: str
    weights_id: str  # at the start
    connections: list[Connection]
    tracer: Tracer  # of the leader's own rank

    def watch_closely(self) -> None:
        """From now on, a rank that is silent for a few seconds is lost."""
        for connection in self.connections:
            connection.channel.missed_beats_allowed = MISSED_HEARTBEATS
            connection.proxy(Follower).watch_closely()

    def replica(self, number: int) -> list[Member]:
        return [member for member in self.members if member.shard.replica == number]


@asynccontextmanager
async def start_team(
    config: EngineConfig, checkpoint: Checkpoint, sizes: Sizes, settings: PeerSettings
) -> AsyncIterator[Team]:
    """Start this node's ranks, wait for the others', and have each load its shard."""
    desk, tasks, shards = Desk(), Tasks(), sizes.parallelism.shards()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(tasks.close)
        channels = await _gather(config, checkpoint, sizes, settings, desk, stack) if shards[1:] else {}
        own_ip = channels[1].own_ip if channels else "127.0.0.1"
        own = Rank(Assignment.of(shards[0], config, sizes), checkpoint, settings, desk, own_ip)
        stack.callback(own.close)
        stack.push_async_callback(own.mover.close)
        stack.push_async_callback(own.shelf.close)
        stack.push_async_callback(own.intake.close)
        stack.callback(desk.fail, "the worker is shutting down")
        members = [Member(shards[0], own, own.mover, own.shelf, own.rack, own.probe, own.vault, own.intake)]
        connections = []
        for number, channel in sorted(channels.items()):
            assignment = Assignment.of(shards[number], config, sizes)
            channel.send(muster.Welcome(assignment, settings.host, settings.role, settings.transfer))
            channel.missed_beats_allowed = launch.MISSED_BEATS_WHILE_STARTING
            connections.append(connection := Connection(channel))
            connection.offer(desk)
            tasks.spawn(_watch(connection, number, desk))
            proxy = connection.proxy
            parts = proxy(Mover), proxy(Shelf), proxy(Rack), proxy(Probe), proxy(Vault), proxy(Intake)
            members.append(Member(shards[number], proxy(Rank), *parts))
        loaded = await _unless_failed(desk, asyncio.gather(*(member.rank.load() for member in members)))
        for connection in connections:
            stack.callback(connection.proxy(Follower).dismiss)
        first_weights_id = common_weights_id([each.digests for each in loaded])
        yield Team(members, desk, _numerics_id(loaded, sizes), first_weights_id, connections, own.tracer)


async def _gather(
    config: EngineConfig,
    checkpoint: Checkpoint,
    sizes: Sizes,
    settings: PeerSettings,
    desk: Desk,
    stack: AsyncExitStack,
) -> dict[int, Channel]:
    parallelism = sizes.parallelism
    host, port = launch.meeting_place(config, settings.cluster_key) if config.nnodes > 1 else ("127.0.0.1", 0)
    key = settings.cluster_key if config.nnodes > 1 else secrets.token_hex(16)
    with net.bind(host, port, "--dist-init-addr") as listener:
        net.listen(listener)
        own = str(checkpoint.folder), config.load_format, None, config.base_gpu_id
        orders = launch.Orders(host, listener.getsockname()[1], key, settings.cluster_key, parallelism, 0, *own)
        local_ranks = launch.ranks_of_node(parallelism, 0, config.nnodes)[1:]
        for ending in await stack.enter_async_context(launch.followers(orders, local_ranks)):
            ending.add_done_callback(lambda ended: None if ended.cancelled() else desk.fail(ended.result()))
        if config.nnodes > 1:
            logger.info("waiting for the other nodes at %s", config.dist_init_addr)
        description, others = muster.describe(parallelism, checkpoint), range(1, parallelism.rank_count)
        return await _unless_failed(desk, muster.gather(listener, key, description, others))


async def _watch(connection: Connection, number: int, desk: Desk) -> None:
    desk.fail(f"lost rank {number}: {await connection.run()}")


async def _unless_failed(desk: Desk, work: Awaitable[Result]) -> Result:
    task = asyncio.ensure_future(work)
    ignore_failure(task)  # the desk's reason is the one to show
    try:
        await asyncio.wait([task, desk.failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if task.done() and not isinstance(task.exception(), ChannelError):
            return task.result()
        raise SetupError(await desk.failure)
    finally:
        task.cancel()


def _numerics_id(loaded: list[Loaded], sizes: Sizes) -> str:
    """Pipeline and data parallelism change no bit, and so are not in it."""
    parallelism = sizes.parallelism
    parts = ["+".join(dict.fromkeys(each.numerics_id for each in loaded))]
    if parallelism.expert_ranks > 1:
        parts.append(f"tp{parallelism.tensor}-ep{parallelism.expert}of{parallelism.expert_ranks}")
    return "/".join(parts)


def common_weights_id(digests_by_rank: list[Digests]) -> str:
    digests: dict[str, str] = {}
    for number, each in enumerate(digests_by_rank):
        for name, digest in each.items():
            if digests.setdefault(name, digest) != digest:
                raise SetupError(f"rank {number} has another {name} than the rest; give every node the same weights")
    return weights_id(digests)
