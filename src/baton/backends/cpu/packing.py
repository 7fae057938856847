"""Packs weights into the GEMM kernels' panel layout, and chooses each one's format. See csrc/matrix.h."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from baton.backends.cpu import _native
from baton.backends.cpu.host_memory import HostMemory
from baton.backends.cpu.offsets import MatrixPlace
from baton.backends.runner import RunnerOptions
from baton.errors import SetupError
from baton.memory.allocation import Memory, can_share_huge_pages
from baton.ops.formats import BFLOAT16, FLOAT16, ROTATED_INT8, Format
from baton.ops.protocol import Projection, Weight
from baton.ops.weights import LARGEST_FLOAT16, WeightReader
from baton.runtime import numa

_SOURCE_DTYPES = {BFLOAT16: bfloat16, FLOAT16: np.float16, ROTATED_INT8: np.float32}  # of formats packed from floats
_ROWS_AT_ONCE = 256  # bounds the copy that a change of format makes
_CACHE_LINE_BYTES = 64
_MAX_PACKING_THREADS = 4  # each has a tensor mapped
_LOCK_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 10.0, 50e6  # how long to wait for a worker that packs the same weights
# Another build may pack differently. The files are hashed at import, because an upgrade may replace them later.
_PACKER_DIGESTS = [xxh3_128_hexdigest(Path(file).read_bytes()) for file in (__file__, _native.__file__)]


@cache
def native_format(weight_format: Format) -> _native.WeightFormat:
    factors = [(_native.FactorRole[role], _native.FactorType[kind], span) for role, kind, span in weight_format.factors]
    group = weight_format.group if factors else 0
    constants = weight_format.scale, weight_format.zero
    return _native.WeightFormat(_native.Codes[weight_format.codes], group, *constants, factors, weight_format.levels)


def integer_format(reader: WeightReader, weight: Weight) -> Format | None:
    """The weight's format, if its inputs must be rounded. Others record the same ops, so an update may swap them."""
    found = reader.format_of(weight)
    return found if found and found.is_integer else None


def packed_bytes(reader: WeightReader, weight: Weight) -> int:
    *rows, depth = weight.shape
    return math.prod(rows) * native_format(reader.format_of(weight) or FLOAT16).column_bytes(depth)


@dataclass(frozen=True)
class Matrix:
    """Weights that multiply the same input, fused into one packed matrix."""

    parts: tuple[Weight, ...]
    integer_format: Format | None = None  # of every part
    gated: bool = False  # the parts are gate and up, and each panel has a vector of either
    heads: int = 1  # the single part splits evenly into heads, each starting a new panel

    @property
    def depth(self) -> int:
        return self.parts[0].shape[1]

    @property
    def outputs(self) -> int:
        return self.parts[0].shape[0] if self.gated else sum(part.shape[0] for part in self.parts)

    @property
    def input_form(self) -> _native.InputForm:
        return native_format(self.integer_format or FLOAT16).input_form

    @property
    def is_reordered(self) -> bool:
        return self.integer_format is not None and self.integer_format.is_reordered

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
class InputOrders:
    """The order in which each of these matrices takes its inputs."""

    weights: tuple[Weight, ...]


@dataclass(frozen=True)
class Bias:
    matrix: Matrix
    parts: tuple[Weight | None, ...]

    @classmethod
    def of(cls, matrix: Matrix, projections: Iterable[Projection]) -> "Bias":
        return cls(matrix, tuple(projection.bias for projection in projections))


@dataclass(frozen=True)
class Biases:
    """One for each expert."""

    each: tuple[Bias, ...]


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
        distinct = list(dict.fromkeys(matrices))
        with ThreadPoolExecutor(min(options.threads, _MAX_PACKING_THREADS)) as packers:
            self._formats = dict(zip(distinct, packers.map(self._choose_format, distinct), strict=True))
            *offsets_bytes, total_bytes = accumulate(map(self._size_bytes, distinct), initial=0)
            self.places = dict(zip(distinct, map(self._place, distinct, offsets_bytes), strict=True))

            def fill(memory: Memory) -> None:
                list(packers.map(partial(self._pack, memory), distinct))

            # Choosing formats has hashed every matrix, so the digest covers all that the arena is to hold.
            # Workers on other NUMA nodes keep their own copy, since a step reads all of it.
            contents = repr((reader.digest(), instruction_set, _PACKER_DIGESTS, self._formats, [*numa.cpus_by_node()]))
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

    def _choose_format(self, matrix: Matrix) -> Format:
        for part in matrix.parts:
            self._reader.note(part)
            if integer_format(self._reader, part) != matrix.integer_format:
                raise SetupError(f"{part.name} has another format than the one that the worker started with.")
        first, *others = map(self._reader.format_of, matrix.parts)
        if first and all(each == first for each in others):
            return first
        # Whole tensors decide the format, so that every rank's part gets the one that a single worker would.
        tensors = [self._reader.read(replace(part, steps=())) for part in matrix.parts]
        # float16 keeps three more bits of a float32 weight than bfloat16 does, if it has the range.
        is_wider = any(tensor.dtype != bfloat16 for tensor in tensors)
        return FLOAT16 if is_wider and all(map(_fits_float16, tensors)) else BFLOAT16

    def _size_bytes(self, matrix: Matrix) -> int:
        column_bytes = native_format(self._formats[matrix]).column_bytes(matrix.depth)
        size_bytes = matrix.panels(self._lanes) * 2 * self._lanes * column_bytes
        return size_bytes + -size_bytes % _CACHE_LINE_BYTES

    def _place(self, matrix: Matrix, offset_bytes: int) -> MatrixPlace:
        return MatrixPlace(offset_bytes, matrix.panels(self._lanes), matrix.depth, native_format(self._formats[matrix]))

    def _pack(self, memory: Memory, matrix: Matrix) -> None:
        for index, part in enumerate(matrix.parts):
            columns = matrix.columns(index, self._lanes)
            for arrays in self._sources(part, self._formats[matrix]):
                codes, *factors = (
                    np.require(each, None, ["ALIGNED", "C_CONTIGUOUS"]).view(np.uint8) for each in arrays
                )
                _native.pack(self._instruction_set, memory, self.places[matrix], codes, factors, columns[: len(codes)])
                columns = columns[len(codes) :]

    def _sources(self, weight: Weight, weight_format: Format) -> Iterator[list[NDArray[Any]]]:
        """The codes and factors of a few rows at a time."""
        if weight_format in _SOURCE_DTYPES:
            tensor = self._reader.read(weight)
            for first in range(0, len(tensor), _ROWS_AT_ONCE):
                yield [tensor[first : first + _ROWS_AT_ONCE].astype(_SOURCE_DTYPES[weight_format], copy=False)]
        else:
            yield from ([rows.codes, *rows.factors] for rows in self._reader.read_quantized(weight))


def _fits_float16(tensor: NDArray[Any]) -> bool:
    return tensor.dtype == np.float16 or max(float(tensor.max()), -float(tensor.min())) <= LARGEST_FLOAT16
