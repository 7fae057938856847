"""A step's result names the rows that are not finite."""

from contextlib import closing

import numpy as np
import pytest

from baton.backends import load_runner
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from baton.ops.protocol import Projection, Weight
from tests.backends.driving import Sketch, open_runner, options_for, read_logprobs, requested_logprobs, run
from tests.checkpoints import write_weights

VOCAB_SIZE, HIDDEN_SIZE = 99, 64


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize(("backend", "quantization"), [("cpu", None), ("cpu", "int8"), ("torch", None)])
def test_a_row_without_a_sample_row_is_named_and_its_neighbour_is_unchanged(tmp_path, family, backend, quantization):
    checkpoint = open_checkpoint(str(write_weights(family, tmp_path, vocab_size=VOCAB_SIZE)))
    embeddings = np.ones((4, HIDDEN_SIZE), np.float32)

    def plan():
        first = Segment(0, [1] * 6, [0], embeddings.tobytes(), state_pages=[0])
        return StepPlan((first, Segment(0, [5, 6, 7], [1], state_pages=[1])), read_logprobs([8], range(VOCAB_SIZE)))

    finite = plan()
    embeddings[2, 40] = np.nan
    with open_runner(backend, checkpoint, quantization=quantization) as runner:
        before, during, after = run(runner, finite, plan(), finite)
    assert before.non_finite_rows == [] and after == before
    assert 2 in during.non_finite_rows and max(during.non_finite_rows) < 6
    tolerance = 0 if backend == "cpu" else 1e-4  # only the cpu backend promises the same bits in any batch
    np.testing.assert_allclose(requested_logprobs([during]), requested_logprobs([before]), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("backend", "quantization"), [("cpu", None), ("cpu", "int8"), ("torch", None)])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_named(backend, quantization, value):
    def forward(ops):
        x = ops.sampled_rows(ops.embed(Weight("table", (37, 32))))
        return ops.linear(ops.rms_norm(x, Weight("norm", (32,)), 1e-6), Projection(Weight("table", (37, 32))))

    tensors = {"table": np.ones((37, 32), np.float32), "norm": np.array([1] * 31 + [value], np.float32)}
    sketch = Sketch(forward, 37, tensors)
    options = options_for(sketch.layer_states, quantization=quantization)
    with closing(load_runner(backend, sketch, sketch, options)) as runner:
        [result] = run(runner, StepPlan((Segment(0, [1, 2, 3], [0]),), read_logprobs([1], [0])))
    assert result.non_finite_rows == [1]
