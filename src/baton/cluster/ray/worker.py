"""A worker whose processes are on Ray's nodes."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray
from msgspec.structs import replace
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.cluster.ray.agent import Agent
from baton.cluster.ray.connection import first_sentence
from baton.cluster.ray.placement import Placer, RayNode, RayPlacement
from baton.cluster.ray.resources import bundles_led_by, leading_bundles
from baton.config import LAST_SAVES_S, EngineConfig, Role
from baton.errors import SetupError

_CALL_TIMEOUT_S = 120.0  # the first call waits for the actor to start
_DOWNLOAD_TIMEOUT_S = 1800.0
_STOP_TIMEOUT_S = 8.0

_RemoteAgent = ray.remote(Agent)


class WorkerSpec(NamedTuple):
    """One worker, as the user asked for it."""

    role: Role
    config: EngineConfig
    rank_count: int


class _PlacedAgent(NamedTuple):
    """An `Agent` actor and its node."""

    actor: Any
    node: RayNode

    async def call(self, method: str, *arguments: object, timeout_s: float | None = _CALL_TIMEOUT_S) -> Any:
        try:
            return await asyncio.wait_for(getattr(self.actor, method).remote(*arguments), timeout_s)
        except (ray.exceptions.RayError, TimeoutError) as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            if isinstance(cause, SetupError):
                raise SetupError(f"on the Ray node at {self.node.ip}: {cause}") from None
            if "No module named 'baton" in str(error):
                raise SetupError(f"the Ray node at {self.node.ip} lacks Baton; install this version there") from None
            raise SetupError(f"lost a worker on the Ray node at {self.node.ip} ({first_sentence(cause)})") from None


class RayWorker:
    """Each start takes a new placement group, so that a worker whose node is gone comes back on another."""

    def __init__(self, spec: WorkerSpec, environment: Mapping[str, str], placer: Placer) -> None:
        self.role = spec.role
        self.url = ""
        self.pool_tokens = 0  # allotted before the first start
        self._spec = spec
        self._environment = environment
        self._placer = placer
        self._placement: RayPlacement | None = None
        self._agents: list[_PlacedAgent] = []  # in the order of --node-rank
        self._dist_init_addr: str | None = None

    async def place(self) -> None:
        placement = self._placement = await self._placer.place(f"{self.role} worker", self._spec.rank_count)
        nodes, placed_agents = [node.id for node in placement.nodes], []
        for bundle in leading_bundles(nodes):
            with_gpus = bundles_led_by(bundle, nodes) if self._placer.rank_gpus else []
            placed_agents.append(await asyncio.to_thread(_start_agent, placement, bundle, with_gpus))
        self._agents = placed_agents
        self._dist_init_addr = await self._agents[0].call("free_address") if self._agents[1:] else None

    async def max_pool_tokens(self, total_ranks: int) -> int:
        """The largest KV pool that leaves each node memory for all the ranks that could move there after a failure."""
        config = replace(self._spec.config, nnodes=len(self._agents), dist_init_addr=self._dist_init_addr)
        config = config if self._placer.rank_gpus else replace(config, device="cpu")
        ranks_per_process = self._spec.rank_count // len(self._agents)

        async def ask(agent: _PlacedAgent) -> int:
            max_ranks = min(agent.node.cpus // self._placer.rank_cpus, total_ranks)
            process_count = -(-max_ranks // ranks_per_process)
            return int(await agent.call("pool_tokens", config, process_count, timeout_s=_DOWNLOAD_TIMEOUT_S))

        return min(await asyncio.gather(*map(ask, self._agents)))

    async def start(self, flags: Sequence[str]) -> None:
        try:
            if self._placement is None:
                await self.place()
            urls = [
                await agent.call("start", self.role, [*flags, *self._node_flags(node_rank)], self._environment)
                for node_rank, agent in enumerate(self._agents)
            ]
        except SetupError:
            await self.stop()
            raise
        self.url = urls[0]

    async def ended(self) -> str:
        """Wait for any of the worker's processes to exit, and then release them all."""
        endings = [asyncio.create_task(agent.call("ended", timeout_s=None)) for agent in self._agents]
        try:
            reason = str(await next(asyncio.as_completed(endings)))
        except SetupError as error:
            reason = str(error)
        finally:
            for ending in endings:
                ending.cancel()
            await asyncio.gather(*endings, return_exceptions=True)
        await self._release()
        return reason

    async def stop(self) -> None:
        timeout_s = _STOP_TIMEOUT_S + LAST_SAVES_S * self._spec.config.enable_hierarchical_cache
        stops = (agent.call("stop", timeout_s=timeout_s) for agent in self._agents)
        await asyncio.gather(*stops, return_exceptions=True)
        await self._release()

    def _node_flags(self, node_rank: int) -> list[str]:
        flags = [f"--threads={self._placer.rank_cpus}", f"--max-total-tokens={self.pool_tokens}"]
        if not self._placer.rank_gpus:  # the node's GPUs, if any, were not reserved
            flags.append("--device=cpu")
        if self._dist_init_addr:
            flags += [f"--nnodes={len(self._agents)}", f"--node-rank={node_rank}"]
            flags += [f"--dist-init-addr={self._dist_init_addr}"]
        return flags

    async def _release(self) -> None:
        placement, self._placement, self._agents = self._placement, None, []
        if placement is not None:
            await self._placer.release(placement)


def _gpu_of(placement: RayPlacement, bundle: int) -> str:
    """Ray tells which GPU a bundle holds only to a task that runs in it."""
    strategy = PlacementGroupSchedulingStrategy(placement.group, bundle)
    task = ray.remote(lambda: ray.get_gpu_ids()).options(num_cpus=0, num_gpus=1, scheduling_strategy=strategy)
    try:
        return str(ray.get(task.remote(), timeout=_CALL_TIMEOUT_S)[0])
    except ray.exceptions.RayError as error:
        ip = placement.nodes[bundle].ip
        raise SetupError(f"lost a GPU on the Ray node at {ip} ({first_sentence(error)})") from None


def _start_agent(placement: RayPlacement, bundle: int, bundles_with_gpus: Sequence[int]) -> _PlacedAgent:
    gpu_ids = [_gpu_of(placement, each) for each in bundles_with_gpus]
    node, strategy = placement.nodes[bundle], PlacementGroupSchedulingStrategy(placement.group, bundle)
    return _PlacedAgent(_RemoteAgent.options(num_cpus=0, scheduling_strategy=strategy).remote(node.ip, gpu_ids), node)
