"""Fused MoE by grouped GEMM, in four launches for any number of experts.

A choice is one of a row's `top_k` experts, and is numbered row * top_k + its place. Choices are sorted by expert, so
that a tile of them shares one matrix. Each product lands in its choice's own row, and a row's products are then
summed in the order of its routes. Nothing is added atomically, so the same step gives the same bits.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.activation import activate, gated, gating_constants
from baton.backends.torch.kernels.pages import only_if
from baton.backends.torch.kernels.quantized import load_weights, matrix_arguments
from baton.backends.torch.packed import Matrix, PackedMatrix
from baton.backends.torch.weights import ExpertStack
from baton.ops.protocol import Gating

_SORTED_AT_ONCE = tl.constexpr(1024)
_SUMMED_COLUMNS = tl.constexpr(512)


def apply_experts(
    x: Tensor, routes: Tensor, stack: ExpertStack, inner_width: int, activation: Gating, add: Tensor | None, first: int,
    gather: Callable[[Tensor], Tensor],
) -> Tensor:  # fmt: skip
    """`gather` joins the ranks' columns of each choice."""
    count, width, _ = stack.down.shape
    top_k = routes.shape[1] // 2
    choice_count = len(x) * top_k
    order = x.new_empty(choice_count, dtype=torch.int32)
    ends = x.new_empty(count, dtype=torch.int32)
    _sort_choices[(count,)](routes, order, ends, choice_count, first, routes.stride(0), TOP_K=top_k)

    # With few rows for each expert the time goes to reading weights, which many narrow tiles do best.
    is_sparse = choice_count <= 16 * count
    block_choices = 16 if is_sparse else 64 if choice_count <= 128 * count else 128
    tiles = min(choice_count, choice_count // block_choices + count)

    def multiply(inputs: Tensor, matrices: Matrix, biases: Tensor | None, outputs: int, is_first: bool) -> Tensor:
        is_gated = matrices.shape[1] > outputs
        products = x.new_empty((choice_count, outputs))
        block_outputs = (64 if is_sparse else 128) // (2 if is_gated else 1)
        _multiply[triton.cdiv(outputs, block_outputs), tiles](
            inputs, biases, products, order, ends, inputs.stride(0), **matrix_arguments(matrices),
            **gating_constants(activation if is_first else "identity"),
            EXPERTS=count, INPUTS=inputs.shape[1], OUTPUTS=outputs, CHOICES_PER_INPUT=top_k if is_first else 1,
            IS_GATED=is_gated, BLOCK_EXPERTS=triton.next_power_of_2(count), BLOCK_CHOICES=block_choices,
            BLOCK_OUTPUTS=block_outputs, BLOCK_INPUTS=(256 if is_sparse else 128) // x.itemsize,
            num_warps=8 if block_choices == 128 else 4, num_stages=2 if isinstance(matrices, PackedMatrix) else 3,
        )  # fmt: skip
        return products

    inner = multiply(x, stack.up, stack.up_bias, inner_width, is_first=True)
    products = multiply(gather(inner), stack.down, stack.down_bias, width, is_first=False)
    total = x.new_empty((len(x), width))
    _sum_choices[len(x), triton.cdiv(width, _SUMMED_COLUMNS.value)](
        products, routes, add, total, first, routes.stride(0), 0 if add is None else add.stride(0),
        EXPERTS=count, TOP_K=top_k, WIDTH=width,
    )  # fmt: skip
    return total


@triton.jit(do_not_specialize=["choice_count"])
def _sort_choices(
    routes: tl.tensor, order: tl.tensor, ends: tl.tensor, choice_count: tl.tensor, first: tl.tensor,
    route_stride: tl.tensor, TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort with a program for each expert, which finds its own start and so waits for no other."""
    expert = tl.program_id(0)
    end = expert * 0
    for start in range(0, choice_count, _SORTED_AT_ONCE):
        choices = start + tl.arange(0, _SORTED_AT_ONCE)
        chosen = tl.load(routes + choices // TOP_K * route_stride + choices % TOP_K, choices < choice_count, -1.0)
        end += tl.sum(((chosen >= first) & (chosen < first + expert)).to(tl.int32), 0)
    for start in range(0, choice_count, _SORTED_AT_ONCE):
        choices = start + tl.arange(0, _SORTED_AT_ONCE)
        chosen = tl.load(routes + choices // TOP_K * route_stride + choices % TOP_K, choices < choice_count, -1.0)
        is_own = chosen == first + expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, choices, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(ends + expert, end)


@triton.jit
def _multiply(
    inputs: tl.tensor, biases: tl.tensor, products: tl.tensor, order: tl.tensor, ends: tl.tensor,
    input_stride: tl.tensor, matrix: tl.tuple, CODES: tl.constexpr, SCALE: tl.constexpr, ZERO: tl.constexpr,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr, IS_GATED: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_CHOICES: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    # The grid has room for the worst spread of choices. Tiles are dealt to the experts in turn, and the rest exit.
    tile, experts = tl.program_id(1), tl.arange(0, BLOCK_EXPERTS)
    all_ends = tl.load(ends + experts, experts < EXPERTS, 0)
    all_starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    tile_counts = (all_ends - all_starts + BLOCK_CHOICES - 1) // BLOCK_CHOICES
    tile_ends = tl.cumsum(tile_counts, 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    start = tl.sum(tl.where(experts == expert, all_starts + (tile - tile_ends + tile_counts) * BLOCK_CHOICES, 0), 0)
    places = start + tl.arange(0, BLOCK_CHOICES)
    is_choice = places < tl.load(ends + expert)
    choices = tl.load(order + places, is_choice, 0).to(tl.int64)[:, None]

    columns = (tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS))[None, :]
    own = expert.to(tl.int64) * ((2 if IS_GATED else 1) * OUTPUTS) + columns
    rows = inputs + choices // CHOICES_PER_INPUT * input_stride
    product = tl.full([BLOCK_CHOICES, BLOCK_OUTPUTS], 0, tl.float32)
    up = tl.full([BLOCK_CHOICES, BLOCK_OUTPUTS], 0, tl.float32)
    for first_input in range(0, INPUTS, BLOCK_INPUTS):
        depths = first_input + tl.arange(0, BLOCK_INPUTS)
        x = tl.load(rows + depths[None, :], is_choice[:, None] & (depths < INPUTS)[None, :], 0.0)
        is_weight = (depths < INPUTS)[:, None] & (columns < OUTPUTS)
        weights = load_weights(matrix, own, depths[:, None], is_weight, INPUTS, CODES, SCALE, ZERO)
        product = tl.dot(x, weights.to(x.dtype), product, input_precision="ieee")
        if IS_GATED:
            weights = load_weights(matrix, own + OUTPUTS, depths[:, None], is_weight, INPUTS, CODES, SCALE, ZERO)
            up = tl.dot(x, weights.to(x.dtype), up, input_precision="ieee")
    if biases is not None:
        own_biases = biases + own
        product += tl.load(own_biases, columns < OUTPUTS, 0.0).to(tl.float32)
        if IS_GATED:
            up += tl.load(own_biases + OUTPUTS, columns < OUTPUTS, 0.0).to(tl.float32)
    product = gated(up, product, ACTIVATION, ALPHA, LIMIT) if IS_GATED else activate(product, ACTIVATION)
    tl.store(products + choices * OUTPUTS + columns, product, is_choice[:, None] & (columns < OUTPUTS))


@triton.jit
def _sum_choices(
    products: tl.tensor, routes: tl.tensor, add: tl.tensor, total: tl.tensor, first: tl.tensor, route_stride: tl.tensor,
    add_stride: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _SUMMED_COLUMNS + tl.arange(0, _SUMMED_COLUMNS)
    mask = columns < WIDTH
    values = tl.full([_SUMMED_COLUMNS], 0, tl.float32)
    if add is not None:
        values += tl.load(add + row * add_stride + columns, mask, 0.0).to(tl.float32)
    for place in tl.static_range(TOP_K):
        expert = tl.load(routes + row * route_stride + place)
        is_here = (expert >= first) & (expert < first + EXPERTS)
        product = tl.load(products + (row * TOP_K + place) * WIDTH + columns, only_if(is_here, mask), 0.0)
        values += product.to(tl.float32) * tl.load(routes + row * route_stride + TOP_K + place)
    tl.store(total + row * WIDTH + columns, values, mask)
