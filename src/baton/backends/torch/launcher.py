"""Launches a step's forward pass and sampling on the device, without waiting for them."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from baton.backends.runner import RunnerOptions
from baton.backends.torch.adapters import DeviceLoras
from baton.backends.torch.batch import DeviceBatch, upload
from baton.backends.torch.collectives import Collectives
from baton.backends.torch.device import Device
from baton.backends.torch.graphs import CudaGraphs
from baton.backends.torch.ops import TorchOps, are_rows_finite
from baton.backends.torch.sampler import Sampler
from baton.backends.torch.weights import DeviceWeights
from baton.core.step import PENDING_MASK, SampleRow, StepPlan, StepResult
from baton.errors import SetupError
from baton.ops.protocol import Model, draft_pass_of


class _Outputs(NamedTuple):
    logits: Tensor | None
    hidden_states: Tensor
    finite_rows: Tensor
    choices: list[tuple[Tensor, int]]


class StepLauncher:
    def __init__(
        self,
        model: Model,
        weights: DeviceWeights,
        pool: Tensor,
        adapters: DeviceLoras,
        collectives: Collectives,
        device: Device,
        options: RunnerOptions,
    ) -> None:
        self._model = model
        self._adapters = adapters
        self._device = device
        self._ops_type = _triton_ops(device) if options.torch.uses_triton else TorchOps
        self._ops_arguments = weights, pool, options.pool, collectives
        self._sampler = Sampler(device, options.max_rows)
        self._graphs = CudaGraphs(self._forward, device, options)

    def launch(
        self, plan: StepPlan, next_masks: Callable[[], Sequence[bytes]], expert_counts: list[Tensor] | None
    ) -> Callable[[], StepResult]:
        """Returns a function that reads the result, once the device has done what is queued."""
        # a graph's padding rows would be counted
        replayed = self._graphs.replay(plan) if expert_counts is None and not plan.is_for_draft_head else None
        logits, hidden_states, finite_rows, choices = replayed or self._forward(upload(plan, self._device))
        if expert_counts is not None and not plan.is_for_draft_head:
            _count(choices, expert_counts)
        if logits is None or not plan.segments:
            return lambda: StepResult([], [])
        sampled = self._sampler.sample(logits, hidden_states, _with_masks(plan.sample_rows, next_masks))
        row_count = sum(len(segment.tokens) for segment in plan.segments)  # a graph has further rows, as padding
        is_finite = self._device.download(
            torch.cat([finite_rows[:row_count], are_rows_finite(logits[: len(plan.sample_rows)])])
        )

        def read() -> StepResult:
            places = np.flatnonzero(~is_finite.numpy()).tolist()
            rows = {place if place < row_count else plan.sample_rows[place - row_count].row for place in places}
            return replace(sampled(), non_finite_rows=sorted(rows))

        return read

    def _forward(self, batch: DeviceBatch) -> _Outputs:
        batch.tokens.copy_(self._sampler.fill_pending(batch.tokens))
        ops = self._ops_type(batch, *self._ops_arguments)
        ops.adapters = self._adapters.for_step(batch.plan)
        forward = draft_pass_of(self._model) if batch.plan.is_for_draft_head else self._model.forward
        assert forward is not None
        return _Outputs(forward(ops), ops.hidden_states, ops.finite_rows, ops.choices)


def _with_masks(rows: Sequence[SampleRow], next_masks: Callable[[], Sequence[bytes]]) -> Sequence[SampleRow]:
    """Waits for any pending masks, while the device runs the forward pass."""
    if all(row.allowed != PENDING_MASK for row in rows):
        return rows
    masks = iter(next_masks())
    return [replace(row, allowed=next(masks) or None) if row.allowed == PENDING_MASK else row for row in rows]


def _count(choices: list[tuple[Tensor, int]], totals: list[Tensor]) -> None:
    totals += [routes.new_zeros(experts, dtype=torch.int64) for routes, experts in choices[len(totals) :]]
    for counts, (routes, _) in zip(totals, choices, strict=True):
        chosen = routes[:, : routes.shape[1] // 2].flatten().long()
        counts.index_add_(0, chosen, torch.ones_like(chosen))


def _triton_ops(device: Device) -> type[TorchOps]:
    if not device.is_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
        import triton.language

        if isinstance(triton.language.sum, triton.JITFunction):
            raise SetupError(
                "Triton was imported for a GPU, so its kernels cannot run on the CPU. "
                "Set TRITON_INTERPRET=1 before Python starts."
            )
    from baton.backends.torch.kernels.ops import TritonOps

    return TritonOps
