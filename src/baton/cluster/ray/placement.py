"""Placement groups: one for each worker, with a bundle of CPUs, and perhaps a GPU, for each rank.

Ray's calls block on the head node, so they run in threads: the router shares this event loop.
"""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from baton.errors import SetupError

_NODE_LABEL = "ray.io/node-id"
_UNUSED_NODE_TIMEOUT_S = 2.0  # short, since a node with none of our workers may be full of other jobs


class RayNode(NamedTuple):
    id: str
    ip: str
    cpus: int
    gpus: int


class RayPlacement(NamedTuple):
    group: Any
    nodes: list[RayNode]  # of each bundle


async def live_nodes() -> list[RayNode]:
    return [_node(entry) for entry in await asyncio.to_thread(ray.nodes) if entry["Alive"]]


class Placer:
    def __init__(self, rank_cpus: int, rank_gpus: int, timeout_s: float) -> None:
        self.rank_gpus = rank_gpus
        self.rank_cpus = rank_cpus
        self._timeout_s = timeout_s
        self._held: list[RayPlacement] = []

    async def place(self, name: str, rank_count: int) -> RayPlacement:
        """Pack a worker's ranks, and prefer a node with no other worker. Ray does not spread separate groups."""
        used = {node for placement in self._held for node in placement.nodes}
        cpus, gpus = rank_count * self.rank_cpus, rank_count * self.rank_gpus
        unused = [
            node.id for node in await live_nodes() if node not in used and node.cpus >= cpus and node.gpus >= gpus
        ]
        if unused:
            with suppress(TimeoutError):
                return await self._reserve(rank_count, {_NODE_LABEL: f"in({','.join(unused)})"}, _UNUSED_NODE_TIMEOUT_S)
        try:
            return await self._reserve(rank_count, {}, self._timeout_s)
        except TimeoutError:
            if self.rank_gpus:
                raise SetupError(
                    f"Ray found no room in {self._timeout_s:g} s for the {name} ({rank_count} x {self.rank_cpus} CPUs "
                    "and a GPU); add nodes with GPUs, or pass fewer workers or --device cpu"
                ) from None
            sizes = "+".join(str(node.cpus) for node in await live_nodes())
            raise SetupError(
                f"Ray found no room in {self._timeout_s:g} s for the {name} ({rank_count} x {self.rank_cpus} CPUs) "
                f"on nodes of {sizes} CPUs; add nodes, or pass fewer workers or --threads"
            ) from None

    async def release(self, placement: RayPlacement) -> None:
        """This ends the group's actors too."""
        self._held.remove(placement)
        await asyncio.to_thread(ray.util.remove_placement_group, placement.group)

    async def _reserve(self, rank_count: int, labels: dict[str, str], timeout_s: float) -> RayPlacement:
        bundle = {"CPU": self.rank_cpus} | ({"GPU": self.rank_gpus} if self.rank_gpus else {})
        bundles, selectors = [bundle] * rank_count, [labels] * rank_count if labels else None
        group = await asyncio.to_thread(ray.util.placement_group, bundles, "PACK", bundle_label_selector=selectors)
        try:
            await asyncio.wait_for(group.ready(), timeout_s)
            placement = RayPlacement(group, await asyncio.to_thread(_nodes_of, group))
        except BaseException:
            await asyncio.to_thread(ray.util.remove_placement_group, group)
            raise
        self._held.append(placement)
        return placement


def _nodes_of(group: Any) -> list[RayNode]:
    ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes = {entry["NodeID"]: _node(entry) for entry in ray.nodes()}
    if not all(node_id in nodes for node_id in ids.values()):
        raise SetupError("a Ray node was lost as a worker was placed on it; try again")
    return [nodes[ids[bundle]] for bundle in sorted(ids)]


def _node(entry: dict[str, Any]) -> RayNode:
    cpus, gpus = (int(entry["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
    return RayNode(entry["NodeID"], entry["NodeManagerAddress"], cpus, gpus)
