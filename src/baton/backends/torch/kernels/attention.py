"""Paged attention by online softmax, as in FlashAttention, for MHA, GQA and MLA.

The query heads that share a KV head form a group. A tile's rows are (token, query head) pairs, so keys are read once
per group. MLA is one group of all heads.

Prefill segments are cut into tiles of pairs. Decode rows have too few tiles to fill a GPU, so their keys are also split
among programs (split-KV), and a second kernel combines the partial results. A step's splits are about equally long, so
a long context among short ones gets many.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.backends.torch.batch import DeviceBatch
from baton.backends.torch.kernels.int8_kv import key_values, scaled_values
from baton.backends.torch.kernels.pages import Pages, segment_span
from baton.layout import AttentionState, LatentState

_LEAST_SPLIT_KEYS = 128
_MOST_SPLITS = tl.constexpr(64)
_WANTED_PROGRAMS = 512  # a few for each multiprocessor
_TILE_BYTES = 32 * 1024  # of a tile's queries, and of a block's keys and values


class KeySplits(NamedTuple):
    """How the keys of a step's decode rows are shared among programs. It is the same for all layers of one shape."""

    rows: Tensor  # those that may be decode rows
    starts: Tensor  # each one's first split, and then the number of splits
    blocks_each: Tensor  # a single number
    most_per_row: int
    most: int


def split_keys(batch: DeviceBatch, window: int, block_keys: int, programs_per_split: int) -> KeySplits:
    """Computed on the device, since a CUDA graph does not know the lengths."""
    if batch.attends_by_row:
        rows = torch.arange(batch.rows, dtype=torch.int32, device=batch.positions.device)
    else:
        rows = batch.row_starts[:-1]
    newest = batch.positions.index_select(0, rows)
    blocks = newest // block_keys + 1 - ((newest - window + 1).clamp(min=0) // block_keys if window else 0)
    if not batch.attends_by_row:
        blocks *= batch.row_starts.diff() == 1
    longest_keys = min(batch.longest_context, window or batch.longest_context)
    wanted = min(triton.cdiv(_WANTED_PROGRAMS, programs_per_split), _MOST_SPLITS.value)
    wanted = 1 if longest_keys <= _LEAST_SPLIT_KEYS else min(wanted, len(rows) * longest_keys // _LEAST_SPLIT_KEYS)
    blocks_each = ((blocks.sum(dtype=torch.int32) + wanted - 1) // wanted).clamp(min=_LEAST_SPLIT_KEYS // block_keys)
    starts = functional.pad(((blocks + blocks_each - 1) // blocks_each).cumsum(0, dtype=torch.int32), (1, 0))
    return KeySplits(rows, starts, blocks_each, wanted, len(rows) + wanted - 1)


def attend(
    queries: Tensor,
    rotary_queries: Tensor | None,
    pages: Pages,
    batch: DeviceBatch,
    state: AttentionState | LatentState,
    scale: float,
    sinks: Tensor | None,
    splits_for: Callable[[int, int, int], KeySplits],
) -> Tensor:
    """The step's own keys and values must already be in the pages. `splits_for` is `split_keys` for this batch."""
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

    def launch(
        tiles: int, block_pairs: int, splits: KeySplits | None, parts: Tensor | None, log_sums: Tensor | None
    ) -> None:
        _attend[tiles, state.heads](
            queries, rotary_queries, sinks, output, parts, log_sums, pages.pool, pages.scales,
            batch.tables, pages.table_starts, batch.row_starts, batch.row_segments, batch.positions,
            *(splits[:3] if splits else [None] * 3), len(splits.rows) if splits else batch.segment_count,
            scale * math.log2(math.e), queries.stride(0), pages.page_stride,
            HEADS=state.heads, GROUP=group, DIM=dim, ROTARY_DIM=rotary_dim, WINDOW=window, PAGE_SIZE=pages.page_size,
            HEAD_STRIDE=pages.head_stride, HEADER=pages.header_bytes, BLOCK_PAIRS=block_pairs, BLOCK_KEYS=block_keys,
            BLOCK_DIM=block_dim, BLOCK_ROTARY=_block(rotary_dim), FIRST_KEY=pages.first_key,
            num_warps=8 if block_pairs == 128 or block_dim >= 512 else 4,
            num_stages=3 if row_bytes <= 512 else 2,
        )  # fmt: skip

    if batch.longest_segment > 1 and not batch.attends_by_row:
        launch(batch.rows * group // most_pairs + batch.segment_count, most_pairs, None, None, None)
        if batch.rows == batch.segment_count * batch.longest_segment:  # so none has just one token
            return output

    block_pairs = min(_block(group), most_pairs)
    tiles_per_split = triton.cdiv(group, block_pairs)
    splits = splits_for(window, block_keys, tiles_per_split * state.heads)
    if splits.most_per_row == 1:
        launch(splits.most * tiles_per_split, block_pairs, splits, None, None)
        return output
    parts = queries.new_empty((splits.most, query_heads, dim), dtype=torch.float32)
    log_sums = parts.new_empty(parts.shape[:2])
    launch(splits.most * tiles_per_split, block_pairs, splits, parts, log_sums)
    combined_dim = min(block_dim, 128)
    _combine_splits[len(splits.rows), query_heads, triton.cdiv(dim, combined_dim)](
        parts, log_sums, output, splits.rows, splits.starts, QUERY_HEADS=query_heads, DIM=dim, BLOCK_DIM=combined_dim,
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
def _find_split(split_starts: tl.tensor, row_count: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Which decode row has the step's split `index`. `row_count` if none has."""
    low = index * 0
    high = low + row_count + 1
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(split_starts + middle) <= index
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low


@triton.jit(do_not_specialize=["count"])
def _attend(
    queries: tl.tensor, rotary_queries: tl.tensor, sinks: tl.tensor, output: tl.tensor, parts: tl.tensor,
    log_sums: tl.tensor, pool: tl.tensor, scales: tl.tensor, tables: tl.tensor, table_starts: tl.tensor,
    row_starts: tl.tensor, row_segments: tl.tensor, positions: tl.tensor, decode_rows: tl.tensor,
    split_starts: tl.tensor, blocks_each: tl.tensor, count: tl.tensor, scale_log2: tl.tensor, query_stride: tl.tensor,
    page_stride: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_STRIDE: tl.constexpr, HEADER: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_ROTARY: tl.constexpr,
    FIRST_KEY: tl.constexpr,
) -> None:  # fmt: skip
    """`count` is of the decode rows if they are given, and otherwise of the segments."""
    head = tl.program_id(1)
    if decode_rows is not None:
        TILES: tl.constexpr = (GROUP + BLOCK_PAIRS - 1) // BLOCK_PAIRS
        index, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
        found = _find_split(split_starts, count, index)
        split = index - tl.load(split_starts + found)
        first_row = tl.load(decode_rows + tl.minimum(found, count - 1)).to(tl.int64)
        segment, start, length = tl.load(row_segments + first_row), tl.load(positions + first_row), 1
        is_idle = found == count
    else:
        # Later tiles see more keys, so they go first.
        index, split = tl.num_programs(0) - 1 - tl.program_id(0), head * 0
        segment, tile = _find_tile(row_starts, count, index, GROUP, BLOCK_PAIRS)
        first_row, start, length = segment_span(row_starts, positions, segment)
        is_idle = (length == 1) | (tile * BLOCK_PAIRS >= length * GROUP)
    if is_idle:
        return
    oldest = _oldest_key(start + tile * BLOCK_PAIRS // GROUP, WINDOW)
    newest = start + tl.minimum(((tile + 1) * BLOCK_PAIRS - 1) // GROUP, length - 1)
    first_block, end_block = oldest // BLOCK_KEYS, newest // BLOCK_KEYS + 1
    if decode_rows is not None:
        first_block += split * tl.load(blocks_each)
        end_block = tl.minimum(end_block, first_block + tl.load(blocks_each))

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
        headers = pages.to(tl.int64) * page_stride + head * HEAD_STRIDE
        heads = headers + HEADER
        # A slot that was never written may hold NaN, which a weight of 0 would not cancel.
        is_written = (pages >= 0) & (keys >= oldest) & (keys <= newest)
        if ROTARY_DIM:
            values = pool + (heads + slots * (DIM + ROTARY_DIM))[:, None]
            k = tl.trans(tl.load(values + DIM + rotary_dims, is_written[:, None] & (rotary_dims < ROTARY_DIM), 0))
        else:
            values = pool + (heads + (PAGE_SIZE + slots) * DIM)[:, None]
            # Keys are masked by whole pages, which keeps their loads wide. A stray one spoils only its own scores.
            key_offsets = (heads + slots)[None, :] + dims[:, None] * PAGE_SIZE
            k = tl.load(pool + key_offsets, (pages >= 0)[None, :] & is_dim[:, None], 0)
        v = tl.load(values + dims[None, :], is_written[:, None] & is_dim[None, :], 0)
        if scales is not None:
            k = key_values(k, pool, scales, headers, slots, is_written, PAGE_SIZE)
            v = scaled_values(v, scales, headers, slots, is_written, PAGE_SIZE)
        k, v = k.to(q.dtype), v.to(q.dtype)
        if ROTARY_DIM:
            scores = tl.dot(rotary_q, k, tl.dot(q, tl.trans(v), input_precision="ieee"), input_precision="ieee")
        else:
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
        places = index.to(tl.int64) * (HEADS * GROUP) + query_heads
        tl.store(parts + places[:, None] * DIM + dims[None, :], attended, is_output)
        tl.store(log_sums + places, peak + tl.log2(total), is_pair)


@triton.jit
def _combine_splits(
    parts: tl.tensor, log_sums: tl.tensor, output: tl.tensor, decode_rows: tl.tensor, split_starts: tl.tensor,
    QUERY_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    index, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(split_starts + index), tl.load(split_starts + index + 1)
    if first == end:
        return
    row, splits = tl.load(decode_rows + index).to(tl.int64), first + tl.arange(0, _MOST_SPLITS)
    is_used, places = splits < end, splits.to(tl.int64) * QUERY_HEADS + head
    dims = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    logs = tl.load(log_sums + places, is_used, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    values = tl.load(parts + places[:, None] * DIM + dims[None, :], is_used[:, None] & (dims < DIM)[None, :], 0.0)
    combined = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * QUERY_HEADS + head) * DIM + dims, combined, dims < DIM)
