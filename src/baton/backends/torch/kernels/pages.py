"""How kernels address a layer's KV pages or recurrent state in the pool."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.batch import DeviceBatch
from baton.layout import PoolLayout, uses_state_pages


class Pages(NamedTuple):
    """One layer's part of the pool. Strides count values of the pool's dtype."""

    pool: Tensor  # from where the layer starts in page 0
    page_stride: int
    head_stride: int
    page_size: int
    table_starts: Tensor  # where each segment's table of this kind of page begins in the batch's `tables`
    first_key: int
    header_bytes: int  # of each head, if the values are int8

    @property
    def largest(self) -> float:
        return torch.finfo(torch.float16 if self.header_bytes else self.pool.dtype).max

    @property
    def scales(self) -> Tensor | None:
        """The same bytes as float16, if the values are int8."""
        return self.pool.view(torch.float16) if self.header_bytes else None


def layer_pages(
    pool: Tensor, layout: PoolLayout, batch: DeviceBatch, layer: int, dtype: str, skip_bytes: int = 0
) -> Pages:
    """The values of this dtype that begin `skip_bytes` into each of the layer's heads."""
    pages, state = layout.pages, layout.pages.layers[layer]
    is_state = uses_state_pages(state)
    start_bytes = layout.start_bytes(0, is_state) + pages.offset_bytes(layer) + skip_bytes
    values = pool[start_bytes : layout.size_bytes].view(getattr(torch, dtype))
    return Pages(
        values,
        (pages.state_stride_bytes if is_state else pages.page_stride_bytes) // values.itemsize,
        pages.head_bytes(state) // values.itemsize,
        pages.page_size,
        batch.state_starts if is_state else batch.page_starts,
        pages.first_key(layer),
        pages.header_bytes if dtype == "int8" else 0,
    )


@triton.jit
def rounded(x: tl.tensor, pool: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """x clamped to the finite range, and cast to the pool's dtype."""
    return tl.minimum(tl.maximum(x.to(tl.float32), -LARGEST), LARGEST).to(pool.dtype.element_ty)


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask`, which Triton's interpreter gets wrong where the condition is a scalar."""
    return tl.where(condition, mask, False)


@triton.jit
def segment_span(row_starts: tl.tensor, positions: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, ...]:
    """The segment's first row, that row's position, and its number of rows."""
    first_row = tl.load(row_starts + segment)
    return first_row.to(tl.int64), tl.load(positions + first_row), tl.load(row_starts + segment + 1) - first_row
