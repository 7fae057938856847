"""CUDA graphs for decode steps, with or without drafts: one per batch size bucket, to which a step is padded.

Steps with adapters and those of a draft head have their own graphs. Each kind is captured when a step first needs it.
That depends on the plan alone, so ranks capture and replay together.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from baton.backends.runner import RunnerOptions
from baton.backends.torch.batch import DeviceBatch, pack
from baton.backends.torch.device import Device
from baton.core.step import NO_PAGE, SampleRow, Sampling, Segment, StepPlan

Output = TypeVar("Output")

_MOST_SEGMENT_TOKENS = 16  # each row of a graph reads its keys for itself, which would slow a prompt down
# Padding rows have no page, so the kernels store no KV for them.
_PADDING_SEGMENT = Segment(0, [0], [NO_PAGE], state_pages=[NO_PAGE])
_EMPTY_SEGMENT, _PADDING_SAMPLE_ROW = Segment(0, [], []), SampleRow(0, Sampling())


def bucket_sizes(most_rows: int) -> list[int]:
    """The batch sizes to capture. Padding is cheap while decode is memory-bound, and at most a third after that."""
    sizes = {1, 2, 4, 8, *(size << shift for size in (16, 24) for shift in range(most_rows.bit_length()))}
    return sorted(size for size in {*sizes, most_rows} if 0 < size <= most_rows)


class CudaGraphs(Generic[Output]):
    def __init__(
        self,
        forward: Callable[[DeviceBatch, Tensor | None], Output],
        adapter_address: Callable[[int], int | None],
        device: Device,
        options: RunnerOptions,
    ) -> None:
        """If a step has adapters, `forward` also gets their addresses, for each row and for each sample row."""
        self._forward = forward
        self._adapter_address = adapter_address
        self._device = device
        self._page_size, self._context_tokens = options.layout.page_size, options.torch.context_tokens
        self._sizes = bucket_sizes(min(options.torch.graph_rows, options.max_rows))
        self._replays: dict[tuple[int, bool, bool], Callable[[], Output]] = {}
        most_rows = max(self._sizes, default=0)
        table_entries = most_rows * 2 * -(-self._context_tokens // self._page_size)
        # Every graph reads its step from these.
        self._buffer = torch.empty(
            len(pack(self._padded(StepPlan((), ()), most_rows))) + table_entries, dtype=torch.int32, device=device.torch
        )
        self._adapters = torch.zeros(2, most_rows, dtype=torch.int64, device=device.torch)

    def prepare(self, plan: StepPlan) -> Callable[[], Output] | None:
        """Uploads the step, and returns its replay. None if no graph fits it. The output ends in padding rows."""
        size = next((size for size in self._sizes if size >= max(plan.rows, len(plan.sample_rows))), None)
        if size is None or not plan.segments or not all(map(self._fits, plan.segments)):
            return None
        key = size, plan.is_for_draft_head, any(segment.adapter for segment in plan.segments)
        if key not in self._replays:
            for each in reversed(self._sizes):  # so that the smaller ones fit into the memory of the largest
                self._replays[each, *key[1:]] = self._capture(each, *key[1:])
        self._fill(self._padded(plan, size), has_adapters=key[2])
        return lambda: self._replays[key]()  # the caller must not keep a graph alive after `clear`

    def clear(self) -> None:
        self._replays.clear()

    def _fits(self, segment: Segment) -> bool:
        is_short = len(segment.tokens) <= _MOST_SEGMENT_TOKENS
        return is_short and not segment.embeddings and self._adapter_address(segment.adapter) is not None

    def _capture(self, size: int, is_for_draft_head: bool, has_adapters: bool) -> Callable[[], Output]:
        """On padding alone, since a capture first runs the step."""
        plan = self._padded(StepPlan((), (), is_for_draft_head), size)
        self._fill(plan, has_adapters)
        batch = DeviceBatch(plan, self._buffer, self._context_tokens)
        return self._device.capture(partial(self._forward, batch, self._adapters if has_adapters else None))

    def _padded(self, plan: StepPlan, size: int) -> StepPlan:
        """With `size` rows, segments and sample rows."""

        def trimmed(segment: Segment) -> Segment:
            pages = slice((segment.start + len(segment.tokens) - 1) // self._page_size + 1)
            return replace(segment, pages=segment.pages[pages], state_pages=segment.state_pages[pages])

        segments = *map(trimmed, plan.segments), *[_PADDING_SEGMENT] * (size - plan.rows)
        return replace(
            plan,
            segments=(*segments, *[_EMPTY_SEGMENT] * (size - len(segments))),
            sample_rows=(*plan.sample_rows, *[_PADDING_SAMPLE_ROW] * (size - len(plan.sample_rows))),
        )

    def _fill(self, plan: StepPlan, has_adapters: bool) -> None:
        values = pack(plan)
        self._device.upload(values, self._buffer[: len(values)])
        if has_adapters:
            addresses = np.zeros(self._adapters.shape, np.int64)
            own = [self._adapter_address(segment.adapter) or 0 for segment in plan.segments for _ in segment.tokens]
            addresses[:, : len(own)] = own, [own[sample_row.row] for sample_row in plan.sample_rows]
            self._device.upload(addresses, self._adapters)
