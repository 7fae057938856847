"""Writes a draft head's hidden states to the pages.

A graph's padding has no page, and must write nothing: a transfer or a tier may be filling any page meanwhile.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.batch import DeviceBatch
from baton.backends.torch.kernels.pages import Pages, rounded

_BLOCK_COLUMNS = tl.constexpr(1024)


def store_hidden_states(x: Tensor, pages: Pages, batch: DeviceBatch) -> None:
    _store_hidden_states[len(x), triton.cdiv(x.shape[1], _BLOCK_COLUMNS.value)](
        x, pages.pool, batch.tables, pages.table_starts, batch.row_segments, batch.positions,
        x.stride(0), pages.page_stride, WIDTH=x.shape[1], PAGE_SIZE=pages.page_size, LARGEST=pages.largest,
    )  # fmt: skip


@triton.jit
def _store_hidden_states(
    x: tl.tensor, pool: tl.tensor, tables: tl.tensor, table_starts: tl.tensor, row_segments: tl.tensor,
    positions: tl.tensor, x_stride: tl.tensor, page_stride: tl.tensor, WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    position, table = tl.load(positions + row), tables + tl.load(table_starts + tl.load(row_segments + row))
    page = tl.load(table + position // PAGE_SIZE).to(tl.int64)
    if page < 0:
        return
    columns = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
    values = rounded(tl.load(x + row * x_stride + columns, columns < WIDTH, 0.0), pool, LARGEST)
    tl.store(pool + page * page_stride + position % PAGE_SIZE * WIDTH + columns, values, columns < WIDTH)
