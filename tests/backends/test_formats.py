"""The kernels of the quantized formats, against float64 on the dequantized weights."""

from contextlib import closing

import numpy as np
import pytest

from baton.backends.cpu.runner import CpuRunner
from baton.core.step import SampleRow, Segment, StepPlan
from baton.ops.protocol import Projection, Weight
from tests.backends.driving import GREEDY, Sketch, options_for, outputs_of, run
from tests.backends.random_formats import CODE_COUNTS, FORMATS, random_rows

pytestmark = pytest.mark.usefixtures("instruction_set")


def add_weight(bench, rows):
    weight = Weight(f"weight{len(bench.tensors)}", rows.codes.shape)
    bench.tensors[weight.name] = rows
    return weight


def products(bench, rows, *inputs):
    weight, table = add_weight(bench, rows), bench.weight(1, rows.codes.shape[1])
    segments = [Segment(0, [0] * len(x), range(16), embeddings=x.astype(np.float32).tobytes()) for x in inputs]
    return outputs_of(bench.tensors, lambda ops: ops.linear(ops.embed(table), Projection(weight)), *segments)


def assert_is_product(found, x, rows):
    """To within float32's rounding of the terms."""
    values = rows.values().astype(float)
    assert np.all(np.abs(found - x @ values.T) <= 2e-6 * np.abs(x).sum(axis=1, keepdims=True) * np.abs(values).max())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("depth", [24, 592])
@pytest.mark.usefixtures("tuning")
def test_a_product_is_right_and_the_same_at_every_tile_height(bench, name, depth):
    rows = random_rows(bench.random, FORMATS[name], 101, depth)
    # Each 16 inputs reach 127 steps, so rounding them to int8 loses nothing.
    levels = bench.random.integers(-127, 128, (105, depth))
    levels[:, ::16] = 127
    x = levels * 2.0 ** bench.random.integers(-3, 3, (105, 19)).repeat(32, axis=1)[:, :depth]
    *few, many = products(bench, rows, *(x[:count] for count in (*range(1, 14), 105)))
    assert_is_product(many, x, rows)
    assert all(np.array_equal(each, many[: len(each)]) for each in few)


@pytest.mark.parametrize("name", FORMATS)
def test_the_largest_codes_and_inputs_overflow_no_sum(bench, name):
    rows = random_rows(bench.random, FORMATS[name], 256, 64)
    rows.codes[:] = np.arange(256)[:, None] % CODE_COUNTS.get(rows.format.codes, 16)
    rows.codes[rows.codes % 128 == 127] -= rows.format.codes == "fp8"
    x = np.array([[1.0] * 64, [-1.0] * 64, [1.0, 1.0, -1.0, -1.0] * 16])
    assert_is_product(products(bench, rows, x)[0], x, rows)


@pytest.mark.parametrize("name", FORMATS)
def test_an_embedding_is_read_from_its_codes(bench, name):
    rows = random_rows(bench.random, FORMATS[name], 37, 300)
    weight = add_weight(bench, rows)
    [found] = outputs_of(bench.tensors, lambda ops: ops.embed_positions(weight), Segment(0, [0] * 37, range(3)))
    np.testing.assert_allclose(found, rows.values(), rtol=1e-6, atol=1e-6 * np.abs(found).max())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_is_not_rounded_away(bench, bad):
    weight, table = add_weight(bench, random_rows(bench.random, FORMATS["Q4_K"], 1, 64)), bench.weight(1, 64)
    scale = bench.constant(np.array([1] * 40 + [bad] + [1] * 23, np.float32))

    def forward(ops):
        return ops.linear(ops.rms_norm(ops.sampled_rows(ops.embed(table)), scale, 1e-6), Projection(weight))

    sketch = Sketch(forward, 1, bench.tensors)
    with closing(CpuRunner(sketch, sketch, options_for(sketch.layer_states))) as runner:
        [result] = run(runner, StepPlan((Segment(0, [0], [0]),), (SampleRow(0, GREEDY),)))
    assert list(result.non_finite_rows) == [0]
