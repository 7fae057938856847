"""Both samplers on cases worked by hand, and the native one against the torch one on random settings."""

import math
import random
import select
from contextlib import closing

import numpy as np
import pytest
from ml_dtypes import bfloat16

from baton.backends.cpu.runner import CpuRunner
from baton.backends.torch.runner import TorchRunner
from baton.core.step import PENDING_MASK, LogprobOptions, SampleRow, Sampling, Segment, StepPlan
from baton.ops.protocol import Weight
from tests.backends.driving import GREEDY, Sketch, options_for, run

INF = math.inf
FIFTHS = [math.log(share) for share in (0.1, 0.4, 0.2, 0.05, 0.25)]

either_runner = pytest.mark.parametrize("runner_type", [CpuRunner, TorchRunner])


def sample(runner_type, rows, sample_rows, dtype=bfloat16):
    """Sample from logits that are given, as the embeddings of tokens 0, 1 and so on."""
    size = len(rows[0])
    table = np.zeros((size, size), dtype)
    table[: len(rows)] = rows
    sketch = Sketch(lambda ops: ops.sampled_rows(ops.embed(Weight("table", table.shape))), size, {"table": table})
    with closing(runner_type(sketch, sketch, options_for(sketch.layer_states))) as runner:
        return run(runner, StepPlan((Segment(0, range(len(rows)), range(8)),), tuple(sample_rows)))[0]


@either_runner
@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(), [0.1, 0.4, 0.2, 0.05, 0.25]),
        (Sampling(temperature=0.5), [1, 16, 4, 0.25, 6.25]),
        (Sampling(top_k=2), [0, 0.4, 0, 0, 0.25]),
        (Sampling(top_p=0.7), [0, 0.4, 0.2, 0, 0.25]),
        (Sampling(top_k=3, top_p=0.7), [0, 0.4, 0, 0, 0.25]),
        (Sampling(top_p=0.0), [0, 1, 0, 0, 0]),
        (Sampling(min_p=0.2), [0.1, 0.4, 0.2, 0, 0.25]),
        (Sampling(logit_bias=((1, -100.0), (3, math.log(9)))), [0.1, 0, 0.2, 0.45, 0.25]),
    ],
)
def test_draws_walk_the_distribution_in_id_order(runner_type, sampling, shares):
    sample_rows = [SampleRow(0, sampling, draw=(i + 0.5) / 500) for i in range(500)]
    tokens = sample(runner_type, [FIFTHS], sample_rows, np.float16).tokens
    assert tokens == sorted(tokens)
    assert np.bincount(tokens, minlength=5) == pytest.approx(np.multiply(shares, 500 / sum(shares)), abs=1)


@either_runner
def test_ties(runner_type):
    samplings = [GREEDY, Sampling(top_k=1), Sampling(top_p=0.01)]
    sample_rows = [SampleRow(0, sampling, draw=0.99, logprobs=LogprobOptions(top=3)) for sampling in samplings]
    result = sample(runner_type, [[0, 2, 0, 2, 0]], sample_rows)
    assert result.tokens == [1, 3, 3]
    assert [token for token, _ in result.logprobs[0].top] == [1, 3, 0]


@either_runner
def test_only_the_repetition_penalty_counts_the_prompt(runner_type):
    penalties = [{"repetition_penalty": 3.0}, {"presence_penalty": 1.5}, {"frequency_penalty": 1.5}]
    sample_rows = [
        SampleRow(0, Sampling(temperature=0, **penalty), history=[0, 1, 1], prompt_length=1) for penalty in penalties
    ]
    assert sample(runner_type, [[3, 5, 2]], sample_rows).tokens == [2, 1, 0]


def random_sample_row(rng, rows, size):
    sampling = Sampling(
        temperature=rng.choice([0, 0.3, 1, 2.5]),
        top_k=rng.choice([-1, -1, 1, 7, 50, 600, size, size + 5]),
        top_p=rng.choice([1, 1, 0.05, 0.8, 0.99]),
        min_p=rng.choice([0, 0, 0.02, 0.7]),
        repetition_penalty=rng.choice([1, 0.8, 1.3]),
        frequency_penalty=rng.choice([0, -0.5, 0.5]),
        presence_penalty=rng.choice([0, 1.5]),
        logit_bias=tuple((rng.randrange(size), rng.uniform(-5, 5)) for _ in range(rng.choice([0, 9]))),
    )
    return SampleRow(
        row=rng.randrange(rows),
        sampling=sampling,
        draw=rng.random(),
        history=rng.choices(range(size), k=400),
        prompt_length=rng.randrange(401),
        banned=rng.sample(range(size), rng.choice([0, 200])),
        allowed=rng.choice([None, rng.randbytes(-(-size // 8))]),
        given_token=rng.choice([None, None, None, rng.randrange(size)]),
        logprobs=LogprobOptions(rng.choice([0, 1, 20]), tuple(rng.sample(range(size), 3))),
    )


@pytest.mark.usefixtures("instruction_set")
def test_native_sampler_equals_the_reference():
    rng = random.Random(0)
    logits = np.random.default_rng(0).normal(size=(8, 1003)) * np.geomspace(0.1, 8, 8)[:, None]
    sample_rows = [random_sample_row(rng, *logits.shape) for _ in range(500)]
    native, reference = (sample(runner_type, logits, sample_rows) for runner_type in (CpuRunner, TorchRunner))
    assert native.tokens == reference.tokens
    for found, expected in zip(native.logprobs, reference.logprobs, strict=True):
        assert found.chosen == pytest.approx(expected.chosen, abs=1e-5)
        assert found.requested == pytest.approx(expected.requested, abs=1e-5)
        np.testing.assert_allclose(found.top, expected.top, rtol=0, atol=1e-5)


@either_runner
@pytest.mark.usefixtures("instruction_set")
def test_any_input_gives_an_allowed_token_and_finite_logprobs(runner_type):
    nan = math.nan
    rows = [[nan] * 5, [-INF] * 5, [INF, -INF, nan, INF, 0], [3e38, -3e38, 0, 1, 2], [0] * 5]
    samplings = [
        GREEDY,
        Sampling(temperature=1e-300),
        Sampling(temperature=1e300, top_k=2, top_p=1e-300),
        Sampling(top_k=4, top_p=0.999999, min_p=1),
        Sampling(repetition_penalty=1e-300, frequency_penalty=1e300, logit_bias=((1, INF), (2, -INF))),
    ]
    everything = LogprobOptions(top=99, token_ids=(0, 1, 2, 3, 4))
    sample_rows = [
        SampleRow(row, sampling, draw, history=[1, 2, 3], banned=banned, logprobs=everything)
        for row in range(len(rows))
        for sampling in samplings
        for draw in (0, 1 - 2**-53)
        for banned in ([0, 4], range(5))
    ]
    result = sample(runner_type, rows, sample_rows)
    assert set(result.tokens[::2]) <= {1, 2, 3}
    assert set(result.tokens[1::2]) <= set(range(5))
    for found in result.logprobs:
        assert np.isfinite([found.chosen, *found.requested, *(value for _, value in found.top)]).all()


@either_runner
def test_a_step_waits_for_its_pending_masks_and_can_be_closed_meanwhile(runner_type):
    table = np.array([FIFTHS] * 5, bfloat16)
    sketch = Sketch(lambda ops: ops.sampled_rows(ops.embed(Weight("table", table.shape))), 5, {"table": table})
    masks = PENDING_MASK, bytes([0b00101]), PENDING_MASK, None
    plan = StepPlan((Segment(0, [0], [0]),), tuple(SampleRow(0, GREEDY, allowed=mask) for mask in masks))
    with closing(runner_type(sketch, sketch, options_for(sketch.layer_states))) as runner:
        runner.submit_masks([bytes([0b11000]), b""])  # before its step
        assert run(runner, plan)[0].tokens == [4, 2, 1, 1]
        runner.submit(plan)
        assert not select.select([runner], [], [], 0.2)[0]
        runner.submit_masks([b"", bytes([0b01001])])
        assert select.select([runner], [], [], 60)[0] and runner.collect()[0].tokens == [1, 2, 0, 1]
        runner.submit(plan)
        assert not select.select([runner], [], [], 0.1)[0]
