"""The kernels that keep no state."""

import pytest
import torch

from baton.ops.protocol import ClampedSwiGLU, Expert, Projection, Routing, Weight
from tests.backends.kernels.comparing import DTYPES, assert_close, both_ops, columns, random

pytestmark = [pytest.mark.parametrize("dtype", DTYPES), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize(("rows", "runs", "width"), [(3, 1, 72), (2, 5, 12), (2, 3, 1000), (0, 1, 8)])
def test_norm_alone_and_with_the_residual(rows, runs, width, dtype):
    plain, kernels = both_ops(dtype)
    (x, y), scale = columns(rows, runs * width, runs * width, dtype=dtype), Weight("scale", (width,))
    assert_close(kernels.rms_norm(x, scale, 0.1), plain.rms_norm(x, scale, 0.1))
    total = kernels.add(x, y)
    for _ in range(2):  # the second finds the sum made
        assert_close(kernels.rms_norm(total, scale, 0.1), plain.rms_norm(x + y, scale, 0.1))
    assert torch.equal(total, x + y)


def test_a_sum_that_no_norm_takes_is_still_made(dtype):
    plain, kernels = both_ops(dtype)
    x, y = columns(3, 8, 8, dtype=dtype)
    projection = Projection(Weight("matrix", (8, 8)))
    results = [torch.cat([ops.linear(ops.add(x, y), projection, add=ops.add(y, y)), x]) for ops in (kernels, plain)]
    assert torch.equal(*results)


@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid"])
@pytest.mark.parametrize(("rows", "width", "gate_width"), [(2, 1100, 1100), (3, 7, 1), (0, 8, 8)])
def test_gate(rows, width, gate_width, activation, dtype):
    plain, kernels = both_ops(dtype)
    x, gates = columns(rows, width, gate_width, dtype=dtype)
    gates[:1] *= 50
    assert_close(kernels.gate(x, gates, activation), plain.gate(x, gates, activation))


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3),
        Routing(1, normalizes=False, scale=2.5),
        Routing(4, "sigmoid", bias=Weight("bias", (15,)), groups=3, top_groups=2, scores_per_group=2),
        Routing(2, groups=5, top_groups=1),
    ],
)
def test_route(routing, dtype):
    plain, kernels = both_ops(dtype)
    logits, _ = columns(5, 15, 1, dtype=dtype)
    logits[0] = 0  # among equals the lowest index wins
    assert_close(kernels.route(logits, routing), plain.route(logits, routing))
    assert kernels.route(logits[:0], routing).shape == (0, 2 * routing.top_k)


def test_a_row_of_nan_still_chooses_experts(dtype):
    routes = both_ops(dtype)[1].route(random(1, 6, dtype=dtype) * torch.nan, Routing(2))
    assert routes[0, :2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rows", "hidden", "inner", "first", "count", "adds"),
    [(1, 136, 70, 0, 5, True), (23, 24, 10, 2, 3, False), (9, 24, 10, 1, 1, True), (0, 8, 8, 0, 5, True)],
)
def test_experts(rows, hidden, inner, first, count, adds, dtype):
    plain, kernels = both_ops(dtype)
    x, residual = columns(rows, hidden, hidden, dtype=dtype)
    arguments = (
        x,
        plain.route(random(rows, 5), Routing(2)),
        experts(count, hidden, inner),
        "silu",
        residual if adds else None,
    )
    assert_close(*(ops._apply_experts(*arguments, first, torch.clone) for ops in (kernels, plain)))


def test_experts_with_many_tiles_each(dtype):
    plain, kernels = both_ops(dtype)
    arguments = random(130, 8, dtype=dtype), plain.route(random(130, 9), Routing(8)), experts(2, 8, 8), "silu", None, 7
    assert_close(*(ops._apply_experts(*arguments, torch.clone) for ops in (kernels, plain)))


@pytest.mark.parametrize(
    ("activation", "is_gated"), [("gelu", True), (ClampedSwiGLU(1.7, 1.5), True), ("relu2", False)]
)
def test_other_experts_with_biases(activation, is_gated, dtype):
    plain, kernels = both_ops(dtype)
    each = experts(3, 24, 10, is_gated, has_bias=True)
    arguments = random(5, 24, dtype=dtype), plain.route(random(5, 3), Routing(2)), each, activation, None, 0
    assert_close(*(ops._apply_experts(*arguments, torch.clone) for ops in (kernels, plain)))


@pytest.mark.parametrize("activation", ["gelu_erf", "relu2", "tanh", "identity", ClampedSwiGLU(1.7, 1.5)])
def test_other_gates(activation, dtype):
    plain, kernels = both_ops(dtype)
    x, gates = columns(3, 37, 37, dtype=dtype)
    assert_close(*(ops.gate(x, gates, activation) for ops in (kernels, plain)))


def experts(count, hidden, inner, is_gated=True, has_bias=False):
    def projection(name, outputs, inputs):
        return Projection(Weight(name, (outputs, inputs)), Weight(f"{name}.bias", (outputs,)) if has_bias else None)

    return [
        Expert(
            projection(f"{index}.gate", inner, hidden) if is_gated else None,
            projection(f"{index}.up", inner, hidden),
            projection(f"{index}.down", hidden, inner),
        )
        for index in range(count)
    ]
