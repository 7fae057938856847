"""Works out how many CPUs and GPUs a rank gets, and which ranks share a process. It makes no call to Ray."""

import math
from collections import Counter
from collections.abc import Sequence

from baton.config import EngineConfig
from baton.errors import SetupError
from baton.sizing.devices import may_use_gpus, needs_gpus


def gpus_per_rank(config: EngineConfig, node_gpus: Sequence[int], rank_counts: Sequence[int]) -> int:
    """With no --device, a deployment uses GPUs only if the cluster has one for every rank."""
    if config.base_gpu_id:
        raise SetupError("--base-gpu-id does nothing on Ray, which chooses the GPUs; leave it out")
    return int(needs_gpus(config) or (may_use_gpus(config) and sum(node_gpus) >= sum(rank_counts)))


def cpus_per_gpu_rank(nodes: Sequence[tuple[int, int]]) -> int:
    """CPUs per GPU rank, from each node's (CPUs, GPUs): few enough that every GPU can be used."""
    return max(min((cpus // gpus for cpus, gpus in nodes if gpus), default=1), 1)


def cpus_per_rank(node_cpus: Sequence[int], rank_counts: Sequence[int]) -> int:
    """The most CPUs that keep each worker on one node, since ranks are slower apart; or else the most that fit."""
    choices = range(max(node_cpus, default=0), 0, -1)
    whole = (cpus for cpus in choices if _fits(node_cpus, [cpus * count for count in rank_counts]))
    apart = (cpus for cpus in choices if _fits(node_cpus, [cpus] * sum(rank_counts)))
    return next(whole, 0) or next(apart, 1)


def leading_bundles(node_of_bundle: Sequence[str]) -> list[int]:
    """The bundles that run `baton serve`. Every such process has the same number of ranks, all on its own node."""
    by_node = sorted(range(len(node_of_bundle)), key=node_of_bundle.__getitem__)
    return by_node[:: math.gcd(*Counter(node_of_bundle).values())]


def bundles_led_by(leader: int, node_of_bundle: Sequence[str]) -> list[int]:
    """The bundles of the ranks that belong to the process in bundle `leader`."""
    by_node = sorted(range(len(node_of_bundle)), key=node_of_bundle.__getitem__)
    return by_node[by_node.index(leader) :][: len(by_node) // len(leading_bundles(node_of_bundle))]


def _fits(node_cpus: Sequence[int], needs: Sequence[int]) -> bool:
    """Simulate placement: the largest worker first, each on the node with the most free CPUs."""
    free = list(node_cpus)
    for need in sorted(needs, reverse=True):
        free[free.index(max(free))] -= need
    return min(free) >= 0
