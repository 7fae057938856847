"""Copies to and from a device's KV pool. Each staging buffer and peer has a stream, so none waits behind a step."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from baton.backends.torch import ipc
from baton.backends.torch.device import Device, Stream
from baton.memory.allocation import map_file
from baton.memory.pool_bytes import LayerLoader, Move, PeerMemory, StagingBuffer, coalesce


class TensorMemory:
    """A flat tensor of bytes as `DeviceMemory`."""

    def __init__(self, tensor: torch.Tensor, device: Device, layer_loader: LayerLoader | None = None) -> None:
        self.layer_loader = layer_loader
        self._tensor = tensor
        self._device = device
        self.kind = tensor.device.type
        self.address = tensor.data_ptr()
        self.gpu_index = tensor.device.index if device.is_gpu else None

    def __len__(self) -> int:
        return len(self._tensor)

    def use_on_this_thread(self) -> None:
        if self.gpu_index is not None:
            ipc.use_gpu(self.gpu_index)

    def new_staging_buffer(self, size_bytes: int) -> StagingBuffer:
        self.use_on_this_thread()  # or pinning would start a context on the first GPU
        return _PinnedStagingBuffer(
            self._tensor, self._device.pinned(size_bytes, torch.uint8), self._device.new_stream()
        )

    def open_peer(self, descriptor: int) -> PeerMemory:
        stream = self._device.new_stream()
        if self.gpu_index is None:
            return _FilePeer(self._tensor, descriptor, stream)
        return _GpuPeer(self._tensor, ipc.ImportedMemory(self.gpu_index, descriptor), stream)


class _PinnedStagingBuffer:
    def __init__(self, pool: torch.Tensor, pinned: torch.Tensor, stream: Stream) -> None:
        self._pool = pool
        self._pinned = pinned
        self._stream = stream
        self.buffer: memoryview = pinned.numpy().data

    def download(self, moves: Sequence[Move]) -> None:
        self._copy(self._pool, self._pinned, moves)

    def upload(self, moves: Sequence[Move]) -> None:
        self._copy(self._pinned, self._pool, moves)

    def _copy(self, source: torch.Tensor, target: torch.Tensor, moves: Sequence[Move]) -> None:
        with _finishing(self._stream, self._pool):
            for start, target_start, size_bytes in coalesce(moves):
                target.narrow(0, target_start, size_bytes).copy_(source.narrow(0, start, size_bytes), non_blocking=True)


class _GpuPeer:
    def __init__(self, pool: torch.Tensor, imported: ipc.ImportedMemory, stream: Stream) -> None:
        self._pool = pool
        self._imported = imported
        self._stream = stream

    def __len__(self) -> int:
        return self._imported.size_bytes

    def pull(self, moves: Sequence[Move]) -> None:
        with _finishing(self._stream, self._pool):
            address, stream = self._pool.data_ptr(), torch.cuda.current_stream(self._pool.device).cuda_stream
            for start, target_start, size_bytes in coalesce(moves):
                self._imported.start_copy(start, address + target_start, size_bytes, stream)

    def close(self) -> None:
        self._imported.close()


class _FilePeer:
    """On the CPU, the pool's memory file stands in for an IPC handle."""

    def __init__(self, pool: torch.Tensor, descriptor: int, stream: Stream) -> None:
        self._pool = pool
        self._mapped = map_file(descriptor, os.fstat(descriptor).st_size, writable=False)
        self._stream = stream

    def __len__(self) -> int:
        return len(self._mapped)

    def pull(self, moves: Sequence[Move]) -> None:
        with _finishing(self._stream, self._pool):
            pool = self._pool.numpy()
            for start, target_start, size_bytes in coalesce(moves):
                pool[target_start : target_start + size_bytes] = self._mapped[start : start + size_bytes]

    def close(self) -> None:
        self._mapped = self._mapped[:0].copy()


@contextmanager
def _finishing(stream: Stream, pool: torch.Tensor) -> Iterator[None]:
    """Queue the block's copies on `stream`, and wait for them, even for those that came before an error."""
    if pool.is_cuda:
        ipc.use_gpu(pool.device.index)
    with stream:
        try:
            yield
        finally:
            stream.mark().wait()
