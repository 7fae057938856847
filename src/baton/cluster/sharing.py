"""Divides one host's cores, memory, NUMA nodes and GPUs among its workers."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.errors import SetupError
from baton.sizing.devices import gpu_support_for, resolve
from baton.sizing.gpus import GpuSupport
from baton.sizing.numa_plan import UNBOUND, bindings_of, with_numa_nodes
from baton.sizing.sizes import compute_sizes

logger = logging.getLogger(__name__)


class HostShare(NamedTuple):
    base_gpu_id: int
    sharers: int  # the number of workers on its busiest GPU, itself included


def share_host(configs: Sequence[EngineConfig], checkpoint: Checkpoint) -> list[EngineConfig]:
    """Resolve each worker's device, threads and KV pool size. The workers may differ in their parallelism."""
    gpu_support, given_chunk_tokens = gpu_support_for(configs[0]), configs[0].chunked_prefill_size
    first = resolve(configs[0], checkpoint.stored_dtype, gpu_support)
    configs = [
        resolve(replace(each, device=first.device), checkpoint.stored_dtype, gpu_support, is_quiet=True)
        for each in configs
    ]
    if (bound := with_numa_nodes(configs)) != configs and not first.numa_node:
        try:
            return _sized(bound, checkpoint, gpu_support, given_chunk_tokens)
        except SetupError:  # each node's copy of the weights may be what does not fit
            unbound = [replace(each, numa_node=UNBOUND) for each in configs]
            sized = _sized(unbound, checkpoint, gpu_support, given_chunk_tokens)
            logger.warning("the workers are not bound to NUMA nodes, since memory has room for only one copy")
            return sized
    return _sized(bound, checkpoint, gpu_support, given_chunk_tokens)


def _sized(
    configs: Sequence[EngineConfig], checkpoint: Checkpoint, gpu_support: GpuSupport, given_chunk_tokens: int | None
) -> list[EngineConfig]:
    first = configs[0]
    shares = [HostShare(0, 1)] * len(configs)
    if first.device == "cuda":
        shares = assign_gpus([each.rank_count for each in configs], range(first.base_gpu_id, len(gpu_support.gpus)))
    assigned = [
        (replace(each, base_gpu_id=share.base_gpu_id), share.sharers)
        for each, share in zip(configs, shares, strict=True)
    ]
    sizes = {
        (config, sharers): compute_sizes(config, checkpoint, len(configs), gpu_sharers=sharers)
        for config, sharers in dict.fromkeys(assigned)
    }
    pool_tokens = min(each.pool_tokens for each in sizes.values())  # so both roles accept the same requests
    return [
        replace(
            config,
            threads=config.threads
            if bindings_of(config)
            else sizes[config, sharers].threads,  # it counts its own cores
            max_total_tokens=pool_tokens,
            chunked_prefill_size=given_chunk_tokens,
            mem_fraction_static=config.mem_fraction_static and config.mem_fraction_static / sharers,
        )
        for config, sharers in assigned
    ]


def assign_gpus(rank_counts: Sequence[int], gpus: range) -> list[HostShare]:
    """Give each worker consecutive GPUs, one per rank. The largest worker goes first, and takes the least used."""
    loads, taken = dict.fromkeys(gpus, 0), {}

    def occupancy(run: range) -> tuple[int, int]:
        return max(loads[gpu] for gpu in run), sum(loads[gpu] for gpu in run)

    for worker, count in sorted(enumerate(rank_counts), key=lambda pair: -pair[1]):
        taken[worker] = min((gpus[first : first + count] for first in range(len(gpus) - count + 1)), key=occupancy)
        for gpu in taken[worker]:
            loads[gpu] += 1
    return [HostShare(run.start, occupancy(run)[0]) for _, run in sorted(taken.items())]
