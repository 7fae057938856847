"""LoRA within a CUDA graph. Each row finds its adapter's factors by address, so one graph serves any adapters."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.adapters import MOST_GRAPH_RANK, Product
from baton.backends.torch.kernels.deferred import plain

_MOST_RANK = tl.constexpr(MOST_GRAPH_RANK)
_BLOCK_RANK, _BLOCK_WIDTH = tl.constexpr(16), tl.constexpr(256)
_SHRINK_PROGRAMS = 4  # for each row


class GraphAdapters:
    def __init__(self, product_indices: Mapping[Product, int], pointer_tables: Tensor) -> None:
        """`pointer_tables` has a `pointer_table_address` for each row, and then for each sample row."""
        self._product_indices = product_indices
        self._pointer_tables, self._of_sample_rows = pointer_tables

    def switch_to_sample_rows(self) -> None:
        self._pointer_tables = self._of_sample_rows

    def apply(self, x: Tensor, product: Product, output: Tensor) -> Tensor:
        x, index = plain(x), self._product_indices[product]
        narrow = x.new_empty((len(x), MOST_GRAPH_RANK), dtype=torch.float32)
        _shrink[len(x), _SHRINK_PROGRAMS](x, narrow, self._pointer_tables, index, x.stride(0), INPUTS=x.shape[1])
        _expand[len(x), triton.cdiv(output.shape[1], _BLOCK_WIDTH.value)](
            x, narrow, output, self._pointer_tables, index, OUTPUTS=output.shape[1]
        )
        return output


@triton.jit
def _factor(pointer_tables: tl.tensor, product: tl.tensor, x: tl.tensor, WHICH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """One of this row's two factors, which have x's dtype, and their rank. That is 0 if the row has none."""
    address = tl.load(pointer_tables + tl.program_id(0))
    entry = address.to(tl.pointer_type(tl.int64)) + 3 * product
    factor, rank = tl.load(entry + WHICH, address != 0, 0), tl.load(entry + 2, address != 0, 0)
    return factor.to(tl.pointer_type(x.dtype.element_ty)), rank.to(tl.int32)


@triton.jit(do_not_specialize=["product"])
def _shrink(
    x: tl.tensor, narrow: tl.tensor, pointer_tables: tl.tensor, product: tl.tensor, x_stride: tl.tensor,
    INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    down, rank = _factor(pointer_tables, product, x, 0)
    for first_rank in range(tl.program_id(1) * _BLOCK_RANK, rank, tl.num_programs(1) * _BLOCK_RANK):
        ranks = first_rank + tl.arange(0, _BLOCK_RANK)
        sums = tl.full([_BLOCK_RANK, _BLOCK_WIDTH], 0, tl.float32)
        for first_input in range(0, INPUTS, _BLOCK_WIDTH):
            inputs = (first_input + tl.arange(0, _BLOCK_WIDTH))[None, :]
            weights = tl.load(down + ranks[:, None] * INPUTS + inputs, (ranks < rank)[:, None] & (inputs < INPUTS), 0.0)
            sums += weights.to(tl.float32) * tl.load(x + row * x_stride + inputs, inputs < INPUTS, 0.0).to(tl.float32)
        tl.store(narrow + row * _MOST_RANK + ranks, tl.sum(sums, 1), ranks < rank)


@triton.jit(do_not_specialize=["product"])
def _expand(
    x: tl.tensor, narrow: tl.tensor, output: tl.tensor, pointer_tables: tl.tensor, product: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    up, rank = _factor(pointer_tables, product, x, 1)
    if rank == 0:
        return
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK_WIDTH + tl.arange(0, _BLOCK_WIDTH)
    total = tl.load(output + row * OUTPUTS + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    for first_rank in range(0, rank, _BLOCK_RANK):
        ranks = (first_rank + tl.arange(0, _BLOCK_RANK))[None, :]
        weights = tl.load(up + columns[:, None] * rank + ranks, (columns < OUTPUTS)[:, None] & (ranks < rank), 0.0)
        total += tl.sum(weights.to(tl.float32) * tl.load(narrow + row * _MOST_RANK + ranks, ranks < rank, 0.0), 1)
    tl.store(output + row * OUTPUTS + columns, total, columns < OUTPUTS)
