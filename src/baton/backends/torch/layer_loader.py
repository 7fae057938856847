"""Loads from the host tier, layer by layer, so that a forward pass starts while its later layers are still arriving."""

import ctypes
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from baton.backends.torch.device import Device, LazyEvent, StreamEvent
from baton.layout import PoolLayout, uses_state_pages
from baton.memory.pool_bytes import HostPage

# PyTorch rounds a pinned allocation up to a power of two, so records share slabs of such a size.
_RECORDS_PER_SLAB, _MOST_SLAB_BYTES = 16, 2**28
_ALIGNMENT_BYTES = 64


class _Load(NamedTuple):
    layers: dict[int, StreamEvent]
    pages: Sequence[HostPage]  # held until the device has read them


class PendingLoads(NamedTuple):
    """The loads that were under way when a step was launched, oldest first."""

    loads: list[_Load]

    def await_layer(self, layer: int) -> None:
        for load in self.loads:
            if layer in load.layers:
                load.layers[layer].block_stream()

    def await_all(self) -> None:
        for load in self.loads:
            for event in load.layers.values():
                event.block_stream()


class TensorLayerLoader:
    def __init__(self, pool: torch.Tensor, layout: PoolLayout, device: Device) -> None:
        self._pool = pool
        self._layout = layout
        self._device = device
        self._stream = device.new_stream()
        self._loads: deque[_Load] = deque()
        self._lock = threading.Lock()
        self._free_slots: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size

    def new_record(self, size_bytes: int) -> memoryview:
        if not (free := self._free_slots[size_bytes]):
            self._device.make_current()
            stride_bytes = size_bytes + -size_bytes % _ALIGNMENT_BYTES
            wanted_bytes = max(min(_RECORDS_PER_SLAB * stride_bytes, _MOST_SLAB_BYTES), stride_bytes)
            slab = self._device.pinned(1 << (wanted_bytes - 1).bit_length(), torch.uint8).numpy()
            free += [slab[start : start + size_bytes] for start in range(0, len(slab) - size_bytes + 1, stride_bytes)]
        slot = free.pop()
        weakref.finalize(record := slot[:], free.append, slot).atexit = False
        return record.data

    def start(self, pages: Sequence[HostPage]) -> None:
        self._device.make_current()
        with self._stream:
            load = _Load({layer: self._copy(*each) for layer, each in sorted(self._by_layer(pages).items())}, pages)
        with self._lock:
            self._loads.append(load)

    @property
    def is_loading(self) -> bool:
        return bool(self.pending().loads)

    def pending(self) -> PendingLoads:
        if self._loads:
            self._device.make_current()  # or an event would start a context on the first GPU
        with self._lock:
            while self._loads and all(event.is_complete for event in self._loads[0].layers.values()):
                self._loads.popleft()
            return PendingLoads(list(self._loads))

    def wait(self) -> None:
        for load in self.pending().loads:
            for event in load.layers.values():
                event.wait()

    def close(self) -> None:
        self.wait()
        self._pool = torch.empty(0)  # the host tier outlives the pool, and refers to this

    def _by_layer(self, pages: Sequence[HostPage]) -> dict[int, tuple[NDArray[np.int64], int]]:
        """Each layer's pieces, as [piece][source address, target address], and their size."""
        layout, state_start = self._layout.pages, self._layout.start_bytes(0, is_state=True)
        by_part: dict[tuple[bool, int, int], list[tuple[int, int]]] = defaultdict(list)
        for memory, offset_bytes in pages:
            is_state = offset_bytes >= state_start
            stride_bytes = layout.state_stride_bytes if is_state else layout.page_stride_bytes
            first_byte = (offset_bytes - state_start * is_state) % stride_bytes
            source = np.frombuffer(memory, np.uint8).ctypes.data
            by_part[is_state, first_byte, len(memory)].append((source, self._pool.data_ptr() + offset_bytes))
        pieces = {}
        for (is_state, first_byte, size_bytes), addresses in by_part.items():
            for layer, state in enumerate(layout.layers):
                skip_bytes = layout.offset_bytes(layer) - first_byte
                if uses_state_pages(state) == is_state and 0 <= skip_bytes < size_bytes:
                    pieces[layer] = np.array(addresses, np.int64) + skip_bytes, state.heads * layout.head_bytes(state)
        return pieces

    def _copy(self, addresses: NDArray[np.int64], size_bytes: int) -> StreamEvent:
        if not self._device.is_gpu:  # Triton's interpreter runs on one thread only
            return LazyEvent(partial(_copy_on_host, addresses, size_bytes))
        from baton.backends.torch.kernels.copying import copy_pieces

        copy_pieces(addresses, size_bytes, self._device)
        return self._stream.mark()


def _copy_on_host(addresses: NDArray[np.int64], size_bytes: int) -> None:
    for source, target in addresses.tolist():
        ctypes.memmove(target, source, size_bytes)
