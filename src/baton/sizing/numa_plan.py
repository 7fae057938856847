"""Shares a host's NUMA nodes among its ranks, so that each reads its weights from its own nodes' memory."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from baton.config import EngineConfig
from baton.errors import SetupError
from baton.runtime import numa
from baton.runtime.numa import NumaBinding
from baton.sizing.devices import asks_for_torch, gpu_support_for

UNBOUND = ("none",)


def share_nodes(nodes: Sequence[int], processes: int) -> list[Sequence[int]]:
    """Each process gets neighbouring nodes, or shares one if there are too few."""
    starts = [process * len(nodes) // processes for process in range(processes + 1)]
    return [nodes[starts[process] : max(starts[process + 1], starts[process] + 1)] for process in range(processes)]


def with_numa_nodes(configs: Sequence[EngineConfig]) -> list[EngineConfig]:
    """Gives each of a host's workers its --numa-node. A given one lists the ranks of all of them in turn."""
    counts, given = [-(-each.rank_count // each.nnodes) for each in configs], configs[0].numa_node
    if given == UNBOUND:
        return list(configs)
    if not given:
        nodes = list(numa.cpus_by_node())
        if len(nodes) < 2 or sum(counts) < 2 or not _uses_cpu_backend(configs[0]):
            return list(configs)
        given = tuple(",".join(map(str, share)) for share in share_nodes(nodes, sum(counts)))
    if len(given) != sum(counts) or "none" in given:
        raise SetupError(f"--numa-node does not fit the {sum(counts)} ranks on this host; give one for each, or none")
    shares = iter(given)
    return [replace(each, numa_node=tuple(islice(shares, count))) for each, count in zip(configs, counts, strict=True)]


def bindings_of(config: EngineConfig) -> list[NumaBinding]:
    """One for each rank on this host, or none. Call it before binding, which hides the other nodes."""
    if config.numa_node in ((), UNBOUND):
        return []
    cpus = numa.cpus_by_node()
    shares = [sorted(set(map(int, share.split(",")))) for share in config.numa_node]
    if absent := [node for share in shares for node in share if node not in cpus]:
        usable = ", ".join(map(str, cpus)) or "none"
        raise SetupError(f"--numa-node names node {absent[0]}, on which Baton may not run; choose from {usable}")
    return [NumaBinding(share, [cpu for node in share for cpu in cpus[node]]) for share in shares]


def _uses_cpu_backend(config: EngineConfig) -> bool:
    return not asks_for_torch(config) and not gpu_support_for(config).gpus
