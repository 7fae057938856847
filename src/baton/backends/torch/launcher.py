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
from baton.backends.torch.ops import Choices, TorchOps, are_rows_finite
from baton.backends.torch.pool import TorchPool
from baton.backends.torch.sampler import LogitSelection, Sampler, SortingSelection
from baton.backends.torch.weights import DeviceWeights
from baton.core.step import PENDING_MASK, SampleRow, StepPlan, StepResult
from baton.errors import SetupError
from baton.ops.protocol import Model, draft_pass_of
from baton.ops.trace import calls_of


class _Outputs(NamedTuple):
    logits: Tensor | None
    hidden_states: Tensor
    finite_rows: Tensor
    choices: list[Choices]
    stage_output: Tensor | None


class StepLauncher:
    def __init__(
        self,
        model: Model,
        weights: DeviceWeights,
        pool: TorchPool,
        adapters: DeviceLoras,
        collectives: Collectives,
        device: Device,
        options: RunnerOptions,
    ) -> None:
        self._model = model
        self._adapters = adapters
        self._device = device
        self._pool = pool
        self._collectives = collectives
        self._ops_type, selection = _kernels(device) if options.torch.uses_triton else (TorchOps, SortingSelection())
        self._ops_arguments = weights, pool.tensor, options.pool, collectives
        self._sampler = Sampler(device, options.max_rows, selection)
        self._graphs = CudaGraphs(self._forward_in_graph, adapters.pointer_table_address, device, options)
        self._stage_input: Tensor | None = None  # at a fixed address, for graphs
        for _, [width] in (call for call in calls_of(model) if call.op == "receive"):
            self._stage_input = pool.tensor.new_zeros(options.max_rows, width, dtype=weights.dtype)

    def launch(
        self, plan: StepPlan, next_masks: Callable[[], Sequence[bytes]], expert_counts: list[Tensor] | None
    ) -> Callable[[], StepResult]:
        """Returns a function that reads the result, once the device has done what is queued."""
        row_count, replay = plan.rows, self._graphs.prepare(plan)  # a graph has further rows, as padding
        if self._stage_input is not None and not plan.is_for_draft_head:
            self._collectives.receive(self._stage_input[:row_count])
        logits, hidden_states, finite_rows, choices, stage_output = self._run(plan, replay)
        if stage_output is not None:
            self._collectives.send(stage_output[:row_count])
        if expert_counts is not None and not plan.is_for_draft_head:
            _count(choices, plan, expert_counts)
        if logits is None or not plan.segments:
            return lambda: StepResult([], [])
        sampled = self._sampler.sample(logits, hidden_states, _with_masks(plan.sample_rows, next_masks))
        is_finite = self._device.download(
            torch.cat([finite_rows[:row_count], are_rows_finite(logits[: len(plan.sample_rows)])])
        )

        def read() -> StepResult:
            places = np.flatnonzero(~is_finite.numpy()).tolist()
            rows = {place if place < row_count else plan.sample_rows[place - row_count].row for place in places}
            return replace(sampled(), non_finite_rows=sorted(rows))

        return read

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def _run(self, plan: StepPlan, replay: Callable[[], _Outputs] | None) -> _Outputs:
        pending = self._pool.layer_loader.pending()
        if replay is not None:
            pending.await_all()
            return replay()
        ops = self._ops_for(upload(plan, self._device))
        ops.adapters, ops.await_layer = self._adapters.for_step(plan), pending.await_layer
        return self._forward(ops, plan)

    def _forward_in_graph(self, batch: DeviceBatch, adapter_addresses: Tensor | None) -> _Outputs:
        ops = self._ops_for(batch)
        if adapter_addresses is not None:
            from baton.backends.torch.kernels.lora import GraphAdapters

            ops.adapters = GraphAdapters(self._adapters.product_indices, adapter_addresses)
        return self._forward(ops, batch.plan)

    def _ops_for(self, batch: DeviceBatch) -> TorchOps:
        batch.tokens.copy_(self._sampler.fill_pending(batch.tokens))
        ops = self._ops_type(batch, *self._ops_arguments)
        ops.stage_input = None if self._stage_input is None else self._stage_input[: batch.rows]
        return ops

    def _forward(self, ops: TorchOps, plan: StepPlan) -> _Outputs:
        forward = draft_pass_of(self._model) if plan.is_for_draft_head else self._model.forward
        assert forward is not None
        return _Outputs(forward(ops), ops.hidden_states, ops.finite_rows, ops.choices, ops.stage_output)


def _with_masks(rows: Sequence[SampleRow], next_masks: Callable[[], Sequence[bytes]]) -> Sequence[SampleRow]:
    """Waits for any pending masks, while the device runs the forward pass."""
    if all(row.allowed != PENDING_MASK for row in rows):
        return rows
    masks = iter(next_masks())
    return [replace(row, allowed=next(masks) or None) if row.allowed == PENDING_MASK else row for row in rows]


def _count(choices: list[Choices], plan: StepPlan, totals: list[Tensor]) -> None:
    totals += [each.routes.new_zeros(each.expert_count, dtype=torch.int64) for each in choices[len(totals) :]]
    for counts, (routes, _, is_for_sample_rows) in zip(totals, choices, strict=True):
        chosen = routes[: len(plan.sample_rows) if is_for_sample_rows else plan.rows, : routes.shape[1] // 2]
        chosen = chosen.flatten().long()
        counts.index_add_(0, chosen, torch.ones_like(chosen))


def _kernels(device: Device) -> tuple[type[TorchOps], LogitSelection]:
    if not device.is_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
        import triton.language

        if isinstance(triton.language.sum, triton.JITFunction):
            raise SetupError(
                "Triton was imported for a GPU, so its kernels cannot run on the CPU. "
                "Set TRITON_INTERPRET=1 before Python starts."
            )
    from baton.backends.torch.kernels.ops import TritonOps
    from baton.backends.torch.kernels.selection import RadixSelection

    return TritonOps, RadixSelection()
