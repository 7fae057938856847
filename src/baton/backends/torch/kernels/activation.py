"""The gated activation kernel of SwiGLU and GeGLU."""

import triton
import triton.language as tl
from torch import Tensor

from baton.ops.protocol import Activation

_BLOCK_COLUMNS = tl.constexpr(1024)


def gate(x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    """x * activation(gates), where `gates` is as wide as x or is one column."""
    output = x.new_empty(x.shape)
    _gate[len(x), triton.cdiv(x.shape[1], _BLOCK_COLUMNS.value)](
        x, gates, output, x.stride(0), gates.stride(0),
        WIDTH=x.shape[1], HAS_ONE_GATE=gates.shape[1] == 1, ACTIVATION=activation,
    )  # fmt: skip
    return output


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """All three activations use one sigmoid: tanh gelu does because 1 + tanh(y) = 2 * sigmoid(2 * y)."""
    inner = 1.5957691216057308 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu" else x
    sigmoid = 1 / (1 + tl.exp(-inner))
    return sigmoid if ACTIVATION == "sigmoid" else x * sigmoid


@triton.jit
def _gate(
    x: tl.tensor, gates: tl.tensor, output: tl.tensor, x_stride: tl.tensor, gate_stride: tl.tensor, WIDTH: tl.constexpr,
    HAS_ONE_GATE: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
    mask = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
    own_gates = tl.load(gates + row * gate_stride + (columns * 0 if HAS_ONE_GATE else columns), mask, 0.0)
    tl.store(output + row * WIDTH + columns, values * activate(own_gates.to(tl.float32), ACTIVATION), mask)
