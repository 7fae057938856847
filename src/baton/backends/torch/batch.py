"""A step's batch metadata on the device, packed into one integer buffer so that it takes a single copy."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.torch.device import Device
from baton.core.step import NO_PAGE, ROTARY_AXES, StepPlan


class DeviceBatch:
    """Under a CUDA graph the tensors are refilled for each step, while the host integers stay fixed."""

    def __init__(self, plan: StepPlan, buffer: Tensor, graph_context_tokens: int | None = None) -> None:
        """`buffer` starts with `pack(plan)`. A graph's batch must serve any context up to `graph_context_tokens`."""
        segments = plan.segments
        self.plan = plan
        self.rows = rows = sum(len(segment.tokens) for segment in segments)
        # A graph's segments change their lengths, so each of its rows attends as a decode row.
        self.attends_by_row = graph_context_tokens is not None
        self.segment_count = count = len(segments)
        self.longest_segment = max((len(segment.tokens) for segment in segments), default=0)
        self.longest_context = graph_context_tokens or max(
            (each.start + len(each.tokens) for each in segments), default=0
        )
        sizes = [
            rows,
            rows,
            rows,
            count + 1,
            count,
            count,
            len(plan.sample_rows),
            ROTARY_AXES * rows,
            rows,
            count,
            rows,
        ]
        # Parts are 16-byte aligned, because Triton recompiles a kernel for each alignment of its arguments.
        starts = list(accumulate(map(_aligned, sizes), initial=0))
        parts = [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        self.tokens, self.positions, self.row_segments = parts[:3]
        self.row_starts = parts[3]  # each segment's first row, and then the number of rows
        self.page_starts, self.state_starts = parts[4:6]  # where each segment's tables begin in `tables`
        self.sampled_rows = parts[6]
        self.rotary_positions, self.token_types = parts[7].view(rows, ROTARY_AXES), parts[8]
        self.draft_counts, self.draft_pages = parts[9:]  # of each segment, and the state page of each draft's row
        self.tables = buffer[starts[-1] :]


def upload(plan: StepPlan, device: Device) -> DeviceBatch:
    return DeviceBatch(plan, device.upload(pack(plan)))


def pack(plan: StepPlan) -> NDArray[np.int32]:
    segments = plan.segments
    lengths = np.array([len(segment.tokens) for segment in segments], np.int32)
    row_starts = np.concatenate([[0], lengths.cumsum()])
    row_segments = np.repeat(np.arange(len(segments)), lengths)
    first_positions = np.array([segment.start for segment in segments], np.int32)
    tables = [np.asarray(table, np.int32) for segment in segments for table in (segment.pages, segment.state_pages)]
    table_starts = np.cumsum([0, *map(len, tables)])[:-1]
    positions = np.arange(row_starts[-1]) + (first_positions - row_starts[:-1])[row_segments]
    rotary_positions, token_types = positions.repeat(ROTARY_AXES), np.zeros_like(positions)
    draft_pages = np.full_like(positions, NO_PAGE)
    for segment, first in zip(segments, row_starts.tolist(), strict=False):
        if drafts := len(segment.draft_state_pages):
            draft_pages[first + len(segment.tokens) - drafts :][:drafts] = segment.draft_state_pages
        if segment.rotary_positions:
            rotary_positions[first * ROTARY_AXES :][: len(segment.rotary_positions)] = segment.rotary_positions
        if segment.token_types:
            token_types[first:][: len(segment.token_types)] = segment.token_types
    parts = [
        [token for segment in segments for token in segment.tokens],
        positions,
        row_segments,
        row_starts,
        table_starts[::2],
        table_starts[1::2],
        [sample_row.row for sample_row in plan.sample_rows],
        rotary_positions,
        token_types,
        [len(segment.draft_state_pages) for segment in segments],
        draft_pages,
    ]
    head, start = np.zeros(sum(_aligned(len(part)) for part in parts), np.int32), 0
    for part in parts:
        head[start : start + len(part)] = part
        start += _aligned(len(part))
    return np.concatenate([head, *tables])


def _aligned(count: int) -> int:
    return count + -count % 4
