"""int8 KV within the attention kernels. `baton.layout` has the format, and `backends/torch/int8.py` the reference.

`headers` is the byte offset of each token's head in the pool, and `scales` is the pool as float16.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch import int8
from baton.layout import KEY_OUTLIERS

_OUTLIERS = tl.constexpr(KEY_OUTLIERS)
_TOP_WIDE_LEVEL = tl.constexpr(127 * 256)


def rotate_heads(x: Tensor, head_dim: int) -> Tensor:
    """`int8.rotate_blocks` of each head, as one product. The result is float32."""
    return (x.float().reshape(-1, head_dim) @ _rotation(head_dim, x.device)).view(x.shape)


@cache
def _rotation(head_dim: int, device: torch.device) -> Tensor:
    return int8.rotate_blocks(torch.eye(head_dim, device=device))


@triton.jit
def _store_scale(wanted: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the scale as it will be read."""
    scale = tl.minimum(tl.maximum(wanted, 2.0**-24), 65504.0).to(tl.float16)
    tl.store(place, scale, mask)
    return scale.to(tl.float32)


@triton.jit
def _levels(scaled: tl.tensor, TOP_LEVEL: tl.constexpr) -> tl.tensor:
    """Adding 1.5 * 2**23 rounds to the nearest whole number, with ties to even."""
    clamped = tl.minimum(tl.maximum(tl.where(scaled == scaled, scaled, 0.0), -TOP_LEVEL), TOP_LEVEL)
    return (clamped + 12582912.0 - 12582912.0).to(tl.int32)


@triton.jit
def round_values(
    v: tl.tensor, scales: tl.tensor, headers: tl.tensor, slots: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the scales of v, which is [token][dim], and returns its levels."""
    v = v.to(tl.float32)
    scale = _store_scale(tl.max(tl.abs(v), 1)[:, None] / 127, scales + headers // 2 + PAGE_SIZE + slots, mask)
    return _levels(v / scale, 127).to(tl.int8)


@triton.jit
def round_keys(
    k: tl.tensor, pool: tl.tensor, scales: tl.tensor, headers: tl.tensor, slots: tl.tensor, mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the scales and outliers of k, which is [token][dim], and returns the low bytes of its levels."""
    k = k.to(tl.float32)
    dims, sizes = tl.arange(0, k.shape[1])[None, :], tl.where(k == k, tl.abs(k), 0.0)
    largest, ranks = tl.max(sizes, 1)[:, None], tl.full(k.shape, _OUTLIERS, tl.int32)
    for rank in tl.static_range(_OUTLIERS):
        is_largest = (sizes == tl.max(sizes, 1)[:, None]) & (sizes > 0)
        is_next = dims == tl.min(tl.where(is_largest, dims, k.shape[1]), 1)[:, None]
        ranks, sizes = tl.where(is_next, rank, ranks), tl.where(is_next, 0.0, sizes)
    wanted = tl.maximum(tl.max(sizes, 1)[:, None] / 127, largest / _TOP_WIDE_LEVEL)
    scaled = k / _store_scale(wanted, scales + headers // 2 + slots, mask)
    levels = tl.where(ranks < _OUTLIERS, _levels(scaled, _TOP_WIDE_LEVEL), _levels(scaled, 127))
    outliers = pool + headers + 4 * PAGE_SIZE + slots * (2 * _OUTLIERS)
    for rank in tl.static_range(_OUTLIERS):
        tl.store(outliers + rank, tl.sum(tl.where(ranks == rank, dims, 0), 1)[:, None].to(tl.int8), mask)
        high_bytes = tl.sum(tl.where(ranks == rank, (levels + 128) >> 8, 0), 1)[:, None]
        tl.store(outliers + _OUTLIERS + rank, high_bytes.to(tl.int8), mask)
    return levels.to(tl.int8)


@triton.jit
def scaled_values(
    levels: tl.tensor, scales: tl.tensor, headers: tl.tensor, slots: tl.tensor, mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`levels` is [token][dim]."""
    return levels.to(tl.float32) * tl.load(scales + headers // 2 + PAGE_SIZE + slots, mask, 0.0).to(tl.float32)[:, None]


@triton.jit
def key_values(
    low_bytes: tl.tensor, pool: tl.tensor, scales: tl.tensor, headers: tl.tensor, slots: tl.tensor, mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`low_bytes` is [dim][token]."""
    levels, dims = low_bytes.to(tl.int32), tl.arange(0, low_bytes.shape[0])[:, None]
    outliers = pool + headers + 4 * PAGE_SIZE + slots * (2 * _OUTLIERS)
    for rank in tl.static_range(_OUTLIERS):
        own_dims = tl.load(outliers + rank, mask, 0).to(tl.int32) & 255
        high_bytes = tl.load(outliers + _OUTLIERS + rank, mask, 0).to(tl.int32)
        levels += tl.where(dims == own_dims[None, :], high_bytes[None, :] * 256, 0)
    return levels.to(tl.float32) * tl.load(scales + headers // 2 + slots, mask, 0.0).to(tl.float32)[None, :]
