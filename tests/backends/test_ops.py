"""Each native op against its torch reference, on shapes that fill no vector or tile."""

from contextlib import closing

import numpy as np
import pytest
from ml_dtypes import bfloat16

from baton.backends.cpu.runner import CpuRunner
from baton.backends.ops import Projection, Weight
from baton.backends.torch.runner import TorchRunner
from baton.core.step import Segment, StepPlan
from baton.layout import AttentionState
from tests.backends.driving import Sketch, fill_with_nan, options_for, read_logprobs, requested_logprobs, run

pytestmark = pytest.mark.usefixtures("instruction_set")

VOCAB_SIZE = 301


class Bench:
    """Puts an op between a random embedding and a head that passes its output on unchanged."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.tensors = {}

    def constant(self, values):
        weight = Weight(f"weight{len(self.tensors)}", values.shape)
        self.tensors[weight.name] = values
        return weight

    def weight(self, *shape, scale=1.0, dtype=bfloat16):
        return self.constant(self.random.normal(0, scale, shape).astype(dtype))

    def projection(self, outputs, inputs, *, bias=False, dtype=bfloat16):
        weight = self.weight(outputs, inputs, scale=inputs**-0.5, dtype=dtype)
        return Projection(weight, self.weight(outputs) if bias else None)

    def segment(self, start, length, pages=range(128)):
        return Segment(start, self.random.integers(VOCAB_SIZE, size=length).tolist(), list(pages))

    def check(self, forward, width, steps=None, layer=None, **options):
        """Both backends must agree on `forward`'s output and on the bytes that it leaves in the pool."""
        head = Projection(self.constant(np.eye(VOCAB_SIZE, width, dtype=bfloat16)))
        sketch = Sketch(lambda ops: ops.linear(ops.readout_rows(forward(ops)), head), VOCAB_SIZE, self.tensors)
        # The last logit is 0, so subtracting its log probability gives back the others.
        self.compare(sketch, [*range(width), VOCAB_SIZE - 1], steps, layer, **options)

    def check_int8(self, forward, steps=None):
        """`forward` gives the logits itself: a head would round them, and two near numbers may round apart."""
        self.compare(Sketch(forward, VOCAB_SIZE, self.tensors), range(VOCAB_SIZE), steps, None, quantization="int8")

    def compare(self, sketch, columns, steps, layer, **options):
        plans = [
            StepPlan(tuple(step), read_logprobs(range(sum(len(each.tokens) for each in step))[::-1], columns))
            for step in steps or [[self.segment(0, 19)]]
        ]
        outputs, pools = [], []
        for runner_type in (CpuRunner, TorchRunner):
            runner_options = options_for((layer,) if layer else sketch.layer_states, **options)
            with closing(runner_type(sketch, sketch, runner_options)) as runner:
                fill_with_nan(runner)
                logprobs = requested_logprobs(run(runner, *plans))
                outputs.append(logprobs[:, :-1] - logprobs[:, -1:])
                pools.append(np.array(runner.pool))
        assert np.abs(outputs[1]).max() > 0.1
        np.testing.assert_allclose(*outputs, rtol=1e-5, atol=1e-5, equal_nan=False)
        assert np.array_equal(*pools)


@pytest.fixture
def bench():
    return Bench()


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_embed(bench, dtype):
    table = bench.weight(VOCAB_SIZE, 37, dtype=dtype)
    bench.check(lambda ops: ops.embed(table), 37, [[Segment(0, range(VOCAB_SIZE), range(128))]])


@pytest.mark.parametrize("width", [1, 37, 64])
def test_rms_norm(bench, width):
    table, scale = bench.weight(VOCAB_SIZE, width), bench.weight(width)
    bench.check(lambda ops: ops.rms_norm(ops.embed(table), scale, 0.01), width)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 33), (130, 95)])
def test_linear_at_every_tile_height(bench, inputs, outputs, dtype):
    table, projection = bench.weight(VOCAB_SIZE, inputs), bench.projection(outputs, inputs, dtype=dtype)
    steps = [[bench.segment(0, rows)] for rows in [*range(1, 14), 97, 211]]
    bench.check(lambda ops: ops.linear(ops.embed(table), projection), outputs, steps)


def test_linear_with_several_projections_biases_and_a_residual(bench):
    table = bench.weight(VOCAB_SIZE, 37 + 71)
    projections = [
        bench.projection(21, 37, bias=True),
        bench.projection(3, 37, dtype=np.float16),
        bench.projection(47, 37, bias=True),
    ]

    def forward(ops):
        x, residual = ops.split(ops.embed(table), [37, 71])
        return ops.linear(x, *projections, add=residual)

    bench.check(forward, 71)


@pytest.mark.parametrize("inputs", [1, 37, 64, 130])
def test_int8_embed_and_linear_at_every_tile_height(bench, inputs):
    table, projection = bench.weight(VOCAB_SIZE, inputs), bench.projection(VOCAB_SIZE, inputs)
    steps = [[bench.segment(0, rows)] for rows in [*range(1, 8), 97]]
    bench.check_int8(lambda ops: ops.linear(ops.readout_rows(ops.embed(table)), projection), steps)


def test_int8_with_a_gate_biases_and_a_residual(bench):
    table = bench.weight(VOCAB_SIZE, 45)
    gate, up, other = (bench.projection(VOCAB_SIZE, 45, bias=True, dtype=np.float32) for _ in range(3))

    def forward(ops):
        x = ops.readout_rows(ops.embed(table))
        return ops.linear(x, other, add=ops.gated_linear(x, gate, up))

    bench.check_int8(forward)


def test_int8_blocks_of_zeros_and_of_extremes(bench):
    signs = bench.random.choice([-1, 1], (VOCAB_SIZE, 96)) * np.repeat([1, 0, 0.5], 32)
    table, same_signs = bench.constant(signs.astype(bfloat16)), bench.constant((signs / 16).astype(bfloat16))
    bench.check_int8(lambda ops: ops.linear(ops.readout_rows(ops.embed(table)), Projection(same_signs)))


def test_float32_weights_beyond_float16_keep_their_range(bench):
    table = bench.weight(VOCAB_SIZE, 5, scale=1e-6)
    huge = bench.constant(bench.random.normal(0, 1e6, (9, 5)).astype(bfloat16).astype(np.float32))
    bench.check(lambda ops: ops.linear(ops.embed(table), Projection(huge)), 9)


def test_subnormal_float16_weights(bench):
    table = bench.weight(VOCAB_SIZE, 5, scale=1e5)
    tiny = bench.weight(9, 5, scale=1e-5, dtype=np.float16)
    bench.check(lambda ops: ops.linear(ops.embed(table), Projection(tiny)), 9)


@pytest.mark.parametrize("bias", [False, True])
def test_gated_linear(bench, bias):
    table = bench.weight(VOCAB_SIZE, 37)
    gate, up = bench.projection(51, 37, bias=bias), bench.projection(51, 37, bias=bias)
    bench.check(lambda ops: ops.gated_linear(ops.embed(table), gate, up), 51)


def test_gates_far_from_zero(bench):
    table = bench.weight(VOCAB_SIZE, 1)
    gate, up = Projection(bench.weight(51, 1, scale=256)), Projection(bench.weight(51, 1, scale=1 / 256))
    bench.check(lambda ops: ops.gated_linear(ops.embed(table), gate, up), 51)


@pytest.mark.parametrize("head_dim", [2, 22, 64])
def test_rotary(bench, head_dim):
    table = bench.weight(VOCAB_SIZE, 3 * head_dim)
    frequencies = (0.7 ** np.arange(head_dim // 2)).astype(np.float32).tolist()
    steps = [[bench.segment(0, 5), bench.segment(2001, 9)]]
    bench.check(lambda ops: ops.rotary(ops.embed(table), ops.rotary_angles(frequencies)), 3 * head_dim, steps)


@pytest.mark.parametrize("kv_dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "page_size"),
    [(1, 1, 2, 1), (2, 3, 22, 7), (3, 1, 64, 16), (1, 2, 130, 48), (1, 13, 6, 200)],
)
def test_attention(bench, kv_heads, group, head_dim, page_size, kv_dtype):
    widths = [kv_heads * group * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    table = bench.weight(VOCAB_SIZE, sum(widths), dtype=np.float16)
    pages = bench.random.permutation(2048 // page_size).tolist()
    one, other = pages[::2], pages[1::2]
    steps = [
        [bench.segment(0, 1, one), bench.segment(0, 121, other)],
        [bench.segment(1, 270, one), bench.segment(121, 11, other)],
        [bench.segment(271, 1, one), bench.segment(132, 1, other)],
    ]

    def forward(ops):
        return ops.attention(*ops.split(ops.embed(table), widths), 0)

    layer = AttentionState(kv_heads, head_dim)
    bench.check(forward, widths[0], steps, layer, page_size=page_size, kv_dtype=kv_dtype)


def test_keys_round_to_the_nearest_finite_float16(bench):
    # A product of two 16-bit values is exact in float32, so both backends round the same numbers.
    table = bench.weight(VOCAB_SIZE, 1, dtype=np.float16)
    sizes = bench.constant(np.geomspace(1e-7, 6e4, 50)[:, None].astype(np.float16))
    zeros, values = bench.constant(np.zeros((50, 1), np.float16)), bench.weight(50, 1)

    def forward(ops):
        q, k, v = (ops.linear(ops.embed(table), Projection(weight)) for weight in (zeros, sizes, values))
        return ops.attention(q, k, v, 0)

    bench.check(forward, 50, [[bench.segment(0, 300)]], AttentionState(1, 50))
