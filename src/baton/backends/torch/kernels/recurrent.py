"""Recurrent layers' kernels: the short convolution, and the scan of Gated DeltaNet and Mamba-2.

A program owns a slice of one segment's state from its first token to its last. So it has read what it resumes from
before it saves over it.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.batch import DeviceBatch
from baton.backends.torch.kernels.activation import activate
from baton.backends.torch.kernels.pages import Pages, only_if, rounded, segment_span
from baton.layout import RecurrentState
from baton.ops.protocol import Activation


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    pages: Pages,
    batch: DeviceBatch,
    state: RecurrentState,
) -> Tensor:
    output = x.new_empty(x.shape)
    block_tokens, block_columns = (1, 256) if batch.longest_segment == 1 or batch.attends_by_row else (32, 64)
    _convolve[batch.segment_count, triton.cdiv(x.shape[1], block_columns)](
        x, weight, bias, output, pages.pool, batch.tables, pages.table_starts, batch.row_starts, batch.positions,
        batch.draft_counts, batch.draft_pages, x.stride(0), pages.page_stride, pages.head_stride,
        WIDTH=x.shape[1], CHANNELS=state.channels, TAPS=state.taps, PAGE_SIZE=pages.page_size, ACTIVATION=activation,
        BLOCK_TOKENS=block_tokens, BLOCK_COLUMNS=block_columns, BLOCK_KEPT=triton.next_power_of_2(state.taps - 1),
    )  # fmt: skip
    return output


def scan(
    x: Tensor,
    write: Tensor | None,
    step: Tensor,
    rate: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    pages: Pages,
    batch: DeviceBatch,
    state: RecurrentState,
) -> Tensor:
    """The delta rule if there is a `write`, and Mamba-2's scan if there is a `skip`."""
    value_heads, block_value = state.heads * state.values_per_head, 16
    output = x.new_empty((len(x), value_heads * state.value_dim))
    _scan[batch.segment_count, value_heads, triton.cdiv(state.value_dim, block_value)](
        x, write, step, rate, bias, skip, output, pages.pool,
        batch.tables, pages.table_starts, batch.row_starts, batch.positions, batch.draft_counts, batch.draft_pages,
        state.key_dim**-0.5, x.stride(0), 0 if write is None else write.stride(0), step.stride(0),
        pages.page_stride, pages.head_stride,
        HEADS=state.heads, VALUES_PER_HEAD=state.values_per_head, KEY_DIM=state.key_dim, VALUE_DIM=state.value_dim,
        PAGE_SIZE=pages.page_size, LARGEST=pages.largest,
        BLOCK_KEY=triton.next_power_of_2(state.key_dim), BLOCK_VALUE=block_value,
        num_warps=1,  # so that a token's sums need no barrier
    )  # fmt: skip
    return output


@triton.jit
def _resumed_page(table: tl.tensor, start: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """The page of the token before `start`, or NO_PAGE."""
    return tl.load(table + tl.maximum(start - 1, 0) // PAGE_SIZE, start > 0, -1).to(tl.int64)


@triton.jit
def _load_inputs(
    x: tl.tensor, x_stride: tl.tensor, kept: tl.tensor, has_kept: tl.tensor, tokens: tl.tensor, mask: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Tokens count from the segment's first. Those before it come from the kept state."""
    own = tl.load(x + tokens.to(tl.int64) * x_stride, mask & (tokens >= 0), 0.0).to(tl.float32)
    earlier = tl.load(kept + (tokens + TAPS - 1) * CHANNELS, only_if(has_kept, mask & (tokens < 0)), 0.0)
    return tl.where(tokens >= 0, own, earlier)


@triton.jit
def _convolve(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, output: tl.tensor, pool: tl.tensor, tables: tl.tensor,
    table_starts: tl.tensor, row_starts: tl.tensor, positions: tl.tensor, draft_counts: tl.tensor,
    draft_pages: tl.tensor, x_stride: tl.tensor, page_stride: tl.tensor, head_stride: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_KEPT: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    segment = tl.program_id(0)
    first_row, start, length = segment_span(row_starts, positions, segment)
    if length == 0:
        return
    known = length - tl.load(draft_counts + segment)
    columns = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    is_column = columns < WIDTH
    table = tables + tl.load(table_starts + segment)
    resumed = _resumed_page(table, start, PAGE_SIZE)
    in_first_page = pool + columns // CHANNELS * head_stride + columns % CHANNELS
    own, kept = x + first_row * x_stride + columns, in_first_page + resumed * page_stride

    for first_token in range(0, length, BLOCK_TOKENS):
        tokens = (first_token + tl.arange(0, BLOCK_TOKENS))[:, None]
        mask = (tokens < length) & is_column
        total = tl.full([BLOCK_TOKENS, BLOCK_COLUMNS], 0, tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _load_inputs(own, x_stride, kept, resumed >= 0, tokens + (tap + 1 - TAPS), mask, CHANNELS, TAPS)
            total += inputs * tl.load(weight + tap * WIDTH + columns, is_column, 0.0).to(tl.float32)
        if bias is not None:
            total += tl.load(bias + columns, is_column, 0.0)
        tl.store(output + (first_row + tokens) * WIDTH + columns, activate(total, ACTIVATION), mask)

    ranks = tl.arange(0, BLOCK_KEPT)[:, None]
    is_kept = (ranks < TAPS - 1) & is_column
    for draft in range(known, length):
        inputs = _load_inputs(own, x_stride, kept, resumed >= 0, draft + 2 - TAPS + ranks, is_kept, CHANNELS, TAPS)
        draft_page = tl.load(draft_pages + first_row + draft).to(tl.int64)
        tl.store(in_first_page + draft_page * page_stride + ranks * CHANNELS, inputs, is_kept)

    # Last page first, since the first may be the one resumed from, which a later page's inputs can reach back to.
    last_entry = (start + known - 1) // PAGE_SIZE
    for back in range(tl.where(known > 0, last_entry - start // PAGE_SIZE + 1, 0)):
        page = tl.load(table + last_entry - back).to(tl.int64)
        if page >= 0:
            end = tl.minimum((last_entry - back + 1) * PAGE_SIZE - start, known)
            latest = _load_inputs(own, x_stride, kept, resumed >= 0, end - (TAPS - 1) + ranks, is_kept, CHANNELS, TAPS)
            tl.debug_barrier()  # other threads may still be reading what this one replaces
            tl.store(in_first_page + page * page_stride + ranks * CHANNELS, latest, is_kept)


@triton.jit
def _scan(
    x: tl.tensor, write: tl.tensor, step: tl.tensor, rate: tl.tensor, bias: tl.tensor, skip: tl.tensor,
    output: tl.tensor, pool: tl.tensor, tables: tl.tensor, table_starts: tl.tensor, row_starts: tl.tensor,
    positions: tl.tensor, draft_counts: tl.tensor, draft_pages: tl.tensor,
    query_scale: tl.tensor, x_stride: tl.tensor, write_stride: tl.tensor, step_stride: tl.tensor,
    page_stride: tl.tensor, head_stride: tl.tensor, HEADS: tl.constexpr, VALUES_PER_HEAD: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, LARGEST: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    """The matrix's columns do not depend on each other, so a program keeps a few of them in registers."""
    segment, value_head = tl.program_id(0), tl.program_id(1)
    head, member = value_head // VALUES_PER_HEAD, value_head % VALUES_PER_HEAD
    first_row, start, length = segment_span(row_starts, positions, segment)
    if length == 0:
        return
    known = length - tl.load(draft_counts + segment)
    dims, value_dims = tl.arange(0, BLOCK_KEY), tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    is_dim, is_value = dims < KEY_DIM, value_dims < VALUE_DIM
    is_cell = is_dim[:, None] & is_value[None, :]
    cells = pool + head * head_stride + (member * KEY_DIM + dims[:, None]) * VALUE_DIM + value_dims[None, :]
    table = tables + tl.load(table_starts + segment)
    resumed = _resumed_page(table, start, PAGE_SIZE)
    matrix = tl.load(cells + resumed * page_stride, only_if(resumed >= 0, is_cell), 0.0).to(tl.float32)
    own_rate = tl.exp(tl.load(rate + value_head).to(tl.float32))
    own_bias = tl.load(bias + value_head).to(tl.float32)

    for token in range(length):
        row, position = first_row + token, start + token
        channels = x + row * x_stride + head * (2 * KEY_DIM + VALUES_PER_HEAD * VALUE_DIM)
        q = tl.load(channels + dims, is_dim, 0.0).to(tl.float32)
        k = tl.load(channels + KEY_DIM + dims, is_dim, 0.0).to(tl.float32)
        v = tl.load(channels + 2 * KEY_DIM + member * VALUE_DIM + value_dims, is_value, 0.0).to(tl.float32)
        time = tl.load(step + row * step_stride + value_head).to(tl.float32) + own_bias
        softplus = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
        matrix *= tl.exp(-own_rate * softplus)
        if skip is None:
            strength = 1 / (1 + tl.exp(-tl.load(write + row * write_stride + value_head).to(tl.float32)))
            q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * query_scale
            k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
            change = (v - tl.sum(k[:, None] * matrix, 0)) * strength
        else:
            change = v * softplus
        matrix += k[:, None] * change[None, :]
        kept = rounded(matrix, pool, LARGEST)
        matrix = kept.to(tl.float32)
        outputs = output + (row * (HEADS * VALUES_PER_HEAD) + value_head) * VALUE_DIM + value_dims
        answer = tl.sum(q[:, None] * matrix, 0)
        if skip is not None:
            answer += v * tl.load(skip + value_head)
        tl.store(outputs, answer, is_value)

        if (token >= known - 1) | (position % PAGE_SIZE == PAGE_SIZE - 1):
            own_page = tl.load(table + position // PAGE_SIZE, token < known, -1)
            page = tl.where(token < known, own_page, tl.load(draft_pages + row)).to(tl.int64)
            tl.store(cells + page * page_stride, kept, only_if(page >= 0, is_cell))
