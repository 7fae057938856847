"""Queues a step's work on the device, and never waits for it."""

import os
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from baton.backends.ops import Model
from baton.backends.runner import RunnerOptions
from baton.backends.torch.batch import Batch, upload
from baton.backends.torch.collectives import Collectives
from baton.backends.torch.device import Device
from baton.backends.torch.graphs import Graphs
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.sampler import Sampler
from baton.backends.torch.weights import Weights
from baton.core.step import StepPlan, StepResult
from baton.errors import SetupError


class _Outputs(NamedTuple):
    logits: Tensor | None
    hidden_states: Tensor


class Stepper:
    def __init__(
        self,
        model: Model,
        weights: Weights,
        pool: Tensor,
        collectives: Collectives,
        device: Device,
        options: RunnerOptions,
    ) -> None:
        self._model = model
        self._device = device
        self._ops_type = _triton_ops(device) if options.torch.uses_triton else TorchOps
        self._ops_arguments = weights, pool, options.pool, collectives
        self._sampler = Sampler(device, options.max_rows)
        self._graphs = Graphs(self._forward, device, options)

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Returns a function that reads the result, once the device has done what is queued."""
        logits, hidden_states = self._graphs.replay(plan) or self._forward(upload(plan, self._device))
        if logits is None or not plan.segments:
            return lambda: StepResult([], [])
        return self._sampler.sample(logits, hidden_states, plan.readouts)

    def _forward(self, batch: Batch) -> _Outputs:
        batch.tokens.copy_(self._sampler.fill_pending(batch.tokens))
        ops = self._ops_type(batch, *self._ops_arguments)
        return _Outputs(self._model.forward(ops), ops.hidden_states)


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
