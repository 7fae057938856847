"""The gated activation kernel of SwiGLU and GeGLU."""

import triton
import triton.language as tl
from torch import Tensor

from baton.ops.protocol import ClampedSwiGLU, Gating

_BLOCK_COLUMNS = tl.constexpr(1024)


def gating_constants(activation: Gating) -> dict[str, str | float]:
    """A kernel's arguments for `gated`."""
    if isinstance(activation, ClampedSwiGLU):
        return {"ACTIVATION": "clamped_swiglu", "ALPHA": activation.alpha, "LIMIT": activation.limit}
    return {"ACTIVATION": activation, "ALPHA": 0.0, "LIMIT": 0.0}


def gate(x: Tensor, gates: Tensor, activation: Gating) -> Tensor:
    """x * activation(gates), where `gates` is as wide as x or is one column."""
    output = x.new_empty(x.shape)
    _gate[len(x), triton.cdiv(x.shape[1], _BLOCK_COLUMNS.value)](
        x, gates, output, x.stride(0), gates.stride(0),
        WIDTH=x.shape[1], HAS_ONE_GATE=gates.shape[1] == 1, **gating_constants(activation),
    )  # fmt: skip
    return output


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Most are made of one sigmoid, since 1 + tanh(y) = 2 * sigmoid(2 * y)."""
    if ACTIVATION == "identity":
        y = x
    elif ACTIVATION == "relu2":
        y = tl.maximum(x, 0.0) * x
    elif ACTIVATION == "gelu_erf":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "tanh":
        y = 2 / (1 + tl.exp(-2 * x)) - 1
    else:
        inner = 1.5957691216057308 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu" else x
        sigmoid = 1 / (1 + tl.exp(-inner))
        y = sigmoid if ACTIVATION == "sigmoid" else x * sigmoid
    return y


@triton.jit
def gated(
    x: tl.tensor, gates: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        y = (tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x)) + 1) * gates / (1 + tl.exp(-ALPHA * gates))
    else:
        y = x * activate(gates, ACTIVATION)
    return y


@triton.jit
def _gate(
    x: tl.tensor, gates: tl.tensor, output: tl.tensor, x_stride: tl.tensor, gate_stride: tl.tensor, WIDTH: tl.constexpr,
    HAS_ONE_GATE: tl.constexpr, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
    mask = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
    own_gates = tl.load(gates + row * gate_stride + (columns * 0 if HAS_ONE_GATE else columns), mask, 0.0)
    tl.store(output + row * WIDTH + columns, gated(values, own_gates.to(tl.float32), ACTIVATION, ALPHA, LIMIT), mask)
