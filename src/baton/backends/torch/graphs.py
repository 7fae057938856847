"""CUDA graphs for decode steps: one per batch size bucket, to which a step is padded."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import torch

from baton.backends.runner import RunnerOptions
from baton.backends.torch.batch import DeviceBatch, pack
from baton.backends.torch.device import Device
from baton.core.step import NO_PAGE, SampleRow, Sampling, Segment, StepPlan

Output = TypeVar("Output")

# Padding rows have no page, so the kernels store no KV for them.
_PADDING_SEGMENT, _PADDING_SAMPLE_ROW = Segment(0, [0], [NO_PAGE], state_pages=[NO_PAGE]), SampleRow(0, Sampling())


def bucket_sizes(most_rows: int) -> list[int]:
    """The batch sizes to capture. Padding is cheap while decode is memory-bound, and at most a third after that."""
    sizes = {1, 2, 4, 8, *(size << shift for size in (16, 24) for shift in range(most_rows.bit_length()))}
    return sorted(size for size in {*sizes, most_rows} if 0 < size <= most_rows)


class CudaGraphs(Generic[Output]):
    def __init__(self, forward: Callable[[DeviceBatch], Output], device: Device, options: RunnerOptions) -> None:
        self._device = device
        self._page_size = options.layout.page_size
        self._sizes = bucket_sizes(min(options.torch.graph_rows, options.torch.max_sequences))
        self._replays: dict[int, Callable[[], Output]] = {}
        most_rows, context_tokens = max(self._sizes, default=0), options.torch.context_tokens
        table_entries = most_rows * 2 * -(-context_tokens // self._page_size)
        # Every graph reads its step from here.
        self._buffer = torch.empty(
            len(pack(self._padded(StepPlan((), ()), most_rows))) + table_entries, dtype=torch.int32, device=device.torch
        )
        for size in reversed(self._sizes):  # so that the smaller ones fit into the memory of the largest
            plan = self._padded(StepPlan((), ()), size)
            self._fill(plan)
            self._replays[size] = device.capture(partial(forward, DeviceBatch(plan, self._buffer, context_tokens)))

    def replay(self, plan: StepPlan) -> Output | None:
        """Returns None if no graph fits the step. The output includes padding rows after the plan's sample rows."""
        if not plan.segments or any(
            len(each.tokens) > 1 or each.embeddings or each.adapter or each.draft_state_pages for each in plan.segments
        ):
            return None
        rows = max(len(plan.segments), len(plan.sample_rows))
        if (size := next((size for size in self._sizes if size >= rows), None)) is None:
            return None
        self._fill(self._padded(plan, size))
        return self._replays[size]()

    def _padded(self, plan: StepPlan, size: int) -> StepPlan:
        def trimmed(segment: Segment) -> Segment:
            pages = slice(segment.start // self._page_size + 1)
            return Segment(segment.start, segment.tokens, segment.pages[pages], state_pages=segment.state_pages[pages])

        return StepPlan(
            (*map(trimmed, plan.segments), *[_PADDING_SEGMENT] * (size - len(plan.segments))),
            (*plan.sample_rows, *[_PADDING_SAMPLE_ROW] * (size - len(plan.sample_rows))),
        )

    def _fill(self, plan: StepPlan) -> None:
        values = pack(plan)
        self._device.upload(values, self._buffer[: len(values)])
