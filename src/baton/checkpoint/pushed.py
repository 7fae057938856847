"""Writes the tensors that a trainer sends as a safetensors file, one at a time."""

import math
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from baton.checkpoint.safetensors_files import HEADER_LENGTH_BYTES
from baton.checkpoint.stored import FP8_DTYPE
from baton.errors import RequestError

# NumPy's and PyTorch's dtype name -> the safetensors name, and the bytes per value.
DTYPES = {
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "float8_e4m3fn": (FP8_DTYPE, 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}


class TensorSpec(NamedTuple):
    name: str
    dtype: str  # one of `DTYPES`
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


def describe(name: str, dtype: str, shape: Iterable[int]) -> TensorSpec:
    if (dtype := dtype.removeprefix("torch.")) not in DTYPES:
        raise RequestError(f"{name} has the dtype {dtype}; send bfloat16, float16 or float32")
    return TensorSpec(name, dtype, tuple(shape))


def header_for(specs: Sequence[TensorSpec]) -> bytes:
    """The start of a safetensors file. The tensors' bytes follow it, in this order."""
    entries: dict[str, object] = {}
    end = 0
    for spec in specs:
        if spec.name in entries:
            raise RequestError(f"{spec.name} is given twice")
        start, end = end, end + spec.size_bytes
        entries[spec.name] = {"dtype": DTYPES[spec.dtype][0], "shape": spec.shape, "data_offsets": (start, end)}
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % HEADER_LENGTH_BYTES)
    return len(text).to_bytes(HEADER_LENGTH_BYTES, "little") + text


def write_tensors(file: IO[bytes], tensors: Sequence[tuple[str, Any]]) -> None:
    """Writes a safetensors file from NumPy arrays, or from PyTorch tensors on any device."""
    for name, values in tensors:
        if not (isinstance(values, np.ndarray) or hasattr(values, "detach")):
            raise RequestError(f"{name} is a {type(values).__name__}; give a PyTorch tensor or a NumPy array")
    file.write(header_for([describe(name, str(values.dtype), values.shape) for name, values in tensors]))
    for _, values in tensors:
        file.write(bytes_of(values))


def bytes_of(values: Any) -> memoryview:
    if isinstance(values, np.ndarray):
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    import torch

    return memoryview(values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
