"""One thread queues each step's work on the device, and another waits for its results."""

import gc
import os
import re
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import torch
from msgspec.structs import replace

from baton.backends.ops import Model
from baton.backends.runner import RunnerOptions
from baton.backends.torch.collectives import Collectives
from baton.backends.torch.device import Device, Mark, Stream
from baton.backends.torch.pool import TorchPool
from baton.backends.torch.stepper import Stepper
from baton.backends.torch.warm_up import hungriest_step, varied_steps
from baton.backends.torch.weights import Weights
from baton.core.step import StepPlan, StepResult
from baton.errors import SetupError
from baton.models.tensors import WeightReader

_Launched = tuple[Callable[[], StepResult], Mark]


class TorchRunner:
    def __init__(self, model: Model, reader: WeightReader, options: RunnerOptions) -> None:
        self._device = Device(options.torch.device)
        self._stream = Stream(self._device.torch)
        self._steps: deque[Future[StepResult]] = deque()
        self._launcher = ThreadPoolExecutor(1, "baton-torch", self._start_thread, (options.threads,))
        self._waiter = ThreadPoolExecutor(1, "baton-results", self._device.make_current)
        with ExitStack() as self._closing:
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
                self._closing.callback(os.close, end)
            self._closing.callback(self._device.give_back_memory)
            try:
                self._launcher.submit(self._load, model, reader, options).result()
            except RuntimeError as error:
                if not re.search("out of memory|ALLOC_FAILED", str(error)):  # cuBLAS and Triton have no type for it
                    raise
                raise SetupError(
                    f"{options.torch.device} has too little memory for the weights, the KV pool and the largest step. "
                    "Lower --mem-fraction-static, --max-total-tokens or --chunked-prefill-size, "
                    "or spread the model with --tp-size."
                ) from error
            self._closing = self._closing.pop_all()
        self.pool = self._pool.memory
        self.pool_descriptor = self._pool.descriptor
        self.numerics_id = _numerics_id(self._device, options)
        self.weights_id = reader.digest()

    def submit(self, plan: StepPlan) -> None:
        self._pool.prepare_for(plan)
        # The caller may go on to change the arrays that it passed.
        segments = tuple(
            replace(each, tokens=each.tokens[:], pages=each.pages[:], tail_pages=each.tail_pages[:])
            for each in plan.segments
        )
        readouts = tuple(replace(readout, history=readout.history[:]) for readout in plan.readouts)
        launched = self._launcher.submit(self._launch, StepPlan(segments, readouts))
        self._steps.append(step := self._waiter.submit(_wait, launched))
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
        self.pool = memoryview(b"")
        self._closing.close()

    def _start_thread(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self._device.make_current()

    def _load(self, model: Model, reader: WeightReader, options: RunnerOptions) -> None:
        device, dtype = self._device, getattr(torch, options.torch.dtype)
        with self._stream:
            weights = Weights(model, device.torch, dtype, is_int8=options.quantization == "int8")
            weights.load(reader)
            self._pool = TorchPool(options, device)
            self._closing.callback(self._pool.close)
            self._closing.callback(self._stop_threads)
            self._collectives = Collectives(options.groups, device.torch)
            self._closing.callback(self._collectives.close)  # the thread may be waiting for a rank that is gone
            self._stepper: Stepper | None = Stepper(
                model, weights, self._pool.tensor, self._collectives, device, options
            )
        if device.is_gpu:  # so that compiling, and running out of memory, happen now and not under load
            for plan in (hungriest_step(options, model.vocab_size), *varied_steps(options)):
                self._launch(plan)[1].wait()

    def _launch(self, plan: StepPlan) -> _Launched:
        assert self._stepper is not None
        try:
            with self._stream:
                return self._stepper.launch(plan), self._stream.mark()
        except Exception:
            self._collectives.close()  # this rank is out of step with its groups for good
            raise

    def _signal(self, _: Future[StepResult]) -> None:
        with suppress(BlockingIOError):  # a full pipe is readable already
            os.write(self._pipe[1], b"\0")

    def _stop_threads(self) -> None:
        self._launcher.shutdown(cancel_futures=True)
        self._waiter.shutdown(cancel_futures=True)
        self._stream.mark().wait()
        self._stepper = None
        if self._device.is_gpu:
            gc.collect()  # a stepper and its graphs refer to each other


def _wait(launched: Future[_Launched]) -> StepResult:
    read, end = launched.result()
    end.wait()
    return read()


def _numerics_id(device: Device, options: RunnerOptions) -> str:
    precision = options.quantization or options.torch.dtype.replace("float32", "w32")
    kernels = "+triton" * options.torch.uses_triton
    return f"torch{kernels}/{device.kind}/{torch.__version__}/{precision}/kv-{options.layout.dtype}"
