"""Decides where each weight goes in the arena, and in what format. csrc/matrix.h describes a panel."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from baton.backends.cpu import _native
from baton.backends.cpu.places import MatrixPlace
from baton.backends.memory import reserve
from baton.backends.ops import Weight
from baton.models.tensors import WeightReader

_WEIGHT_BYTES = 2
_LARGEST_FLOAT16 = 65504
_ROWS_AT_ONCE = 1024  # bounds the copy that a change of format makes
_MAX_PACKING_THREADS = 4  # each has a tensor mapped


@dataclass(frozen=True)
class Matrix:
    """Weights that multiply the same input, and so are packed as one."""

    parts: tuple[Weight, ...]
    gated: bool = False  # the parts are gate and up, and each panel has a vector of either

    @property
    def depth(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return self.parts[0].shape[0] if self.gated else sum(part.shape[0] for part in self.parts)

    def panels(self, lanes: int) -> int:
        return -(-self.outputs // (lanes if self.gated else 2 * lanes))

    def columns(self, part_index: int, lanes: int) -> NDArray[np.int32]:
        """The packed column for each row of a part."""
        rows = np.arange(self.parts[part_index].shape[0], dtype=np.int32)
        if self.gated:
            return rows + (rows // lanes + part_index) * lanes
        return rows + sum(part.shape[0] for part in self.parts[:part_index])


@dataclass(frozen=True)
class Bias:
    matrix: Matrix
    parts: tuple[Weight | None, ...]


class Arena:
    """All matrices in one piece of memory. A tied embedding and head are equal, and so are kept once."""

    def __init__(self, matrices: Iterable[Matrix], reader: WeightReader, instruction_set: str, threads: int) -> None:
        self._reader = reader
        self._instruction_set = instruction_set
        self._lanes = lanes = _native.instruction_sets()[instruction_set]
        distinct = list(dict.fromkeys(matrices))
        sizes_bytes = (matrix.panels(lanes) * 2 * lanes * matrix.depth * _WEIGHT_BYTES for matrix in distinct)
        *offsets_bytes, total_bytes = accumulate(sizes_bytes, initial=0)
        self.memory = reserve(total_bytes, "the weights")
        with ThreadPoolExecutor(min(threads, _MAX_PACKING_THREADS)) as packers:
            self.places = dict(zip(distinct, packers.map(self._pack, distinct, offsets_bytes), strict=True))

    def bias_values(self, bias: Bias) -> NDArray[np.float32]:
        """A value for each packed column, or none at all."""
        count = bias.matrix.panels(self._lanes) * 2 * self._lanes if any(bias.parts) else 0
        values = np.zeros(count, np.float32)
        for index, part in enumerate(bias.parts):
            if part is not None:
                values[bias.matrix.columns(index, self._lanes)] = self._reader.read(part)
        return values

    def _pack(self, matrix: Matrix, offset_bytes: int) -> MatrixPlace:
        tensors = [self._reader.read(part) for part in matrix.parts]
        # float16 keeps three more bits of a float32 weight than bfloat16 does, if it has the range.
        is_float16 = any(tensor.dtype != bfloat16 for tensor in tensors) and all(map(_fits_float16, tensors))
        place = MatrixPlace(offset_bytes, matrix.panels(self._lanes), matrix.depth, is_float16)
        for index, tensor in enumerate(tensors):
            columns = matrix.columns(index, self._lanes)
            for first in range(0, len(tensor), _ROWS_AT_ONCE):
                rows = slice(first, first + _ROWS_AT_ONCE)
                rounded = np.require(tensor[rows], np.float16 if is_float16 else bfloat16, ["ALIGNED"])
                _native.pack(self._instruction_set, self.memory, place, rounded.view(np.uint16), columns[rows])
        return place


def _fits_float16(tensor: NDArray[Any]) -> bool:
    return tensor.dtype == np.float16 or max(float(tensor.max()), -float(tensor.min())) <= _LARGEST_FLOAT16
