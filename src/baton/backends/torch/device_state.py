"""The torch backend's weights, KV pool, LoRA adapters and CUDA graphs. Only the launch thread may use them."""

import gc
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from baton.backends.cpu.quantization import quantizing
from baton.backends.runner import Profile, ProfileOptions, RunnerOptions
from baton.backends.torch.adapters import DeviceLoras
from baton.backends.torch.collectives import Collectives
from baton.backends.torch.device import Device
from baton.backends.torch.launcher import StepLauncher
from baton.backends.torch.pool import TorchPool
from baton.backends.torch.profile import TorchProfile
from baton.backends.torch.warm_up import warm_up_steps
from baton.backends.torch.weights import DeviceWeights
from baton.core.step import StepPlan, StepResult
from baton.ops.protocol import Model
from baton.ops.trace import calls_of, weights_in
from baton.ops.weights import WeightReader


class DeviceState:
    def __init__(self, model: Model, reader: WeightReader, device: Device, options: RunnerOptions) -> None:
        self._model = model
        self._device = device
        self._options = options
        self._dtype = getattr(torch, options.torch.dtype)
        self._weights: DeviceWeights | None = None
        self._launcher: StepLauncher | None = None  # its graphs hold the addresses of the weights and the pool
        self._profile: TorchProfile | None = None
        self._expert_counts: list[torch.Tensor] | None = None
        self._has_pool = False
        self.adapters = DeviceLoras(model, device, self._dtype)
        self.load_weights(reader)
        self.pool = TorchPool(options, device)
        self._collectives = Collectives(options.groups, device.torch)
        self._has_pool = True
        self._ensure_launcher()
        if device.is_gpu:
            self.warm_up()

    def warm_up(self) -> None:
        """So that compilation and out-of-memory errors happen at start-up."""
        for plan in warm_up_steps(self._model, self._options):
            self.launch(plan)

    def launch(self, plan: StepPlan, next_masks: Callable[[], Sequence[bytes]] = tuple) -> Callable[[], StepResult]:
        assert self._launcher is not None
        if self._profile:
            self._profile.count_step()
        try:
            return self._launcher.launch(plan, next_masks, self._expert_counts)
        except Exception:
            self.leave_groups()  # this rank can never resynchronize with its groups
            raise

    def leave_groups(self) -> None:
        """Any thread may call this."""
        if launcher := self._launcher:
            launcher.drop_graphs()  # NCCL waits for the graphs that use it
        self._collectives.close()

    def load_weights(self, reader: WeightReader) -> None:
        """Only Triton's kernels take packed weights. For the reference ops, they are dequantized."""
        packs, quantization = self._options.torch.uses_triton, self._options.quantization
        reader = quantizing(reader, quantization, rounds_inputs=not packs)
        used = weights_in(calls_of(self._model)) if packs else ()
        formats = {weight: reader.format_of(weight) for weight in used}
        if self._weights and self._weights.formats != formats:
            self.release_weights()
        is_int8 = quantization == "int8" and not packs
        weights = self._weights or DeviceWeights(self._model, self._device.torch, self._dtype, is_int8, formats)
        weights.load(reader)
        self._weights = weights
        self._ensure_launcher()

    def release_weights(self) -> None:
        self._weights = None
        self._drop_launcher()

    def release_pool(self) -> None:
        self.pool.release()
        self._has_pool = False
        self._drop_launcher()

    def restore_pool(self) -> None:
        self.pool.restore()
        self._has_pool = True
        self._ensure_launcher()

    def start_profile(self, options: ProfileOptions) -> None:
        self.stop_profile()
        self._profile = TorchProfile(options, self._device.is_gpu)

    def stop_profile(self) -> Profile:
        profile, self._profile = self._profile, None
        return profile.stop() if profile else Profile([])

    def start_counting_experts(self) -> None:
        self._expert_counts = []

    def stop_counting_experts(self) -> list[NDArray[np.int64]]:
        counts, self._expert_counts = self._expert_counts, None
        return [each.cpu().numpy() for each in counts or ()]

    def close(self) -> None:
        self.stop_profile()
        self.pool.close()
        self._weights = self._launcher = None

    def _ensure_launcher(self) -> None:
        if self._weights and self._has_pool and not self._launcher:
            parts = self._weights, self.pool, self.adapters, self._collectives
            self._launcher = StepLauncher(self._model, *parts, self._device, self._options)

    def _drop_launcher(self) -> None:
        self._launcher = None
        gc.collect()  # the launcher and its graphs form a reference cycle
        self._device.empty_cache()
