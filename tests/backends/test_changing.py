"""Replacing and releasing what a runner holds, and watching it work."""

import ctypes
import gc
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from baton.backends import load_runner
from baton.backends.pool import PoolMemory
from baton.backends.runner import ProfileOptions
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from baton.layout import AttentionState
from baton.layout.parallel import Parallelism
from baton.ops.protocol import Projection, Routing
from baton.runtime import tracing
from tests.backends.bench import VOCAB_SIZE
from tests.backends.driving import Sketch, open_runner, options_for, read_logprobs, run
from tests.backends.ranks import WAYS, open_ranks, run_ranks
from tests.checkpoints import write_tiny_llama

PLAN = StepPlan((Segment(0, [3, 1, 4, 1, 5], [0]),), read_logprobs([4], range(20)))

either_backend = pytest.mark.parametrize("backend", ["cpu", "torch"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(str(write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE)))


def halved(checkpoint):
    """A reader of other weights."""
    reader = checkpoint.reader()

    def read(weight):
        values = reader.read(weight)
        return (values / 2).astype(values.dtype)

    return changed_reader(reader, read, lambda: f"half of {reader.digest()}")


def changed_reader(reader, read, digest):
    return SimpleNamespace(read=read, digest=digest, format_of=reader.format_of, note=reader.note)


def resident_pages(memory):
    pages = np.zeros(-(-memory.size // os.sysconf("SC_PAGE_SIZE")), np.uint8)
    assert ctypes.CDLL(None).mincore(memory.ctypes, ctypes.c_size_t(memory.size), pages.ctypes) == 0
    return pages & 1


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@either_backend
def test_new_weights_serve_as_if_loaded_at_the_start_and_leave_a_neighbour_alone(checkpoint, backend):
    options = options_for(checkpoint.layer_states, threads=1)
    with closing(load_runner(backend, checkpoint.model, halved(checkpoint), options)) as fresh:
        expected = run(fresh, PLAN)
    with open_runner(backend, checkpoint, threads=1) as runner, open_runner(backend, checkpoint, threads=1) as other:
        before, pool = run(runner, PLAN), bytes(runner.pool)
        runner.load_weights(halved(checkpoint))
        assert bytes(runner.pool) == pool
        assert run(runner, PLAN) == expected
        assert run(other, PLAN) == before != expected


@pytest.mark.parametrize("way", WAYS)
def test_ranks_stay_linked_through_failed_loads_and_releases(checkpoint, way):
    def read_or_fail(weight):
        if weight.name.endswith("post_attention_layernorm.weight"):
            raise OSError("damaged")
        return halved(checkpoint).read(weight)

    with open_ranks(way, checkpoint, Parallelism(tensor=2)) as runners:
        before = run_ranks(runners, [PLAN])
        for runner in runners.values():
            with pytest.raises(OSError, match="damaged"):
                runner.load_weights(changed_reader(checkpoint.reader(), read_or_fail, lambda: "damaged"))
        assert run_ranks(runners, [PLAN]) == before
        for runner in runners.values():
            runner.release_weights()
            runner.release_pool()
            runner.restore_pool()
            runner.load_weights(checkpoint.reader())
        assert run_ranks(runners, [PLAN]) == before


@pytest.mark.parametrize("shares_pool", [False, True])
def test_a_released_pool_takes_no_memory_and_can_be_written_again(shares_pool):
    options = replace(options_for((AttentionState(8, 128),), pool_tokens=8192), shares_pool=shares_pool)
    with closing(PoolMemory(options)) as pool:
        pool.prepare_for(StepPlan((Segment(0, [0], [options.page_count - 1]),), ()))
        pool.memory.fill(1)
        assert resident_pages(pool.memory).all()
        pool.release()
        assert not resident_pages(pool.memory).any()
        assert not shares_pool or os.fstat(pool.descriptor).st_blocks == 0
        pool.memory[-1] = 7
        assert pool.memory.sum() == 7


def test_released_weights_take_no_memory(bench):
    table = bench.constant(np.ones((VOCAB_SIZE, 1 << 16), np.float16))
    sketch = Sketch(
        lambda ops: ops.linear(ops.sampled_rows(ops.embed(table)), Projection(table)), VOCAB_SIZE, bench.tensors
    )
    with closing(load_runner("cpu", sketch, sketch, options_for(sketch.layer_states))) as runner:
        run(runner, PLAN)
        full_bytes = resident_bytes()
        runner.release_weights()
        assert full_bytes - resident_bytes() > 0.9 * sketch.read(table).nbytes
        assert runner.collect() == []
        with pytest.raises(ValueError, match="released"):
            runner.submit(PLAN)


@either_backend
def test_a_profile_has_only_its_own_steps_on_the_shared_clock(checkpoint, backend):
    with open_runner(backend, checkpoint, threads=1) as runner:
        run(runner, PLAN)
        start_us = tracing.now_us()
        runner.start_profile(ProfileOptions())
        run(runner, PLAN)
        runner.load_weights(checkpoint.reader())
        run(runner, PLAN)
        events = runner.stop_profile().events
        end_us = tracing.now_us()
    if backend == "cpu":  # the other has the events of PyTorch's profiler
        assert [event["args"]["rows"] for event in events if event["name"] == "step"] == [5, 5]
    assert any("linear" in event["name"] for event in events)
    assert all(start_us <= event["ts"] <= event["ts"] + event["dur"] <= end_us for event in events)


def test_a_profile_is_capped(checkpoint, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_EVENTS", 50)
    with open_runner("cpu", checkpoint) as runner:
        runner.start_profile(ProfileOptions())
        run(runner, *[PLAN] * 9)
        assert len(runner.stop_profile().events) == 50


@either_backend
def test_experts_are_counted_exactly_for_each_route(bench, backend):
    tables, top_ks = [bench.weight(VOCAB_SIZE, width, dtype=np.float16) for width in (5, 12)], (2, 3)
    head, segment = bench.projection(VOCAB_SIZE, 5), bench.segment(0, 100)

    def forward(ops):
        for table, top_k in zip(tables, top_ks, strict=True):
            ops.route(ops.embed(table), Routing(top_k=top_k, scoring="softmax", normalizes=True))
        return ops.linear(ops.sampled_rows(ops.embed(tables[0])), head)

    sketch, plan = Sketch(forward, VOCAB_SIZE, bench.tensors), StepPlan((segment,), read_logprobs([0], [0]))
    with closing(load_runner(backend, sketch, sketch, options_for(sketch.layer_states))) as runner:
        run(runner, plan)
        runner.start_counting_experts()
        run(runner, plan, plan)
        counts = runner.stop_counting_experts()
    for found, table, top_k in zip(counts, tables, top_ks, strict=True):
        chosen = np.argsort(-sketch.read(table)[segment.tokens], kind="stable")[:, :top_k]
        assert found.tolist() == (2 * np.bincount(chosen.ravel(), minlength=table.shape[1])).tolist()


def test_a_shared_pool_needs_none_of_the_names_that_conda_s_python_lacks(monkeypatch):
    for name in ("os.memfd_create", "os.MFD_CLOEXEC", "os.MFD_ALLOW_SEALING", "fcntl.F_ADD_SEALS"):
        monkeypatch.delattr(name, raising=False)
    options = replace(options_for((AttentionState(1, 2),)), shares_pool=True)
    with closing(PoolMemory(options)) as pool, pytest.raises(PermissionError):
        os.ftruncate(pool.descriptor, 0)
