"""RoPE fused with the KV cache write.

A program takes one head of a few rows. Query heads come first, and are rotated into a new matrix. Key heads are rotated
as they are written to the pages.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.batch import DeviceBatch
from baton.backends.torch.kernels.int8_kv import round_keys, round_values
from baton.backends.torch.kernels.pages import Pages, rounded
from baton.layout import AttentionState, LatentState

_BLOCK_ROWS = tl.constexpr(16)


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    angles: Tensor | None,
    pages: Pages,
    batch: DeviceBatch,
    state: AttentionState | LatentState,
) -> Tensor:
    """Returns the rotated queries. For MLA, queries and keys are the RoPE parts, and values are the latents."""
    is_latent = isinstance(state, LatentState)
    key_dim, value_dim = keys.shape[1] // state.heads, values.shape[1] // state.heads
    rotated = queries.contiguous() if angles is None and is_latent else queries
    query_heads = 0
    if angles is not None:
        rotated, query_heads = queries.new_empty(queries.shape), queries.shape[1] // key_dim
    _rotate_and_store[triton.cdiv(batch.rows, _BLOCK_ROWS.value), query_heads + state.heads](
        queries, keys, values, angles, rotated, pages.pool, pages.scales,
        batch.tables, pages.table_starts, batch.row_segments, batch.positions, batch.rows,
        queries.stride(0), keys.stride(0), values.stride(0), pages.page_stride,
        QUERY_HEADS=query_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        ANGLES=0 if angles is None else angles.shape[1] // 2,
        IS_LATENT=is_latent, PAGE_SIZE=pages.page_size, LARGEST=pages.largest,
        HEAD_STRIDE=pages.head_stride, HEADER=pages.header_bytes,
        BLOCK_KEY=triton.next_power_of_2(key_dim), BLOCK_VALUE=triton.next_power_of_2(value_dim),
    )  # fmt: skip
    return rotated


@triton.jit
def _load_rotated(
    heads: tl.tensor, angles: tl.tensor, rows: tl.tensor, dims: tl.tensor, mask: tl.tensor, ANGLES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`heads` points at the start of one head in each row."""
    x = tl.load(heads + dims, mask, 0.0)
    if ANGLES:
        is_first, is_rotated = dims < ANGLES, mask & (dims < 2 * ANGLES)
        partners = tl.load(heads + (dims + ANGLES) % (2 * ANGLES), is_rotated, 0.0).to(tl.float32)
        cosines = angles + rows * (2 * ANGLES) + dims % ANGLES
        cos, sin = tl.load(cosines, is_rotated, 1.0), tl.load(cosines + ANGLES, is_rotated, 0.0)
        x = (x.to(tl.float32) * cos + tl.where(is_first, -partners, partners) * sin).to(x.dtype)
    return x


@triton.jit(do_not_specialize=["row_count"])
def _rotate_and_store(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, angles: tl.tensor, rotated: tl.tensor, pool: tl.tensor,
    scales: tl.tensor, tables: tl.tensor, table_starts: tl.tensor, row_segments: tl.tensor, positions: tl.tensor,
    row_count: tl.tensor, query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    page_stride: tl.tensor, QUERY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ANGLES: tl.constexpr, IS_LATENT: tl.constexpr, PAGE_SIZE: tl.constexpr, LARGEST: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, HEADER: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)).to(tl.int64)[:, None]
    is_row = rows < row_count
    dims, value_dims = tl.arange(0, BLOCK_KEY)[None, :], tl.arange(0, BLOCK_VALUE)[None, :]
    head = tl.program_id(1)
    if head < QUERY_HEADS:
        is_query = is_row & (dims < KEY_DIM)
        q = _load_rotated(queries + rows * query_stride + head * KEY_DIM, angles, rows, dims, is_query, ANGLES)
        tl.store(rotated + (rows * QUERY_HEADS + head) * KEY_DIM + dims, q, is_query)
    else:
        head -= QUERY_HEADS
        own_positions = tl.load(positions + rows, is_row, 0)
        row_tables = tables + tl.load(table_starts + tl.load(row_segments + rows, is_row, 0))
        pages, slots = tl.load(row_tables + own_positions // PAGE_SIZE, is_row, -1), own_positions % PAGE_SIZE
        headers = pages.to(tl.int64) * page_stride + head * HEAD_STRIDE
        heads = pool + headers + HEADER
        if IS_LATENT:
            value_rows = heads + slots * (VALUE_DIM + KEY_DIM)
            key_places = value_rows + VALUE_DIM + dims
        else:
            value_rows = heads + KEY_DIM * PAGE_SIZE + slots * VALUE_DIM
            key_places = heads + slots + dims * PAGE_SIZE
        is_key, is_value = (pages >= 0) & (dims < KEY_DIM), (pages >= 0) & (value_dims < VALUE_DIM)
        k = _load_rotated(keys + rows * key_stride + head * KEY_DIM, angles, rows, dims, is_key, ANGLES)
        v = tl.load(values + rows * value_stride + head * VALUE_DIM + value_dims, is_value, 0.0)
        if scales is None:
            k, v = rounded(k, pool, LARGEST), rounded(v, pool, LARGEST)
        else:
            k = round_keys(k, pool, scales, headers, slots, pages >= 0, PAGE_SIZE)
            v = round_values(v, scales, headers, slots, pages >= 0, PAGE_SIZE)
        tl.store(key_places, k, is_key)
        tl.store(value_rows + value_dims, v, is_value)
