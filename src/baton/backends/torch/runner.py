"""Runs the model's Python for each step, on a thread of its own."""

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from msgspec.structs import replace

from baton.backends.ops import Model, Weight
from baton.backends.pool import PoolMemory
from baton.backends.runner import RunnerOptions
from baton.backends.survey import weights_of
from baton.backends.torch import int8
from baton.backends.torch.collectives import Collectives
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.sampler import sample
from baton.core.step import StepPlan, StepResult
from baton.models.tensors import WeightReader


class TorchRunner:
    def __init__(self, model: Model, reader: WeightReader, options: RunnerOptions) -> None:
        self._model = model
        self._reader = reader
        self._layout, layout = options.pool, options.layout
        self._is_int8 = options.quantization == "int8"
        self._weights: dict[Weight, torch.Tensor] = {}
        self._sampled_tokens: list[int] = []
        self._pool = PoolMemory(options)
        self._pages = torch.from_numpy(self._pool.memory)
        self._steps: deque[Future[StepResult]] = deque()
        self._thread = ThreadPoolExecutor(1, "baton-torch", torch.set_num_threads, (options.threads,))

        self._thread.submit(lambda: [self._weight(weight) for weight in weights_of(model)]).result()
        self._collectives = Collectives(options.groups)

        self._pipe = os.pipe()
        for end in self._pipe:
            os.set_blocking(end, False)
        self._is_open = True
        self.pool = self._pool.memory.data
        self.pool_descriptor = self._pool.descriptor
        self.numerics_id = f"torch/cpu/{torch.__version__}/{options.quantization or 'w32'}/kv-{layout.dtype}"
        self.weights_id = reader.digest()

    def submit(self, plan: StepPlan) -> None:
        self._pool.prepare_for(plan)
        # The caller may go on to change the arrays that it passed.
        segments = tuple(
            replace(each, tokens=list(each.tokens), pages=list(each.pages), tail_pages=list(each.tail_pages))
            for each in plan.segments
        )
        readouts = tuple(replace(readout, history=list(readout.history)) for readout in plan.readouts)
        step = self._thread.submit(self._run, StepPlan(segments, readouts))
        self._steps.append(step)
        step.add_done_callback(self._signal)

    def fileno(self) -> int:
        return self._pipe[0]

    def collect(self) -> list[StepResult]:
        with suppress(BlockingIOError):
            os.read(self._pipe[0], 65536)
        results = []
        while self._steps and self._steps[0].done():
            results.append(self._steps.popleft().result())
        return results

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._collectives.close()  # the thread may be waiting for a rank that is gone
        self._thread.shutdown(cancel_futures=True)
        for end in self._pipe:
            os.close(end)
        self._weights.clear()
        self._pages = torch.empty(0)
        self._pool.close()
        self.pool = memoryview(b"")

    def _signal(self, _: Future[StepResult]) -> None:
        with suppress(BlockingIOError):  # a full pipe is readable already
            os.write(self._pipe[1], b"\0")

    def _weight(self, weight: Weight) -> torch.Tensor:
        if weight not in self._weights:
            values = torch.from_numpy(self._reader.read(weight).astype(np.float32, order="C"))
            is_rounded = self._is_int8 and values.ndim == 2 and not weight.keeps_precision
            self._weights[weight] = int8.round_weights(values) if is_rounded else values
        return self._weights[weight]

    def _fill_pending(self, tokens: Sequence[int]) -> list[int]:
        return [token if token >= 0 else self._sampled_tokens[-1 - token] for token in tokens]

    def _run(self, plan: StepPlan) -> StepResult:
        segments = tuple(replace(each, tokens=self._fill_pending(each.tokens)) for each in plan.segments)
        readouts = tuple(replace(each, history=self._fill_pending(each.history)) for each in plan.readouts)
        plan = StepPlan(segments, readouts)
        ops = TorchOps(plan, self._weight, self._pages, self._layout, self._is_int8, self._collectives)
        try:
            logits = self._model.forward(ops)
        except Exception:
            self._collectives.close()  # this rank is out of step with its groups for good
            raise
        if logits is None or not segments:
            return StepResult([], [])
        samples = list(map(sample, logits, readouts, ops.hidden_states))
        self._sampled_tokens = [token for token, _ in samples]
        return StepResult(list(self._sampled_tokens), [logprobs for _, logprobs in samples])
