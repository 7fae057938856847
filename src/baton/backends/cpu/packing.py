"""Packs weights into the GEMM kernels' panel layout, and chooses each one's format. See csrc/matrix.h."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from baton.backends.cpu import _native
from baton.backends.cpu._native import WeightFormat
from baton.backends.cpu.host_memory import HostMemory
from baton.backends.cpu.offsets import MatrixPlace
from baton.backends.runner import RunnerOptions
from baton.memory.allocation import Memory, can_share_huge_pages
from baton.ops.protocol import Weight
from baton.ops.weights import LARGEST_FLOAT16, WeightReader

_SOURCE_DTYPES = {WeightFormat.bfloat16: bfloat16, WeightFormat.float16: np.float16, WeightFormat.int8: np.float32}
_ROWS_AT_ONCE = 256  # bounds the copy that a change of format makes
_MAX_PACKING_THREADS = 4  # each has a tensor mapped
_LOCK_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 10.0, 50e6  # how long to wait for a worker that packs the same weights
# Another build may pack differently. The files are hashed at import, because an upgrade may replace them later.
_PACKER_DIGESTS = [xxh3_128_hexdigest(Path(file).read_bytes()) for file in (__file__, _native.__file__)]


@dataclass(frozen=True)
class Matrix:
    """Weights that multiply the same input, fused into one packed matrix."""

    parts: tuple[Weight, ...]
    gated: bool = False  # the parts are gate and up, and each panel has a vector of either
    heads: int = 1  # the single part splits evenly into heads, each starting a new panel

    @property
    def depth(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return self.parts[0].shape[0] if self.gated else sum(part.shape[0] for part in self.parts)

    @property
    def keeps_precision(self) -> bool:
        return self.parts[0].keeps_precision

    def panels(self, lanes: int) -> int:
        return self.heads * -(-self.outputs // self.heads // (lanes if self.gated else 2 * lanes))

    def columns(self, part_index: int, lanes: int) -> NDArray[np.int32]:
        """The packed column for each row of a part."""
        rows = np.arange(self.parts[part_index].shape[0], dtype=np.int32)
        if self.gated:
            return rows + (rows // lanes + part_index) * lanes
        if self.heads > 1:
            head_rows, head_columns = self.outputs // self.heads, self.panels(lanes) // self.heads * 2 * lanes
            return rows // head_rows * head_columns + rows % head_rows
        return rows + sum(part.shape[0] for part in self.parts[:part_index])


@dataclass(frozen=True)
class Matrices:
    """One for each expert, all of one shape."""

    each: tuple[Matrix, ...]


@dataclass(frozen=True)
class Bias:
    matrix: Matrix
    parts: tuple[Weight | None, ...]


class WeightArena:
    """All matrices in one piece of memory, which workers with the same weights share.

    A tied embedding and head are equal, and so are kept once.
    """

    def __init__(
        self, matrices: Iterable[Matrix], reader: WeightReader, instruction_set: str, options: RunnerOptions
    ) -> None:
        self._reader = reader
        self._instruction_set = instruction_set
        self._lanes = _native.instruction_sets()[instruction_set]
        self._is_int8 = options.quantization == "int8"
        distinct = list(dict.fromkeys(matrices))
        *offsets_bytes, total_bytes = accumulate(map(self._size_bytes, distinct), initial=0)
        with ThreadPoolExecutor(min(options.threads, _MAX_PACKING_THREADS)) as packers:
            self.places = dict(zip(distinct, packers.map(self._place, distinct, offsets_bytes), strict=True))

            def fill(memory: Memory) -> None:
                list(packers.map(partial(self._pack, memory), distinct))

            # Placing has read every matrix, so the digest covers all that the arena is to hold.
            contents = repr((reader.digest(), instruction_set, _PACKER_DIGESTS, self.places))
            name = f"weights/{xxh3_128_hexdigest(contents.encode())}" if can_share_huge_pages() else None
            self.shared = HostMemory(name, total_bytes, fill, _LOCK_TIMEOUT_S + total_bytes / _SLOWEST_BYTES_PER_S)

    def bias_values(self, bias: Bias) -> NDArray[np.float32]:
        """A value for each packed column, or none at all."""
        count = bias.matrix.panels(self._lanes) * 2 * self._lanes if any(bias.parts) else 0
        values = np.zeros(count, np.float32)
        for index, part in enumerate(bias.parts):
            if part is not None:
                values[bias.matrix.columns(index, self._lanes)] = self._reader.read(part)
        return values

    def _is_rounded(self, matrix: Matrix) -> bool:
        return self._is_int8 and not matrix.keeps_precision

    def _size_bytes(self, matrix: Matrix) -> int:
        int8_bytes = -(-matrix.depth // _native.INT8_BLOCK) * _native.INT8_WEIGHT_BLOCK_BYTES
        column_bytes = int8_bytes if self._is_rounded(matrix) else 2 * matrix.depth
        return matrix.panels(self._lanes) * 2 * self._lanes * column_bytes

    def _place(self, matrix: Matrix, offset_bytes: int) -> MatrixPlace:
        # Whole tensors decide the format, so that every rank's part gets the one that a single worker would.
        tensors = [self._reader.read(replace(part, steps=())) for part in matrix.parts]
        if self._is_rounded(matrix):
            weight_format = WeightFormat.int8
        # float16 keeps three more bits of a float32 weight than bfloat16 does, if it has the range.
        elif any(tensor.dtype != bfloat16 for tensor in tensors) and all(map(_fits_float16, tensors)):
            weight_format = WeightFormat.float16
        else:
            weight_format = WeightFormat.bfloat16
        return MatrixPlace(offset_bytes, matrix.panels(self._lanes), matrix.depth, weight_format)

    def _pack(self, memory: Memory, matrix: Matrix) -> None:
        place = self.places[matrix]
        for index, part in enumerate(matrix.parts):
            tensor, columns = self._reader.read(part), matrix.columns(index, self._lanes)
            for first in range(0, len(tensor), _ROWS_AT_ONCE):
                rows = slice(first, first + _ROWS_AT_ONCE)
                source = np.require(tensor[rows], _SOURCE_DTYPES[place.format], ["ALIGNED", "C_CONTIGUOUS"])
                _native.pack(self._instruction_set, memory, place, source.view(np.uint8), columns[rows])


def _fits_float16(tensor: NDArray[Any]) -> bool:
    return tensor.dtype == np.float16 or max(float(tensor.max()), -float(tensor.min())) <= LARGEST_FLOAT16
