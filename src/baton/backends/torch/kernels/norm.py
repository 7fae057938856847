"""RMSNorm, fused with the residual add before it."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_VALUES = 2048  # narrow runs, such as heads, share a program up to this many


def add_and_norm(x: Tensor, residual: Tensor | None, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """x plus `residual` if there is one, and the norm of that."""
    normed = x.new_empty(x.shape)
    total = x if residual is None else x.new_empty(x.shape)
    width = len(scale)
    runs, block_width = x.shape[1] // width, triton.next_power_of_2(width)
    block_runs = min(triton.next_power_of_2(runs), max(_BLOCK_VALUES // block_width, 1))
    _add_and_norm[len(x), triton.cdiv(runs, block_runs)](
        x, residual, scale, total, normed, epsilon, x.stride(0), 0 if residual is None else residual.stride(0),
        RUNS=runs, WIDTH=width, BLOCK_RUNS=block_runs, BLOCK_WIDTH=block_width,
        num_warps=8 if block_width > _BLOCK_VALUES else 4,
    )  # fmt: skip
    return total, normed


@triton.jit
def _add_and_norm(
    x: tl.tensor, residual: tl.tensor, scale: tl.tensor, total: tl.tensor, normed: tl.tensor, epsilon: tl.tensor,
    x_stride: tl.tensor, residual_stride: tl.tensor, RUNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_RUNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    runs = (tl.program_id(1) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS))[:, None]
    places = tl.arange(0, BLOCK_WIDTH)[None, :]
    columns, mask = runs * WIDTH + places, (runs < RUNS) & (places < WIDTH)
    scales = tl.load(scale + places, places < WIDTH, 0.0).to(tl.float32)
    values = tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, mask, 0.0).to(tl.float32)
        # Normalize the sum after rounding it, so that fusing changes no result.
        kept = values.to(total.dtype.element_ty)
        tl.store(total + row * (RUNS * WIDTH) + columns, kept, mask)
        values = kept.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    tl.store(normed + row * (RUNS * WIDTH) + columns, values * scales, mask)
