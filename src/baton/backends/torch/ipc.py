"""CUDA IPC, straight from the driver.

PyTorch's own sharing is private, counts references in files under /dev/shm that a killed worker leaves behind, and
has the receiver open whichever file the sender names.
"""

import ctypes
import os
import struct
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache

from baton.backends.pool import sealed_file

_HANDLE_BYTES = 64
_LAZY_ENABLE_PEER_ACCESS = 1
_IPC_RECORD = struct.Struct(f"<{_HANDLE_BYTES}sQQ")  # the IPC handle, the pool's offset in the allocation, and its size


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * _HANDLE_BYTES),)


_ARGUMENTS: dict[str, list[type]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuMemGetAddressRange_v2": [POINTER(c_uint64), POINTER(c_size_t), c_uint64],
    "cuIpcGetMemHandle": [POINTER(_Handle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _Handle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
}


def use_gpu(index: int) -> None:
    """The driver acts on the calling thread's context, and a new thread has none."""
    _call("cuCtxSetCurrent", _primary_context(index))


def export(gpu_index: int, address: int, size_bytes: int) -> int:
    """Returns a memfd holding the IPC handle, with which another process can open these bytes."""
    use_gpu(gpu_index)
    start, _ = _allocation_around(address)  # a handle names a whole allocation, which PyTorch subdivides
    handle = _Handle()
    _call("cuIpcGetMemHandle", byref(handle), start)
    descriptor = sealed_file(_IPC_RECORD.size)
    os.pwrite(descriptor, _IPC_RECORD.pack(bytes(handle), address - start, size_bytes), 0)
    return descriptor


class ImportedMemory:
    """GPU memory that another process exported. It stays allocated until closed, even if the exporter dies."""

    def __init__(self, gpu_index: int, descriptor: int) -> None:
        record = os.pread(descriptor, _IPC_RECORD.size + 1, 0)
        if len(record) != _IPC_RECORD.size:
            raise RuntimeError("what it sent is no CUDA IPC handle")
        handle, offset_bytes, size_bytes = _IPC_RECORD.unpack(record)
        self._gpu_index = gpu_index
        use_gpu(gpu_index)
        start = c_uint64()
        _call("cuIpcOpenMemHandle_v2", byref(start), _Handle.from_buffer_copy(handle), _LAZY_ENABLE_PEER_ACCESS)
        self._start = start.value
        self._address: int = start.value + offset_bytes
        self.size_bytes: int = size_bytes
        try:
            if self._address + size_bytes > sum(_allocation_around(self._start)):
                raise RuntimeError("its pool does not lie within the memory that it shared")
        except RuntimeError:
            self.close()
            raise

    def start_copy(self, offset_bytes: int, target_address: int, size_bytes: int, stream: int) -> None:
        """On a thread that has called `use_gpu`."""
        _call("cuMemcpyAsync", target_address, self._address + offset_bytes, size_bytes, stream)

    def close(self) -> None:
        use_gpu(self._gpu_index)
        _call("cuIpcCloseMemHandle", self._start)


def _allocation_around(address: int) -> tuple[int, int]:
    start, size_bytes = c_uint64(), c_size_t()
    _call("cuMemGetAddressRange_v2", byref(start), byref(size_bytes), address)
    return start.value, size_bytes.value


@cache
def _primary_context(index: int) -> c_void_p:
    """The context that PyTorch uses. PyTorch has already initialized the driver."""
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"the CUDA driver does not load: {error}") from None
    for name, arguments in _ARGUMENTS.items():
        getattr(driver, name).argtypes = arguments
    return driver


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        reason = c_char_p()
        _driver().cuGetErrorName(status, byref(reason))
        raise RuntimeError(f"{name} failed with {reason.value.decode() if reason.value else status}")
