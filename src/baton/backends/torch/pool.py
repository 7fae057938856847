"""The torch backend's KV pool: a tensor for the ops, and the same bytes for KV transfer and cache tiers."""

import logging
import os

import torch

from baton.backends.pool import PoolMemory
from baton.backends.runner import RunnerOptions
from baton.backends.torch import ipc
from baton.backends.torch.device import Device
from baton.backends.torch.layer_loader import TensorLayerLoader
from baton.backends.torch.pool_memory import TensorMemory
from baton.core.step import StepPlan
from baton.memory.pool_bytes import PoolBytes

logger = logging.getLogger(__name__)

_shared_tensors: list[torch.Tensor] = []  # CUDA forbids freeing memory that another process may have open


class TorchPool:
    """With Triton on the CPU, the pool acts as device memory, so that the GPU's copy path runs without a GPU."""

    @torch.inference_mode(False)  # other threads write to the tensor, outside that mode
    def __init__(self, options: RunnerOptions, device: Device) -> None:
        self._device = device
        self._host = None if device.is_gpu else PoolMemory(options)
        self.descriptor: int | None
        if self._host is None:
            self.tensor = torch.zeros(options.pool.size_bytes, dtype=torch.uint8, device=device.torch)
            torch.cuda.synchronize(device.torch)  # side streams do not wait for the zeros
            self.descriptor = share(self.tensor) if options.shares_pool else None
        else:
            self.tensor = torch.from_numpy(self._host.memory)
            self.descriptor = self._host.descriptor
        self.layer_loader = TensorLayerLoader(self.tensor, options.pool, device)
        self._uses_triton = options.torch.uses_triton
        self.memory: PoolBytes = self._host.memory.data if self._host and not self._uses_triton else self._as_device()

    def prepare_for(self, plan: StepPlan) -> None:
        if self._host is not None:
            self._host.prepare_for(plan)

    def release(self) -> None:
        """Not for a pool that is shared over CUDA IPC."""
        self.layer_loader.wait()
        if self._host is not None:
            self._host.release()
        else:
            self.tensor.untyped_storage().resize_(0)  # frees the storage even if views of it remain

    def restore(self) -> None:
        if self._host is None:
            self.tensor.untyped_storage().resize_(len(self.tensor))
            self.memory = self._as_device()

    def close(self) -> None:
        self.layer_loader.close()
        if self._host is not None:
            self._host.close()
        elif self.descriptor is not None:
            os.close(self.descriptor)
        self.tensor, self.memory, self.descriptor = torch.empty(0, dtype=torch.uint8), memoryview(b""), None

    def _as_device(self) -> TensorMemory:
        return TensorMemory(self.tensor, self._device, self.layer_loader if self._uses_triton else None)


def share(tensor: torch.Tensor) -> int | None:
    """Exports a GPU pool over CUDA IPC to workers on this host. The pool can never be freed afterwards."""
    try:
        descriptor = ipc.export(tensor.device.index, tensor.data_ptr(), len(tensor))
    except RuntimeError as error:
        logger.warning(
            "the KV pool cannot be sent over shm (%s); CUDA IPC needs PyTorch's usual allocator, so take "
            "expandable_segments and backend out of PYTORCH_CUDA_ALLOC_CONF",
            error,
        )
        return None
    _shared_tensors.append(tensor)
    return descriptor
