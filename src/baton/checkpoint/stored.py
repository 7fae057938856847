"""A tensor's bytes in a file, which are mapped only while they are needed."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray
from xxhash import xxh3_128

from baton.checkpoint.finite import CHUNK_BYTES, largest_magnitude
from baton.errors import SetupError
from baton.models.config import RESTORE

FP8_DTYPE = "F8_E4M3"
PLAIN_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
_FLOAT_DTYPES = {**PLAIN_DTYPES, FP8_DTYPE: np.dtype(float8_e4m3fn)}
_DTYPES = {**_FLOAT_DTYPES, "I32": np.dtype("<u4"), "I8": np.dtype(np.int8)}
_COMPARED_VALUES = 2**15


class StoredTensor(NamedTuple):
    name: str  # in the file
    path: Path
    offset_bytes: int
    size_bytes: int
    dtype: str  # as safetensors names it, or a GGUF type
    shape: tuple[int, ...]

    def map(self) -> NDArray[Any]:
        """The values. Any other type comes as bytes along the last axis."""
        lead_bytes = self.offset_bytes % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                length, offset = lead_bytes + self.size_bytes, self.offset_bytes - lead_bytes
                mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {self.name} from {self.path} ({error}). {RESTORE}") from error
        dtype = _DTYPES.get(self.dtype, np.dtype(np.uint8))
        values: NDArray[Any] = np.frombuffer(mapping, np.uint8, offset=lead_bytes).view(dtype)
        return values.reshape(*self.shape[:-1], -1)

    def rows(self, first: int, count: int) -> "StoredTensor":
        """A range of the first axis, which is a range of bytes."""
        row_bytes = self.size_bytes // self.shape[0]
        offset_bytes = self.offset_bytes + first * row_bytes
        return self._replace(offset_bytes=offset_bytes, size_bytes=count * row_bytes, shape=(count, *self.shape[1:]))

    def scan(self) -> tuple[str, float]:
        """A description with a hash of the bytes, and the largest magnitude of floats, from one pass over memory."""
        hasher, magnitudes = xxh3_128(), [0.0]
        for chunk in self._chunks(CHUNK_BYTES // _DTYPES.get(self.dtype, np.dtype(np.uint8)).itemsize):
            hasher.update(chunk.view(np.uint8).data)
            if self.dtype in _FLOAT_DTYPES:
                magnitudes.append(largest_magnitude(chunk))
        return f"{self.dtype} {self.shape} {hasher.hexdigest()}", float(np.max(magnitudes))

    def has_values_of(self, other: "StoredTensor") -> bool:
        if self.shape != other.shape or (
            self.dtype != other.dtype and {self.dtype, other.dtype} - _FLOAT_DTYPES.keys()
        ):
            return False

        def are_equal(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
            if ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes():  # which is much the faster test
                return True
            return self.dtype in _FLOAT_DTYPES and np.array_equal(ours.astype(np.float32), theirs.astype(np.float32))

        return all(map(are_equal, self._chunks(_COMPARED_VALUES), other._chunks(_COMPARED_VALUES)))

    def _chunks(self, length: int) -> Iterator[NDArray[Any]]:
        values = self.map().reshape(-1)
        return (values[start : start + length] for start in range(0, len(values), length))
