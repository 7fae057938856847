"""Adapters against merged weights and the other backend, and what their bits may not depend on."""

import random
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from baton.backends import load_runner
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from baton.ops.adapter import LoraFactors
from tests.backends.bench import VOCAB_SIZE
from tests.backends.driving import Sketch, open_runner, options_for, read_logprobs, requested_logprobs, run
from tests.backends.random_adapters import RandomAdapter
from tests.checkpoints import write_tiny_llama

ADAPTERS = {
    1: RandomAdapter(1, {"_proj": 16, "lm_head": 3}),
    2: RandomAdapter(2, {"q_proj": 5, "v_proj": 40, "up_proj": 1}),
    3: RandomAdapter(3, {"k_proj": 8, "gate_proj": 7, "up_proj": 20, "down_proj": 33}),
    4: RandomAdapter(4, {}),
}
NUMBERS = [1, 0, 2, 1, 3, 2, 4, 1]  # of each sequence
SEQUENCES = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (110, 9, 31, 2, 17, 5, 3, 1)]
ALL_AT_ONCE = [[(index, len(tokens)) for index, tokens in enumerate(SEQUENCES)]]

either_backend = pytest.mark.parametrize("backend", ["cpu", "torch"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 78, "num_attention_heads": 6, "head_dim": 22}
    return open_checkpoint(str(write_tiny_llama(tmp_path_factory.mktemp("model"), tied=False, **sizes)))


def score(runner, steps, numbers=NUMBERS):
    """Each sequence's log probabilities. A step is a list of (sequence, token count)."""
    found = [[] for _ in SEQUENCES]
    for step in steps:
        segments = []
        for index, count in step:
            start, pages = len(found[index]), range(8 * index, 8 * index + 8)
            segments.append(Segment(start, SEQUENCES[index][start : start + count], pages, adapter=numbers[index]))
        owners = [index for index, count in step for _ in range(count)]
        plan = StepPlan(tuple(segments), read_logprobs(range(len(owners))[::-1], range(0, VOCAB_SIZE, 7)))
        for index, logprobs in zip(owners, requested_logprobs(run(runner, plan))[::-1], strict=True):
            found[index].append(logprobs)
    return list(map(np.array, found))


def score_adapted(backend, checkpoint, steps, **options):
    with open_runner(backend, checkpoint, kv_dtype="float32", **options) as runner:
        for number, adapter in ADAPTERS.items():
            runner.add_adapter(number, adapter)
        return score(runner, steps)


def random_steps():
    rng = random.Random(0)
    left = {index: len(tokens) for index, tokens in enumerate(SEQUENCES)}
    while left:
        chosen = rng.sample(sorted(left), rng.randint(1, len(left)))
        step = [(index, min(left[index], rng.choice([1, 1, 1, 2, 3, 14]))) for index in chosen]
        left = {index: rest for index in left if (rest := left[index] - dict(step).get(index, 0))}
        yield step


@pytest.mark.usefixtures("instruction_set")
def test_the_backends_agree_on_a_mixed_batch(checkpoint):
    native, plain = (score_adapted(backend, checkpoint, ALL_AT_ONCE, threads=1) for backend in ("cpu", "torch"))
    np.testing.assert_allclose(np.concatenate(native), np.concatenate(plain), rtol=0, atol=2e-4, equal_nan=False)


@pytest.mark.usefixtures("instruction_set", "tuning")
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_bits_depend_only_on_the_row_and_its_adapter(checkpoint, quantization):
    together = score_adapted("cpu", checkpoint, ALL_AT_ONCE, quantization=quantization)
    apart = score_adapted("cpu", checkpoint, random_steps(), quantization=quantization, threads=3)
    with open_runner("cpu", checkpoint, kv_dtype="float32", quantization=quantization) as runner:
        base = score(runner, ALL_AT_ONCE, [0] * len(SEQUENCES))
    assert all(map(np.array_equal, together, apart))
    assert list(map(np.array_equal, together, base)) == [number in (0, 4) for number in NUMBERS]


@either_backend
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_product_gains_the_factors_times_its_unrounded_input(bench, backend, quantization):
    table, head = bench.weight(VOCAB_SIZE, 50, keeps_precision=True), bench.projection(VOCAB_SIZE, 50, bias=True)
    sketch = Sketch(lambda ops: ops.linear(ops.sampled_rows(ops.embed(table)), head), VOCAB_SIZE, bench.tensors)
    adapter, tokens = RandomAdapter(0, {head.weight.name: 6}), [5, 200, 17]
    segments = (Segment(0, tokens, [0], adapter=9), Segment(0, tokens, [1]))
    options = options_for(sketch.layer_states, quantization=quantization, threads=1)
    with closing(load_runner(backend, sketch, sketch, options)) as runner:
        runner.add_adapter(9, adapter)
        found = requested_logprobs(run(runner, StepPlan(segments, read_logprobs(range(6), range(VOCAB_SIZE)))))
    down, up = adapter.factors(head.weight)
    gained, expected = found[:3] - found[3:], sketch.read(table)[tokens].astype(np.float32) @ down.T @ up.T
    np.testing.assert_allclose(gained - gained[:, :1], expected - expected[:, :1], rtol=0, atol=1e-5)


@either_backend
def test_adapters_outlive_the_weights_until_they_are_removed(checkpoint, backend):
    steps = [[(3, 2)]]
    with open_runner(backend, checkpoint, threads=1) as runner:
        runner.add_adapter(1, ADAPTERS[1])
        before = score(runner, steps)[3]
        runner.release_weights()
        runner.load_weights(checkpoint.reader())
        assert np.array_equal(score(runner, steps)[3], before)
        runner.remove_adapter(1)
        with pytest.raises(ValueError if backend == "cpu" else KeyError):  # the torch backend checks no plans
            score(runner, steps)
        assert not np.array_equal(score(runner, steps, [0] * len(SEQUENCES))[3], before)


@pytest.mark.parametrize(
    ("extra_inputs", "value", "cause"), [(1, 1, "fit"), (0, np.nan, "finite"), (0, 1e5, "at most")]
)
def test_factors_that_cannot_be_packed_change_nothing(checkpoint, extra_inputs, value, cause):
    def factors(weight):
        outputs, inputs = weight.shape
        return LoraFactors(np.ones((2, inputs + extra_inputs), np.float32), np.full((outputs, 2), value, np.float32))

    with open_runner("cpu", checkpoint) as runner:
        with pytest.raises(ValueError, match=f"q_proj.*{cause}"):
            runner.add_adapter(1, SimpleNamespace(factors=factors))
        with pytest.raises(ValueError, match="not loaded"):
            score(runner, [[(3, 2)]])
