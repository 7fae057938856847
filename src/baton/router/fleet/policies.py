"""Ways to pick one of several workers for a prompt."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from baton.config import Policy, RouterConfig
from baton.router.fleet.worker_handle import WorkerHandle

Pick = Callable[[Sequence[WorkerHandle], Sequence[bytes]], WorkerHandle]


def make_policy(name: Policy, config: RouterConfig) -> Pick:
    coordinator = count()
    policies: dict[Policy, Pick] = {
        "random": lambda workers, chunks: random.choice(workers),
        "round_robin": lambda workers, chunks: workers[next(coordinator) % len(workers)],
        "power_of_two": _lighter_of_two,
        "po2": _lighter_of_two,
        "cache_aware": partial(_best_cache, config),
    }
    return policies[name]


def _lighter_of_two(workers: Sequence[WorkerHandle], chunks: Sequence[bytes]) -> WorkerHandle:
    return min(random.sample(workers, min(len(workers), 2)), key=lambda worker: worker.load)


def _best_cache(config: RouterConfig, workers: Sequence[WorkerHandle], chunks: Sequence[bytes]) -> WorkerHandle:
    """The longest match among the workers that are not overloaded. With no good match, the lightest worker."""
    least_load = min(worker.load for worker in workers)
    most_load = max(least_load + config.balance_abs_threshold, least_load * config.balance_rel_threshold)

    def merit(worker: WorkerHandle) -> tuple[int, int, float]:
        matched = worker.affinity.matched(chunks)
        return matched if matched > config.cache_threshold * len(chunks) else 0, -worker.load, -worker.affinity.fullness

    best = max((worker for worker in workers if worker.load <= most_load), key=merit)
    best.affinity.add(chunks)
    return best
