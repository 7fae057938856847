"""Several ranks against one, through shared memory and through gloo."""

import random
import select
import time
from datetime import timedelta
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from baton.backends import distributed
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from baton.layout.parallel import Parallelism
from tests.backends.driving import read_logprobs, requested_logprobs, run
from tests.backends.ranks import WAYS, open_ranks, run_ranks
from tests.checkpoints import write_tiny
from tests.servers import wait_until

VOCAB_SIZE = 211  # which no number of ranks divides
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=40)
ALONE, TENSOR, PIPELINE = Parallelism(), Parallelism(tensor=2), Parallelism(pipeline=2)
SHARED_EXPERTS = Parallelism(data=2, expert=2, shares_experts=True)
NO_WORK = StepPlan((), ())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def checkpoint(family):
        return open_checkpoint(str(write_tiny(family, tmp_path_factory.mktemp(family), vocab_size=VOCAB_SIZE)))

    return checkpoint


def step(start, tokens, rows=None, embeddings=b""):
    segment = Segment(start, tokens, range(8), state_pages=range(8), embeddings=embeddings)
    return StepPlan((segment,), read_logprobs(range(len(tokens)) if rows is None else rows, range(VOCAB_SIZE)))


def chunked(*ends):
    return [step(start, TOKENS[start:end]) for start, end in zip((0, *ends), ends, strict=False)]


def score(way, checkpoint, sizes, *plans_by_replica, **options):
    with open_ranks(way, checkpoint, sizes, **options) as runners:
        return [requested_logprobs(results) for results in run_ranks(runners, *plans_by_replica)]


def assert_agree(way, found, expected):
    """The cpu backend's bits are equal. PyTorch sums in orders of its own."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 if way == "torch" else 0, equal_nan=False)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", TENSOR),
        ("gemma3", Parallelism(tensor=4, pipeline=2)),
        ("deepseek_v3", Parallelism(tensor=2, expert=2)),
        ("deepseek_v3", Parallelism(tensor=4, expert=2)),
        ("qwen3_next", TENSOR),
    ],
)
def test_tensor_parallel_ranks_agree_with_one(tiny, family, sizes):
    [alone] = score("shm", tiny(family), ALONE, chunked(40))
    for way in WAYS:
        assert_agree(way, score(way, tiny(family), sizes, chunked(30, 31, 40))[0], alone)
    assert np.array_equal(alone, score("shm", tiny(family), sizes, chunked(*range(1, 41)), threads=3)[0])


def test_one_huge_float32_weight_decides_the_format_on_every_rank(tmp_path):
    folder = write_tiny("llama", tmp_path, vocab_size=VOCAB_SIZE, dtype="float32")
    tensors = {name: values.copy() for name, values in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.up_proj.weight"][-1, -1] = 1e5  # beyond float16, and in the last rank's part
    save_file(tensors, folder / "model.safetensors")
    assert_agree("shm", *(score("shm", open_checkpoint(str(folder)), each, chunked(40)) for each in (TENSOR, ALONE)))


@pytest.mark.parametrize("way", WAYS)
def test_a_pipeline_changes_no_bit(tiny, way):
    plans = [step(0, TOKENS[:9], rows=[]), *chunked(9, *range(30, 41))[1:]]
    [alone], [staged] = (score(way, tiny("qwen3_next"), sizes, plans) for sizes in (ALONE, Parallelism(pipeline=4)))
    assert np.array_equal(staged, alone)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("sizes", [TENSOR, PIPELINE], ids=["tensor", "pipeline"])
def test_rows_that_a_segment_brings_count_once(tiny, way, sizes):
    plans = [step(0, TOKENS, embeddings=np.random.default_rng(0).normal(size=(5, 64)).astype("f4").tobytes())]
    assert_agree(way, *(score(way, tiny("llama"), each, plans) for each in (sizes, ALONE)))


def test_int8_ranks_of_the_torch_backend_stay_near_one(tiny):
    """Two inputs that differ in their last bits may round apart."""
    [alone], [found] = (score("torch", tiny("llama"), n, chunked(40), quantization="int8") for n in (ALONE, TENSOR))
    assert np.abs(found - alone).mean() < 0.05


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_next", SHARED_EXPERTS),
        ("deepseek_v3", Parallelism(tensor=2, pipeline=2, data=2, expert=2, shares_experts=True)),
    ],
)
def test_replicas_that_share_experts_agree_with_one_whatever_the_others_do(tiny, family, sizes):
    [alone] = score("shm", tiny(family), ALONE, chunked(40))
    first = [*chunked(32, 33, 40), NO_WORK, NO_WORK]
    second = [step(0, TOKENS[:32], rows=[]), NO_WORK, step(32, TOKENS[32:34]), NO_WORK, step(34, TOKENS[34:])]
    for way in WAYS:
        whole, end = score(way, tiny(family), sizes, first, second, max_rows=32)
        assert_agree(way, whole, alone)
        assert_agree(way, end, alone[32:])


@pytest.mark.parametrize("way", ["shm", "torch"])
def test_pending_tokens_pass_over_a_step_with_no_segments(tiny, way):
    prompt, pending = step(0, TOKENS, rows=[39]), step(40, [-1])
    with open_ranks(way, tiny("mixtral"), SHARED_EXPERTS, quantization="int8") as runners:
        paused, direct = run_ranks(runners, [prompt, NO_WORK, pending], [prompt, pending, NO_WORK])
    assert paused[2].tokens == direct[1].tokens
    assert_agree(way, requested_logprobs(paused), requested_logprobs(direct))


@pytest.mark.parametrize("way", WAYS)
def test_a_stage_runs_ahead_of_the_next(tiny, way):
    with open_ranks(way, tiny("llama"), PIPELINE) as runners:
        for runner in runners.values():
            results = run(runner, *chunked(20, 40))
    assert np.array_equal(requested_logprobs(results), score(way, tiny("llama"), ALONE, chunked(20, 40))[0])


def test_a_stage_that_waits_for_its_input_lends_its_cores(tiny):
    with open_ranks("shm", tiny("llama"), PIPELINE) as runners:
        _, last = runners.values()
        for plan in chunked(20, 40):
            last.submit(plan)
            wait_until(lambda: last._core_share.shared.slot not in last._core_share.busy_slots)


def test_a_slow_rank_is_waited_for_beyond_the_time_to_connect(tiny, monkeypatch):
    monkeypatch.setattr(distributed, "_CONNECT_TIMEOUT", timedelta(seconds=1))
    with open_ranks("gloo", tiny("llama"), Parallelism(tensor=2, pipeline=2)) as runners:
        slow, *others = runners.values()
        for runner in others:
            runner.submit(step(0, TOKENS))
        time.sleep(1.5)
        run(slow, step(0, TOKENS))
        for runner in others:
            wait_until(runner.collect)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("sizes", [TENSOR, PIPELINE], ids=["tensor", "pipeline"])
def test_a_step_fails_when_a_rank_has_left(tiny, way, sizes):
    with open_ranks(way, tiny("llama"), sizes) as runners:
        leaving, waiting = runners.values()
        waiting.submit(step(0, TOKENS))
        leaving.close()
        assert select.select([waiting], [], [], 60)[0]
        with pytest.raises(RuntimeError):
            waiting.collect()
        with pytest.raises(RuntimeError):
            run(waiting, step(0, TOKENS))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("sizes", [TENSOR, PIPELINE], ids=["tensor", "pipeline"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_closes_while_it_waits_for_a_silent_one(tiny, way, sizes, rank):
    with open_ranks(way, tiny("llama"), sizes) as runners:
        waiting = list(runners.values())[rank]
        for plan in chunked(*range(1, 7)):
            waiting.submit(plan)
        time.sleep(0.05)
        assert len(waiting.collect()) < 6
        waiting.close()
