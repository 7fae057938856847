"""Paged attention by online softmax, as in FlashAttention, for MHA, GQA and MLA.

The query heads that share a KV head form a group. A tile's rows are (token, query head) pairs, so keys are read once
per group. MLA is one group of all heads.

Prefill segments are cut into tiles of pairs. Decode segments have too few tiles to fill a GPU, so their keys are also
split among programs (split-KV), and a second kernel combines the partial results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.batch import DeviceBatch
from baton.backends.torch.kernels.pages import Pages, segment_span
from baton.layout import AttentionState, LatentState

_LEAST_SPLIT_KEYS = tl.constexpr(128)
_MOST_SPLITS = tl.constexpr(64)
_WANTED_PROGRAMS = 512  # a few for each multiprocessor
_TILE_BYTES = 32 * 1024  # of a tile's queries, and of a block's keys and values


def attend(
    queries: Tensor,
    rotary_queries: Tensor | None,
    pages: Pages,
    batch: DeviceBatch,
    state: AttentionState | LatentState,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """The step's own keys and values must already be in the pages."""
    if isinstance(state, LatentState):
        dim, rotary_dim, window = state.rank, state.rotary_dim, 0
    else:
        dim, rotary_dim, window = state.head_dim, 0, state.window or 0
    query_heads = queries.shape[1] // dim
    group, block_dim = query_heads // state.heads, _block(dim)
    row_bytes = block_dim * max(queries.itemsize, pages.pool.itemsize)
    most_pairs = _clamp(_TILE_BYTES // row_bytes, 16, 128)
    block_keys = _clamp(_TILE_BYTES // (row_bytes if rotary_dim else 2 * row_bytes), 16, 64)
    output = queries.new_empty(queries.shape)

    def launch(tiles: int, block_pairs: int, is_decode: bool, parts: Tensor | None, log_sums: Tensor | None) -> None:
        splits = 1 if log_sums is None else log_sums.shape[2]
        _attend[tiles, state.heads, splits](
            queries, rotary_queries, sinks, output, parts, log_sums, pages.pool,
            batch.tables, pages.table_starts, batch.row_starts, batch.positions, batch.segment_count, splits,
            scale * math.log2(math.e), queries.stride(0), pages.page_stride,
            HEADS=state.heads, GROUP=group, DIM=dim, ROTARY_DIM=rotary_dim, WINDOW=window, PAGE_SIZE=pages.page_size,
            IS_DECODE=is_decode, BLOCK_PAIRS=block_pairs, BLOCK_KEYS=block_keys, BLOCK_DIM=block_dim,
            BLOCK_ROTARY=_block(rotary_dim), FIRST_KEY=pages.first_key,
            num_warps=8 if block_pairs == 128 or block_dim >= 512 else 4,
            num_stages=3 if row_bytes <= 512 else 2,
        )  # fmt: skip

    if batch.longest_segment > 1:
        launch(batch.rows * group // most_pairs + batch.segment_count, most_pairs, False, None, None)
        if batch.rows == batch.segment_count * batch.longest_segment:  # so none has just one token
            return output

    block_pairs = min(_block(group), most_pairs)
    tiles = batch.segment_count * triton.cdiv(group, block_pairs)
    splits = min(
        triton.cdiv(min(batch.longest_context, window or batch.longest_context), _LEAST_SPLIT_KEYS.value),
        triton.cdiv(_WANTED_PROGRAMS, tiles * state.heads),
        _MOST_SPLITS.value,
    )
    if splits == 1:
        launch(tiles, block_pairs, True, None, None)
        return output
    parts = queries.new_empty((batch.segment_count, query_heads, splits, dim), dtype=torch.float32)
    log_sums = parts.new_empty(parts.shape[:3])
    launch(tiles, block_pairs, True, parts, log_sums)
    combined_dim = min(block_dim, 128)
    _combine_splits[batch.segment_count, query_heads, triton.cdiv(dim, combined_dim)](
        parts, log_sums, output, batch.row_starts, batch.positions, splits,
        QUERY_HEADS=query_heads, DIM=dim, WINDOW=window, BLOCK_KEYS=block_keys, BLOCK_DIM=combined_dim,
    )  # fmt: skip
    return output


def _block(size: int) -> int:
    """The smallest tile side that holds `size` and that `tl.dot` accepts."""
    return max(int(triton.next_power_of_2(size)), 16)


def _clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


@triton.jit
def _find_tile(
    row_starts: tl.tensor, segment_count: tl.tensor, index: tl.tensor, GROUP: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The segment of the step's tile `index`, and the tile's number in it.

    Segment s starts at tile (pairs before it) // BLOCK_PAIRS + s. That leaves room for each one's ragged end, at the
    price of at most one idle tile, and needs no table.
    """
    low = index * 0
    high = low + segment_count
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(row_starts + middle) * GROUP // BLOCK_PAIRS + middle <= index
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low, index - (tl.load(row_starts + low) * GROUP // BLOCK_PAIRS + low)


@triton.jit
def _oldest_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position - WINDOW + 1, 0) if WINDOW else position * 0


@triton.jit
def _blocks_per_split(blocks: tl.tensor, splits: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    """A CUDA graph's grid fits the longest context. A shorter one uses the first few splits, and the others exit."""
    return tl.maximum((blocks + splits - 1) // splits, _LEAST_SPLIT_KEYS // BLOCK_KEYS)


@triton.jit(do_not_specialize=["segment_count", "splits"])
def _attend(
    queries: tl.tensor, rotary_queries: tl.tensor, sinks: tl.tensor, output: tl.tensor, parts: tl.tensor,
    log_sums: tl.tensor, pool: tl.tensor, tables: tl.tensor, table_starts: tl.tensor, row_starts: tl.tensor,
    positions: tl.tensor,
    segment_count: tl.tensor, splits: tl.tensor, scale_log2: tl.tensor, query_stride: tl.tensor, page_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr, IS_DECODE: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_ROTARY: tl.constexpr, FIRST_KEY: tl.constexpr,
) -> None:  # fmt: skip
    head, split = tl.program_id(1), tl.program_id(2)
    if IS_DECODE:
        TILES: tl.constexpr = (GROUP + BLOCK_PAIRS - 1) // BLOCK_PAIRS
        segment, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    else:
        # Later tiles see more keys, so they go first.
        index = tl.num_programs(0) - 1 - tl.program_id(0)
        segment, tile = _find_tile(row_starts, segment_count, index, GROUP, BLOCK_PAIRS)
    first_row, start, length = segment_span(row_starts, positions, segment)
    oldest = _oldest_key(start + tile * BLOCK_PAIRS // GROUP, WINDOW)
    newest = start + tl.minimum(((tile + 1) * BLOCK_PAIRS - 1) // GROUP, length - 1)
    first_block, end_block = oldest // BLOCK_KEYS, newest // BLOCK_KEYS + 1
    if IS_DECODE:
        share = _blocks_per_split(end_block - first_block, splits, BLOCK_KEYS)
        first_block += split * share
        end_block = tl.minimum(end_block, first_block + share)
        is_idle = (length != 1) | (first_block >= end_block)
    else:
        is_idle = (length == 1) | (tile * BLOCK_PAIRS >= length * GROUP)
    if is_idle:
        return

    pairs = tile * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    tokens, query_heads = pairs // GROUP, head * GROUP + pairs % GROUP
    rows, is_pair = first_row + tokens, tokens < length
    dims = tl.arange(0, BLOCK_DIM)
    is_dim = dims < DIM
    is_output = is_pair[:, None] & is_dim[None, :]
    q = tl.load(queries + (rows * query_stride + query_heads * DIM)[:, None] + dims[None, :], is_output, 0.0)
    if ROTARY_DIM:
        rotary_dims = tl.arange(0, BLOCK_ROTARY)[None, :]
        rotary_rows = rotary_queries + ((rows * GROUP + query_heads) * ROTARY_DIM)[:, None]
        rotary_q = tl.load(rotary_rows + rotary_dims, is_pair[:, None] & (rotary_dims < ROTARY_DIM), 0.0)

    table = tables + tl.load(table_starts + segment)
    peak = tl.full([BLOCK_PAIRS], -1e30, tl.float32)  # finite, since a block may lie wholly behind a row's window
    total = tl.full([BLOCK_PAIRS], 0, tl.float32)
    if sinks is not None:  # a first key that has no value, and that only the first split counts
        peak = tl.where(split == 0, tl.load(sinks + query_heads) * 1.4426950408889634, peak)
        total += tl.where(split == 0, 1.0, 0.0)
    attended = tl.full([BLOCK_PAIRS, BLOCK_DIM], 0, tl.float32)
    for block in range(first_block, end_block):
        keys = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        entries, slots = keys // PAGE_SIZE, keys % PAGE_SIZE
        pages = tl.load(table + entries, (entries >= oldest // PAGE_SIZE) & (entries <= newest // PAGE_SIZE), -1)
        page_offsets = pages.to(tl.int64) * page_stride
        # A slot that was never written may hold NaN, which a weight of 0 would not cancel.
        is_written = ((pages >= 0) & (keys >= oldest) & (keys <= newest))[:, None]
        if ROTARY_DIM:
            latents = pool + (page_offsets + slots * (DIM + ROTARY_DIM))[:, None]
            v = tl.load(latents + dims[None, :], is_written & is_dim[None, :], 0.0).to(q.dtype)
            rotary_k = tl.load(latents + DIM + rotary_dims, is_written & (rotary_dims < ROTARY_DIM), 0.0).to(q.dtype)
            scores = tl.dot(q, tl.trans(v), input_precision="ieee")
            scores = tl.dot(rotary_q, tl.trans(rotary_k), scores, input_precision="ieee")
        else:
            head_offsets = page_offsets + head * (2 * DIM * PAGE_SIZE)
            # Keys are masked by whole pages, which keeps their loads wide. A stray one spoils only its own scores.
            key_offsets = (head_offsets + slots)[None, :] + dims[:, None] * PAGE_SIZE
            k = tl.load(pool + key_offsets, (pages >= 0)[None, :] & is_dim[:, None], 0.0).to(q.dtype)
            value_offsets = (head_offsets + (PAGE_SIZE + slots) * DIM)[:, None] + dims[None, :]
            v = tl.load(pool + value_offsets, is_written & is_dim[None, :], 0.0).to(q.dtype)
            scores = tl.dot(q, k, input_precision="ieee")
        ages = tl.minimum(start + tokens, newest)[:, None] - keys[None, :]
        is_seen = (ages >= 0) & (ages < WINDOW) if WINDOW else ages >= 0
        if FIRST_KEY:
            is_seen &= keys[None, :] >= FIRST_KEY
        scores = tl.where(is_seen, scores * scale_log2, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * rescale + tl.sum(weights, 1)
        attended = tl.dot(weights.to(q.dtype), v, attended * rescale[:, None], input_precision="ieee")
        peak = new_peak

    attended /= total[:, None]
    if parts is None:
        tl.store(output + ((rows * (HEADS * GROUP) + query_heads) * DIM)[:, None] + dims[None, :], attended, is_output)
    else:
        places = (segment.to(tl.int64) * (HEADS * GROUP) + query_heads) * splits + split
        tl.store(parts + places[:, None] * DIM + dims[None, :], attended, is_output)
        tl.store(log_sums + places, peak + tl.log2(total), is_pair)


@triton.jit(do_not_specialize=["splits"])
def _combine_splits(
    parts: tl.tensor, log_sums: tl.tensor, output: tl.tensor, row_starts: tl.tensor, positions: tl.tensor,
    splits: tl.tensor, QUERY_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    segment, head = tl.program_id(0), tl.program_id(1)
    row, position, length = segment_span(row_starts, positions, segment)
    if length != 1:
        return
    blocks = position // BLOCK_KEYS + 1 - _oldest_key(position, WINDOW) // BLOCK_KEYS
    numbers = tl.arange(0, _MOST_SPLITS)
    is_used = numbers * _blocks_per_split(blocks, splits, BLOCK_KEYS) < blocks
    places = (segment.to(tl.int64) * QUERY_HEADS + head) * splits + numbers
    dims = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    logs = tl.load(log_sums + places, is_used, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    values = tl.load(parts + places[:, None] * DIM + dims[None, :], is_used[:, None] & (dims < DIM)[None, :], 0.0)
    combined = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * QUERY_HEADS + head) * DIM + dims, combined, dims < DIM)
