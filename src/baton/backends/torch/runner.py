"""The torch backend's `Runner`: one thread launches each step, and another waits for its results."""

import gc
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from baton.backends.runner import Profile, ProfileOptions, RunnerOptions
from baton.backends.torch.device import Device, Stream, StreamEvent
from baton.backends.torch.device_state import DeviceState
from baton.core.step import StepPlan, StepResult
from baton.errors import SetupError
from baton.memory.pool_bytes import PoolBytes
from baton.ops.adapter import AdapterWeights
from baton.ops.protocol import Model
from baton.ops.weights import WeightReader

Result = TypeVar("Result")


class TorchRunner:
    def __init__(self, model: Model, reader: WeightReader, options: RunnerOptions) -> None:
        self._device = Device(options.torch.device)
        self._stream = Stream(self._device.torch)
        self._steps: deque[Future[StepResult]] = deque()
        self._masks: SimpleQueue[Sequence[bytes]] = SimpleQueue()
        self._launcher = ThreadPoolExecutor(1, "baton-torch", self._start_thread, (options.threads,))
        self._waiter = ThreadPoolExecutor(1, "baton-results", self._device.make_current)
        self._device_state = self._call(lambda: DeviceState(model, reader, self._device, options))
        self._pipe = os.pipe()
        for end in self._pipe:
            os.set_blocking(end, False)
        self._is_open = True
        self.numerics_id = _numerics_id(self._device, options)

    @property
    def pool(self) -> PoolBytes:
        return self._device_state.pool.memory

    @property
    def pool_descriptor(self) -> int | None:
        return self._device_state.pool.descriptor

    def submit(self, plan: StepPlan) -> None:
        self._device_state.pool.prepare_for(plan)
        launched = self._queue(lambda: self._device_state.launch(plan, self._masks.get))
        self._steps.append(step := self._waiter.submit(lambda: _outcome(launched)()))
        step.add_done_callback(self._signal)

    def submit_masks(self, masks: Sequence[bytes]) -> None:
        self._masks.put(masks)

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
        self._device_state.leave_groups()  # the thread may be waiting for a rank that is gone
        self._launcher.shutdown(wait=False, cancel_futures=True)
        self._masks.put(())  # or for masks, and then its step fails
        self._launcher.shutdown()
        self._waiter.shutdown(cancel_futures=True)
        self._stream.mark().wait()
        for end in self._pipe:
            os.close(end)
        self._device_state.close()
        if self._device.is_gpu:
            gc.collect()
            self._device.empty_cache()

    def add_adapter(self, number: int, adapter: AdapterWeights) -> None:
        self._call(lambda: self._device_state.adapters.add(number, adapter))

    def remove_adapter(self, number: int) -> None:
        self._call(lambda: self._device_state.adapters.remove(number))

    def load_weights(self, reader: WeightReader) -> None:
        self._call(lambda: self._device_state.load_weights(reader))

    def release_weights(self) -> None:
        self._call(self._device_state.release_weights)

    def release_pool(self) -> None:
        self._call(self._device_state.release_pool)

    def restore_pool(self) -> None:
        self._call(self._device_state.restore_pool)

    def start_profile(self, options: ProfileOptions) -> None:
        self._call(lambda: self._device_state.start_profile(options))

    def stop_profile(self) -> Profile:
        return self._call(self._device_state.stop_profile)

    def start_counting_experts(self) -> None:
        self._call(self._device_state.start_counting_experts)

    def stop_counting_experts(self) -> list[NDArray[np.int64]]:
        return self._call(self._device_state.stop_counting_experts)

    def _start_thread(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self._device.make_current()

    def _queue(self, work: Callable[[], Result]) -> Future[tuple[Result, StreamEvent]]:
        def run() -> tuple[Result, StreamEvent]:
            with self._stream:
                return work(), self._stream.mark()

        return self._launcher.submit(run)

    def _call(self, work: Callable[[], Result]) -> Result:
        try:
            return _outcome(self._queue(work))
        except RuntimeError as error:
            if not re.search("out of memory|ALLOC_FAILED", str(error)):  # cuBLAS and Triton have no type for it
                raise
            raise SetupError(
                f"{self._device.torch} has too little memory for the weights, the KV pool and the largest step. "
                "Lower --mem-fraction-static, --max-total-tokens or --chunked-prefill-size, "
                "or spread the model with --tp-size."
            ) from error

    def _signal(self, _: Future[StepResult]) -> None:
        with suppress(BlockingIOError):  # a full pipe is readable already
            os.write(self._pipe[1], b"\0")


def _outcome(queued: Future[tuple[Result, StreamEvent]]) -> Result:
    """Waits until the work is launched and the device has finished it."""
    result, end = queued.result()
    end.wait()
    return result


def _numerics_id(device: Device, options: RunnerOptions) -> str:
    precision = options.quantization or options.torch.dtype.replace("float32", "w32")
    precision += f"+{options.torch.dtype}" * bool(options.quantization and options.torch.uses_triton)
    kernels = "+triton" * options.torch.uses_triton
    return f"torch{kernels}/{device.kind}/{torch.__version__}/{precision}/kv-{options.layout.dtype}"
