"""Each native op against its torch reference, on shapes that fill no vector or tile."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from msgspec.structs import replace

from baton.core.step import Segment
from baton.layout import AttentionState
from baton.ops.protocol import ClampedSwiGLU, Projection, Routing
from tests.backends.bench import VOCAB_SIZE

pytestmark = pytest.mark.usefixtures("instruction_set")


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
@pytest.mark.usefixtures("tuning")
def test_linear_at_every_tile_height(bench, inputs, outputs, dtype):
    table, projection = bench.weight(VOCAB_SIZE, inputs), bench.projection(outputs, inputs, dtype=dtype)
    steps = [[bench.segment(0, rows)] for rows in [*range(1, 14), 97, 211]]
    bench.check(lambda ops: ops.linear(ops.embed(table), projection), outputs, steps)


@pytest.mark.usefixtures("tuning")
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

    bench.check(forward, 71, [[bench.segment(0, rows)] for rows in (1, 2, 4, 7, 9, 19)])


@pytest.mark.parametrize("inputs", [1, 37, 64, 130])
@pytest.mark.usefixtures("tuning")
def test_int8_embed_and_linear_at_every_tile_height(bench, inputs):
    table, projection = bench.weight(VOCAB_SIZE, inputs), bench.projection(VOCAB_SIZE, inputs)
    steps = [[bench.segment(0, rows)] for rows in [*range(1, 8), 97]]
    bench.check_int8(lambda ops: ops.linear(ops.sampled_rows(ops.embed(table)), projection), steps)


@pytest.mark.usefixtures("tuning")
def test_int8_with_a_gate_biases_and_a_residual(bench):
    table = bench.weight(VOCAB_SIZE, 45)
    gate, up, other = (bench.projection(VOCAB_SIZE, 45, bias=True, dtype=np.float32) for _ in range(3))

    def forward(ops):
        x = ops.sampled_rows(ops.embed(table))
        return ops.linear(x, other, add=ops.gated_linear(x, gate, up))

    bench.check_int8(forward, [[bench.segment(0, rows)] for rows in (1, 2, 4, 7, 9, 19)])


def test_int8_blocks_of_zeros_and_of_extremes(bench):
    signs = bench.random.choice([-1, 1], (VOCAB_SIZE, 96)) * np.repeat([1, 0, 0.5], 32)
    table, same_signs = bench.constant(signs.astype(bfloat16)), bench.constant((signs / 16).astype(bfloat16))
    bench.check_int8(lambda ops: ops.linear(ops.sampled_rows(ops.embed(table)), Projection(same_signs)))


def test_float32_weights_beyond_float16_keep_their_range(bench):
    table = bench.weight(VOCAB_SIZE, 5, scale=1e-6)
    huge = bench.constant(bench.random.normal(0, 1e6, (9, 5)).astype(bfloat16).astype(np.float32))
    bench.check(lambda ops: ops.linear(ops.embed(table), Projection(huge)), 9)


def test_subnormal_float16_weights(bench):
    table = bench.weight(VOCAB_SIZE, 5, scale=1e5)
    tiny = bench.weight(9, 5, scale=1e-5, dtype=np.float16)
    bench.check(lambda ops: ops.linear(ops.embed(table), Projection(tiny)), 9)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.usefixtures("tuning")
def test_gated_linear(bench, bias):
    table = bench.weight(VOCAB_SIZE, 37)
    gate, up = bench.projection(51, 37, bias=bias), bench.projection(51, 37, bias=bias)
    steps = [[bench.segment(0, rows)] for rows in (1, 2, 4, 7, 9, 19)]
    bench.check(lambda ops: ops.gated_linear(ops.embed(table), gate, up), 51, steps)


def test_gates_far_from_zero(bench):
    table = bench.weight(VOCAB_SIZE, 1)
    gate, up = Projection(bench.weight(51, 1, scale=256)), Projection(bench.weight(51, 1, scale=1 / 256))
    bench.check(lambda ops: ops.gated_linear(ops.embed(table), gate, up), 51)


@pytest.mark.parametrize("head_dim", [2, 22, 64])
def test_rotary(bench, head_dim):
    table = bench.weight(VOCAB_SIZE, 3 * head_dim)
    frequencies = (0.7 ** np.arange(head_dim // 2)).astype(np.float32).tolist()
    steps = [[bench.segment(0, 5), bench.segment(2001, 9)]]
    bench.check(lambda ops: ops.rotary(ops.embed(table), ops.rotary_angles(frequencies), head_dim), 3 * head_dim, steps)


def test_partial_rotary_with_scaled_angles(bench):
    table = bench.weight(VOCAB_SIZE, 3 * 23)
    bench.check(lambda ops: ops.rotary(ops.embed(table), ops.rotary_angles([1, 0.5, 0.125], 1.3), 23), 3 * 23)


def test_scaled_embeddings_plus_positions(bench):
    table, positions = bench.weight(VOCAB_SIZE, 37), bench.weight(45, 37)
    steps = [[bench.segment(0, 5), bench.segment(30, 15)]]
    bench.check(lambda ops: ops.add(ops.embed(table, 2.5), ops.embed_positions(positions)), 37, steps)


def test_rms_norm_of_each_head(bench):
    table, scale = bench.weight(VOCAB_SIZE, 3 * 22), bench.weight(22).plus(1)
    bench.check(lambda ops: ops.rms_norm(ops.embed(table), scale, 0.01), 3 * 22)


@pytest.mark.parametrize("width", [1, 37, 64])
def test_layer_norm(bench, width):
    table = bench.constant(bench.random.normal(3, 1, (VOCAB_SIZE, width)).astype(bfloat16))
    scale, bias = bench.weight(width), bench.weight(width)
    bench.check(lambda ops: ops.layer_norm(ops.embed(table), scale, bias, 0.01), width)


@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid"])
def test_activations(bench, activation):
    table, gate, up = bench.weight(VOCAB_SIZE, 75, scale=2), bench.projection(37, 37), bench.projection(37, 37)

    def forward(ops):
        x, gates, one_gate = ops.split(ops.embed(table), [37, 37, 1])
        gated = ops.add(ops.gate(x, gates, activation), ops.gate(gates, one_gate, activation))
        return ops.add(ops.add(gated, ops.activate(x, activation)), ops.gated_linear(x, gate, up, activation))

    bench.check(forward, 37)


@pytest.mark.parametrize(("heads", "inputs", "outputs"), [(1, 5, 3), (3, 22, 37), (4, 7, 64)])
def test_head_linear_from_a_transposed_weight(bench, heads, inputs, outputs):
    table = bench.weight(VOCAB_SIZE, heads * inputs)
    weight = bench.weight(inputs, heads * outputs, scale=0.3, keeps_precision=True).transpose(1, 0)
    steps = [[bench.segment(0, rows)] for rows in (1, 13, 211)]
    bench.check(lambda ops: ops.head_linear(ops.embed(table), weight, heads), heads * outputs, steps)


def test_int8_leaves_weights_that_keep_precision(bench):
    table, weight = (
        bench.weight(VOCAB_SIZE, 37, keeps_precision=True),
        bench.weight(VOCAB_SIZE, 37, scale=0.2, keeps_precision=True),
    )
    bench.check_int8(lambda ops: ops.linear(ops.sampled_rows(ops.embed(table)), Projection(weight)))


@pytest.mark.parametrize("is_biased", [False, True])
@pytest.mark.parametrize(
    "routing",
    [
        Routing(1),
        Routing(35, normalizes=False),
        Routing(4, normalizes=False, scale=2.5, groups=7, top_groups=3),
        Routing(6, "sigmoid", scale=2.5, groups=5, top_groups=2, scores_per_group=2),
    ],
)
def test_route(bench, routing, is_biased):
    logits = bench.random.normal(0, 1, (VOCAB_SIZE, 35))
    logits[::3] = logits[::3] > 0  # full of ties
    table = bench.constant(logits.astype(np.float16))
    routing = routing._replace(bias=bench.weight(35, scale=0.1, dtype=np.float32) if is_biased else None)
    bench.check(
        lambda ops: ops.route(ops.embed(table), routing), 2 * routing.top_k, [[bench.segment(0, 100)]], tolerance=2e-5
    )


@pytest.mark.parametrize(("width", "inner"), [(37, 21), (64, 96)])
def test_experts(bench, width, inner):
    table, experts = bench.weight(VOCAB_SIZE, 2 * width + 7), bench.experts(7, width, inner)

    def forward(ops):
        x, residual, logits = ops.split(ops.embed(table), [width, width, 7])
        return ops.experts(x, ops.route(logits, Routing(3)), experts, residual)

    bench.check(forward, width, [[bench.segment(0, rows)] for rows in (1, 2, 13, 300)])


@pytest.mark.parametrize(
    ("activation", "is_gated"), [("gelu", True), (ClampedSwiGLU(1.7, 1.5), True), ("relu2", False)]
)
def test_other_experts_with_biases_and_scales(bench, activation, is_gated):
    table, experts = bench.weight(VOCAB_SIZE, 37 + 5), bench.experts(5, 37, 21, is_gated=is_gated, bias=True)
    routing = Routing(2, expert_scales=bench.weight(5))

    def forward(ops):
        x, logits = ops.split(ops.embed(table), [37, 5])
        return ops.experts(x, ops.route(logits, routing), experts, x, None, activation)

    bench.check(forward, 37)


@pytest.mark.parametrize("activation", ["gelu_erf", "relu2", "tanh", "identity"])
def test_activations_outside_the_epilogue(bench, activation):
    table = bench.weight(VOCAB_SIZE, 37, scale=3)
    bench.check(lambda ops: ops.activate(ops.embed(table), activation), 37)


def test_scales_and_grouped_norms(bench):
    table, scale, number = bench.weight(VOCAB_SIZE, 36), bench.weight(36), bench.weight(1)

    def forward(ops):
        x = ops.embed(table)
        y = ops.scale_by_position(ops.rms_norm(x, scale, 0.01, 12), 0.3, 4)
        return ops.add(ops.scale(y, number), ops.scale(ops.rms_norm(x, None, 0.01, 9), 0.7), 0.4)

    bench.check(forward, 36)


def test_token_types_and_rotary_axes(bench):
    table, types = bench.weight(VOCAB_SIZE, 24), bench.weight(2, 24, keeps_precision=True)

    def forward(ops):
        angles = ops.rotary_angles([1, 0.5, 0.2, 0.1], 1.0, [0, 1, 2, 1])
        return ops.rotary(ops.add(ops.embed(table), ops.embed_token_types(types)), angles, 12)

    marked = replace(bench.segment(0, 3), token_types=[0, 1, 1], rotary_positions=[5, 6, 7, 5, 9, 2, 0, 3, 1])
    bench.check(forward, 24, [[bench.segment(4, 2), marked, bench.segment(7, 2)]])


def test_int8_experts(bench):
    table, experts = bench.weight(VOCAB_SIZE, VOCAB_SIZE + 5, keeps_precision=True), bench.experts(5, VOCAB_SIZE, 37)

    def forward(ops):
        x, logits = ops.split(ops.sampled_rows(ops.embed(table)), [VOCAB_SIZE, 5])
        return ops.experts(x, ops.route(logits, Routing(2)), experts, x)

    bench.check_int8(forward, [[bench.segment(0, rows)] for rows in (1, 7)])


@pytest.mark.parametrize(("page_size", "radius"), [(16, None), (5, None), (16, 9), (5, 0)])
def test_bidirectional_attention(bench, page_size, radius):
    table = bench.weight(VOCAB_SIZE, 8 * 22)

    def forward(ops):
        return ops.bidirectional_attention(*ops.split(ops.embed(table), [4 * 22, 2 * 22, 2 * 22]), 0, 22**-0.5, radius)

    steps = [[bench.segment(0, 150), bench.segment(0, 1, [40]), bench.segment(0, 37, range(50, 60))]]
    bench.check(forward, 4 * 22, steps, AttentionState(2, 22), page_size=page_size)
