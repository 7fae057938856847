"""Reserves Ray resources for a deployment's workers, and sizes their KV pools."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from baton.cluster.ray.placement import Placer, live_nodes
from baton.cluster.ray.resources import cpus_per_gpu_rank, cpus_per_rank, gpus_per_rank
from baton.cluster.ray.worker import RayWorker, WorkerSpec


@asynccontextmanager
async def placed_workers(
    specs: Sequence[WorkerSpec], environment: Mapping[str, str], timeout_s: float
) -> AsyncIterator[list[RayWorker]]:
    """All workers are placed and sized before any starts, since a running one would lower the others' free memory."""
    config, rank_counts, nodes = specs[0].config, [spec.rank_count for spec in specs], await live_nodes()
    if rank_gpus := gpus_per_rank(config, [node.gpus for node in nodes], rank_counts):
        rank_cpus = cpus_per_gpu_rank([(node.cpus, node.gpus) for node in nodes])
    else:
        rank_cpus = cpus_per_rank([node.cpus for node in nodes], rank_counts)
    placer = Placer(config.threads or rank_cpus, rank_gpus, timeout_s)
    workers = [RayWorker(spec, environment, placer) for spec in specs]
    try:
        for _, worker in sorted(zip(rank_counts, workers, strict=True), key=lambda pair: -pair[0]):
            await worker.place()  # the largest first, while there are whole nodes for them
        pool_tokens = min(await asyncio.gather(*(worker.max_pool_tokens(sum(rank_counts)) for worker in workers)))
        for worker in workers:
            worker.pool_tokens = pool_tokens  # so both roles accept the same requests
        yield workers
    finally:
        await asyncio.gather(*(worker.stop() for worker in workers))
