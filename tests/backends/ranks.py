"""The runners of all of a worker's ranks in one process, joined by real memory files or real gloo."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from baton.backends import load_runner
from baton.backends.groups import Group, Groups
from baton.backends.pool import sealed_file
from tests.backends.driving import options_for, run

WAYS = {"shm": ("cpu", True), "gloo": ("cpu", False), "torch": ("torch", False)}


class DictStore:
    def __init__(self):
        self._values = {}
        self._changed = threading.Condition()

    def put(self, key, value):
        with self._changed:
            assert key not in self._values
            self._values[key] = value
            self._changed.notify_all()

    def wait_for(self, key):
        with self._changed:
            assert self._changed.wait_for(lambda: key in self._values, 60), f"no rank has put {key}"
            return self._values[key]


@contextmanager
def open_ranks(way, checkpoint, sizes, **options):
    """Each shard's runner."""
    backend, is_one_host = WAYS[way]
    with ExitStack() as descriptors:
        rendezvous = {}

        def group(name, rank, size):
            if name not in rendezvous:
                descriptor = sealed_file(0) if is_one_host else None
                rendezvous[name] = descriptor, DictStore()
                if is_one_host:
                    descriptors.callback(os.close, descriptor)
            return Group(rank, size, *rendezvous[name], "127.0.0.1")

        def groups_of(shard):
            replica, stage, index = shard.replica, shard.stage, shard.index
            return Groups(
                group(("tensor", replica, stage), index, sizes.tensor) if sizes.tensor > 1 else None,
                group(("data", stage, index), replica, sizes.data) if sizes.shares_experts else None,
                None if shard.is_first_stage else group(("pipe", replica, stage - 1, index), 1, 2),
                None if shard.is_last_stage else group(("pipe", replica, stage, index), 0, 2),
                group(("expert", stage), shard.expert_rank, sizes.expert_ranks)
                if sizes.shares_experts and sizes.tensor > 1
                else None,
            )

        def load(shard, groups):
            model = checkpoint.model.part(shard)
            alone = options_for(model.layer_states, **{"kv_dtype": "float32", "threads": 1, **options})
            return load_runner(backend, model, checkpoint.reader(), replace(alone, groups=groups))

        shards = sizes.shards()
        with ThreadPoolExecutor(len(shards)) as loaders:
            runners = dict(zip(shards, loaders.map(load, shards, list(map(groups_of, shards))), strict=True))
    with ExitStack() as stack:
        yield {shard: stack.enter_context(closing(runner)) for shard, runner in runners.items()}


def run_ranks(runners, *plans_by_replica):
    """Each replica's results, on which all ranks of its last stage must agree."""
    with ThreadPoolExecutor(len(runners)) as drivers:
        steps = {shard: drivers.submit(run, runners[shard], *plans_by_replica[shard.replica]) for shard in runners}
    results = {}
    for shard, step in steps.items():
        found = step.result()
        if shard.is_last_stage:
            assert results.setdefault(shard.replica, found) == found
    return list(results.values())
