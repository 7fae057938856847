"""Load-balancing policies: each picks one of several workers for a prompt."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from baton.config import Policy, RouterConfig
from baton.router.fleet.worker_handle import WorkerHandle

Pick = Callable[[Sequence[WorkerHandle], Sequence[bytes]], WorkerHandle]


def make_policy(name: Policy, config: RouterConfig) -> Pick:
    counter = count()
    policies: dict[Policy, Pick] = {
        "random": lambda workers, chunks: random.choice(workers),
        "round_robin": lambda workers, chunks: workers[next(counter) % len(workers)],
        "power_of_two": _power_of_two,
        "po2": _power_of_two,
        "cache_aware": partial(_cache_aware, config),
    }
    return policies[name]


def _power_of_two(workers: Sequence[WorkerHandle], chunks: Sequence[bytes]) -> WorkerHandle:
    return min(random.sample(workers, min(len(workers), 2)), key=lambda worker: worker.load)


def _cache_aware(config: RouterConfig, workers: Sequence[WorkerHandle], chunks: Sequence[bytes]) -> WorkerHandle:
    """The longest prefix match among the workers that are not overloaded. With no good match, the least loaded."""
    min_load = min(worker.load for worker in workers)
    max_load = max(min_load + config.balance_abs_threshold, min_load * config.balance_rel_threshold)

    def score(worker: WorkerHandle) -> tuple[int, int, float]:
        matched = worker.affinity.matched(chunks)
        return matched if matched > config.cache_threshold * len(chunks) else 0, -worker.load, -worker.affinity.fullness

    return max((worker for worker in workers if worker.load <= max_load), key=score)
