"""Workers on one host: one copy of the weights, and cores that follow the work."""

import subprocess
import sys
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from baton.backends.cpu import _native, cores, packing, program
from baton.backends.cpu.cores import CoreShare
from baton.backends.cpu.host_memory import HostMemory
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from baton.memory.allocation import can_share_huge_pages
from tests.backends.driving import open_runner, run
from tests.checkpoints import write_tiny_llama
from tests.servers import wait_until

VOCAB_SIZE = 83
PROMPT = StepPlan((Segment(0, [1] * 500, range(32)),), ())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """One test spoils these weights in shared memory, so no other module may use their size of vocabulary."""
    return open_checkpoint(str(write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE)))


@pytest.fixture
def share_name(monkeypatch):
    """Gives this test a `CoreShare` of its own, so that the workers of other tests are not its neighbours."""
    name = uuid.uuid4().hex
    monkeypatch.setattr(cores, "xxh3_64_hexdigest", lambda cpus: name)
    return name


def test_memory_is_filled_once_and_outlives_its_first_holder():
    name, fills = uuid.uuid4().hex, []

    def join(_=None):
        return HostMemory(name, 100, lambda memory: fills.append(memory.fill(7)), 10)

    with ThreadPoolExecutor(4) as pool:
        holders = sorted(pool.map(join, range(4)), key=lambda holder: holder.slot)
    holders[3].memory[0] = 9
    holders[0].close()
    holders[0] = join()
    assert [(holder.slot, *holder.memory[:2]) for holder in holders] == [(slot, 9, 7) for slot in range(4)]
    assert len(fills) == 1
    for holder in holders:
        holder.close()
    with closing(join()) as afresh:
        assert afresh.memory[0] == 7


def test_equal_weights_are_shared_and_others_are_not(checkpoint, tmp_path, monkeypatch):
    arenas = []

    def note_arena(*arguments):
        arenas.append(HostMemory(*arguments))
        return arenas[-1]

    monkeypatch.setattr(packing, "HostMemory", note_arena)
    other = open_checkpoint(str(write_tiny_llama(tmp_path, vocab_size=VOCAB_SIZE, seed=1)))
    with open_runner("cpu", checkpoint), open_runner("cpu", checkpoint), open_runner("cpu", other):
        first, same, different = (arena.memory for arena in arenas)
        assert np.array_equal(first, same) and not np.array_equal(first, different)
        first[0] ^= 1
        assert np.array_equal(first, same) == can_share_huge_pages()
        monkeypatch.setattr(packing, "_PACKER_DIGESTS", ["of another build"])
        with open_runner("cpu", checkpoint):
            assert not np.array_equal(first, arenas[-1].memory)


@pytest.mark.usefixtures("share_name")
def test_a_worker_uses_a_neighbours_core_only_while_the_neighbour_is_idle(checkpoint, monkeypatch):
    monkeypatch.setattr(program, "usable_cores", lambda: 2)
    process = psutil.Process()
    before = {thread.id for thread in process.threads()}

    def threads_that_work():
        def run_times_s():
            """By id, since other threads start and end meanwhile."""
            return Counter({thread.id: thread.user_time for thread in process.threads() if thread.id not in before})

        start = run_times_s()
        while (spent := run_times_s() - start).total() < 0.4:
            run(worker, *[PROMPT] * 10)
        return sum(each_s > 0.02 for each_s in spent.values())

    with open_runner("cpu", checkpoint, threads=2) as worker, closing(CoreShare().shared) as neighbour:
        busy_bits = neighbour.memory.view("u8")
        assert threads_that_work() == 2
        busy_bits |= np.uint64(1 << neighbour.slot)
        try:
            assert threads_that_work() == 1
        finally:
            busy_bits &= ~np.uint64(1 << neighbour.slot)
        assert threads_that_work() == 2


def test_the_cores_of_a_worker_that_died_at_work_come_back(share_name, monkeypatch):
    monkeypatch.setattr(cores, "_SWEEP_INTERVAL_S", 0)
    code = """if True:
        import sys
        from baton.backends.cpu import cores
        cores.xxh3_64_hexdigest = lambda cpus: sys.argv[1]
        shared = cores.CoreShare().shared
        shared.memory.view("u8")[0] |= 1 << shared.slot
        print(shared.slot, flush=True)
        input()
    """
    share = CoreShare()
    with (
        closing(share.shared),
        subprocess.Popen([sys.executable, "-c", code, share_name], stdin=-1, stdout=-1) as child,
    ):
        slot = int(child.stdout.readline())
        share.sweep()
        assert slot in share.busy_slots
        child.kill()
        wait_until(lambda: share.sweep() or slot not in share.busy_slots)


@pytest.mark.parametrize(
    ("weights", "core_count", "threads"),
    [
        ((4, 4), 16, [8, 8]),
        ((8, 1), 11, [9, 2]),
        ((1, 8, 1), 13, [2, 9, 2]),
        ((8, 1), 2, [1, 1]),
        ((1, 8, 1), 2, [1] * 3),
    ],
)
def test_busy_workers_divide_the_cores_by_their_weights(share_name, weights, core_count, threads):
    shares = [CoreShare() for _ in weights]
    for share, weight in zip(shares, weights, strict=True):
        share.set_weight(weight)
        share.shared.memory[0] |= 1 << share.shared.slot
    assert [_native.thread_share(each.shared.memory, each.shared.slot, core_count) for each in shares] == threads
    for share in shares:
        share.shared.close()
