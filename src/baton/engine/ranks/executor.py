"""The executor: starts a worker's ranks, and gives the leader a handle to each."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from baton.checkpoint.checkpoint import Checkpoint
from baton.checkpoint.reader import weights_id
from baton.config import EngineConfig
from baton.engine.disagg.kv_transfer import KVTransfer
from baton.engine.disagg.link import Link
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.hicache.rank_cache import RankCache
from baton.engine.ranks import launch, rendezvous
from baton.engine.ranks.broadcast import BroadcastReceiver
from baton.engine.ranks.follower import Follower
from baton.engine.ranks.leader import Leader, OnResults
from baton.engine.ranks.loras import RankLoras
from baton.engine.ranks.profiler import RankProfiler
from baton.engine.ranks.rank import Assignment, LoadedShard, Rank
from baton.engine.ranks.rpc import RpcConnection
from baton.engine.ranks.weights import Digests, RankWeights
from baton.errors import SetupError
from baton.layout.parallel import Shard
from baton.runtime import net
from baton.runtime.numa import NumaBinding
from baton.runtime.tasks import Tasks, ignore_failure
from baton.runtime.tracing import Tracer
from baton.sizing.sizes import Sizes
from baton.transport.channel import Channel, ChannelError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class RankHandle(NamedTuple):
    """The parts of one rank: the objects themselves for rank 0, and RPC proxies for a follower."""

    shard: Shard
    rank: Rank
    kv_transfer: KVTransfer
    rank_cache: RankCache
    loras: RankLoras
    profiler: RankProfiler
    rank_weights: RankWeights
    broadcast: BroadcastReceiver


@dataclass(frozen=True)
class Executor:
    handles: list[RankHandle]  # the leader's own first
    leader: Leader
    numerics_id: str
    weights_id: str  # at launch
    connections: list[RpcConnection]
    tracer: Tracer  # of the leader's own rank

    def enforce_heartbeats(self, missed_beats_allowed: int) -> None:
        """End the start-up grace period: from now on, --heartbeat-timeout holds in both directions."""
        for connection in self.connections:
            connection.channel.missed_beats_allowed = missed_beats_allowed
            connection.proxy(Follower).enforce_heartbeats(missed_beats_allowed)

    def replica(self, number: int) -> list[RankHandle]:
        return [handle for handle in self.handles if handle.shard.replica == number]


@asynccontextmanager
async def start_executor(
    config: EngineConfig,
    checkpoint: Checkpoint,
    sizes: Sizes,
    settings: PeerSettings,
    bindings: list[NumaBinding],
    *,
    on_results: OnResults,
    on_control_link: Callable[[Link], None],
) -> AsyncIterator[Executor]:
    """Start this node's ranks, wait for the others', and have each load its shard."""
    leader, tasks, shards = Leader(on_results), Tasks(), sizes.parallelism.shards()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(tasks.close)
        channels: dict[int, Channel] = {}
        if shards[1:]:
            channels = await _connect_followers(config, checkpoint, sizes, settings, bindings, leader, stack)
        own_ip = channels[1].own_ip if channels else "127.0.0.1"
        own = Rank(Assignment.of(shards[0], config, sizes), checkpoint, settings, leader, own_ip, on_control_link)
        stack.callback(own.close)
        stack.push_async_callback(own.kv_transfer.close)
        stack.push_async_callback(own.rank_cache.close)
        stack.push_async_callback(own.broadcast.close)
        stack.callback(leader.fail, "the worker is shutting down")
        handles = [RankHandle(shards[0], own, *own.parts)]
        connections = []
        for number, channel in sorted(channels.items()):
            assignment = Assignment.of(shards[number], config, sizes)
            channel.send(rendezvous.JoinReply(assignment, settings.host, settings.role, settings.transfer))
            channel.missed_beats_allowed = launch.missed_beats_while_starting(settings)
            connections.append(connection := RpcConnection(channel))
            connection.offer(leader)
            tasks.spawn(_watch(connection, number, leader))
            proxy = connection.proxy
            parts = (
                proxy(KVTransfer),
                proxy(RankCache),
                proxy(RankLoras),
                proxy(RankProfiler),
                proxy(RankWeights),
                proxy(BroadcastReceiver),
            )
            handles.append(RankHandle(shards[number], proxy(Rank), *parts))
        loaded = await _unless_failed(leader, asyncio.gather(*(handle.rank.load() for handle in handles)))
        for connection in connections:
            stack.callback(connection.proxy(Follower).shut_down)
        first_weights_id = common_weights_id([each.digests for each in loaded], checkpoint)
        yield Executor(handles, leader, _numerics_id(loaded), first_weights_id, connections, own.tracer)


async def _connect_followers(
    config: EngineConfig,
    checkpoint: Checkpoint,
    sizes: Sizes,
    settings: PeerSettings,
    bindings: list[NumaBinding],
    leader: Leader,
    stack: AsyncExitStack,
) -> dict[int, Channel]:
    parallelism = sizes.parallelism
    host, port = launch.rendezvous_address(config, settings.cluster_key) if config.nnodes > 1 else ("127.0.0.1", 0)
    key = settings.cluster_key if config.nnodes > 1 else secrets.token_hex(16)
    with net.bind(host, port, "--dist-init-addr") as listener:
        net.listen(listener)
        own = str(checkpoint.path), config.load_format, None, config.base_gpu_id, config.context_length, bindings
        spec = launch.FollowerSpec(host, listener.getsockname()[1], key, settings.cluster_key, parallelism, 0, *own)
        local_ranks = launch.ranks_of_node(parallelism, 0, config.nnodes)[1:]
        for ending in await stack.enter_async_context(launch.followers(spec, local_ranks)):
            ending.add_done_callback(lambda ended: None if ended.cancelled() else leader.fail(ended.result()))
        if config.nnodes > 1:
            logger.info("waiting for the other nodes at %s", config.dist_init_addr)
        description, others = rendezvous.describe(parallelism, checkpoint), range(1, parallelism.rank_count)
        return await _unless_failed(leader, rendezvous.gather(listener, key, description, others))


async def _watch(connection: RpcConnection, number: int, leader: Leader) -> None:
    leader.fail(f"lost rank {number}: {await connection.run()}")


async def _unless_failed(leader: Leader, work: Awaitable[Result]) -> Result:
    task = asyncio.ensure_future(work)
    ignore_failure(task)  # the leader's reason is the one to show
    try:
        await asyncio.wait([task, leader.failure], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if task.done() and not isinstance(task.exception(), ChannelError):
            return task.result()
        raise SetupError(await leader.failure)
    finally:
        task.cancel()


def _numerics_id(loaded: list[LoadedShard]) -> str:
    """Nodes with unlike GPUs or builds have an id each."""
    return "+".join(dict.fromkeys(each.numerics_id for each in loaded))


def common_weights_id(digests_by_rank: list[Digests], checkpoint: Checkpoint) -> str:
    digests: dict[str, str] = {}
    for number, each in enumerate(digests_by_rank):
        for name, digest in each.items():
            if digests.setdefault(name, digest) != digest:
                raise SetupError(f"rank {number} differs from the rest in {name}; give every node the same weights")
    return weights_id({name: each for name, each in digests.items() if name not in checkpoint.draft_tensor_names})
