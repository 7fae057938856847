"""A checkpoint's tensors as the model names them. Each knows how to get its values from what a file stores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.finite import check_magnitude, largest_magnitude
from baton.checkpoint.stored import StoredTensor
from baton.ops.formats import Format, QuantizedRows

Rows = NDArray[np.intp]
Arrays = Mapping[str, NDArray[Any]]

_VALUES_AT_ONCE = 2**20  # so that unpacking stays in the processor's cache


class Selection(NamedTuple):
    tensor: "QuantizedTensor"
    rows: Rows


class Tensor(ABC):
    parts: Mapping[str, StoredTensor]  # what is stored for it, keyed by a suffix for its name in the digest

    @abstractmethod
    def values(self) -> NDArray[Any]:
        """In the stored dtype, or in float32 if they are computed."""

    def select(self, outputs: Rows, is_transposed: bool) -> Selection | None:
        """Where these outputs are stored, if they are rows of one quantized matrix."""
        return None

    def bound(self, magnitudes: Mapping[str, float]) -> float:
        """How large a value may be, as far as the largest magnitude of each part tells."""
        return max(magnitudes.values(), default=0)

    @property
    def integer_formats(self) -> tuple[Format, ...]:
        return ()


class DenseTensor(Tensor):
    def __init__(self, stored: StoredTensor) -> None:
        self.parts = {"": stored}

    def values(self) -> NDArray[Any]:
        values = self.parts[""].map()
        return values.astype(np.float32) if values.dtype == np.float64 else values  # no backend computes in float64


@dataclass(frozen=True)
class QuantizedTensor(Tensor):
    parts: Mapping[str, StoredTensor]
    shape: tuple[int, int]  # outputs, inputs
    format: Format

    @abstractmethod
    def _unpack(self, arrays: Arrays, rows: Rows) -> QuantizedRows: ...

    def input_order(self) -> NDArray[np.intp]:
        return np.arange(self.shape[1])

    def unpack(self, rows: Rows) -> Iterator[QuantizedRows]:
        arrays, step = {key: part.map() for key, part in self.parts.items()}, _VALUES_AT_ONCE // self.shape[1] + 1
        for first in range(0, len(rows), step):
            unpacked = self._unpack(arrays, rows[first : first + step])
            for numbers in unpacked.factors:
                if numbers.dtype != np.int8:
                    check_magnitude(next(iter(self.parts.values())).name, largest_magnitude(numbers), math.inf)
            yield unpacked

    def values(self) -> NDArray[np.float32]:
        values, first = np.empty(self.shape, np.float32), 0
        columns = self.input_order() if self.format.is_reordered else slice(None)
        for unpacked in self.unpack(np.arange(self.shape[0])):
            with np.errstate(over="ignore", invalid="ignore"):  # the reader refuses what is not finite
                values[first : first + len(unpacked.codes), columns] = unpacked.values()
            first += len(unpacked.codes)
        return values

    def select(self, outputs: Rows, is_transposed: bool) -> Selection | None:
        return Selection(self, outputs) if self.format.has_kernel and not is_transposed else None

    def bound(self, magnitudes: Mapping[str, float]) -> float:
        return math.prod(magnitudes.values())

    @property
    def integer_formats(self) -> tuple[Format, ...]:
        return (self.format,) * self.format.is_integer


class ComputedTensor(Tensor):
    """A function of other tensors' values."""

    def __init__(self, compute: Callable[..., NDArray[Any]], *pieces: Tensor) -> None:
        self._compute, self._pieces = compute, pieces
        self.parts = {f"#{index}{key}": part for index, each in enumerate(pieces) for key, part in each.parts.items()}

    def values(self) -> NDArray[Any]:
        return self._compute(*(piece.values() for piece in self._pieces))

    @property
    def integer_formats(self) -> tuple[Format, ...]:
        return tuple(each for piece in self._pieces for each in piece.integer_formats)


class TransposedTensor(ComputedTensor):
    def __init__(self, stored: Tensor) -> None:
        super().__init__(np.transpose, stored)

    def select(self, outputs: Rows, is_transposed: bool) -> Selection | None:
        return self._pieces[0].select(outputs, not is_transposed)


class PermutedTensor(ComputedTensor):
    """The rows of some tensors, end to end, in another order. They stay quantized, since no row is cut."""

    def __init__(self, order: Rows, *pieces: tuple[Tensor, int]) -> None:
        """`pieces` has each tensor and its number of rows."""
        super().__init__(lambda *values: np.concatenate(values)[order], *(tensor for tensor, _ in pieces))
        self._order, self._starts = order, np.cumsum([0, *(rows for _, rows in pieces)])

    def select(self, outputs: Rows, is_transposed: bool) -> Selection | None:
        if is_transposed:
            return None
        rows = self._order[outputs]
        index = int(np.searchsorted(self._starts, rows.min(), side="right")) - 1
        is_in_one = rows.max() < self._starts[index + 1]
        return self._pieces[index].select(rows - self._starts[index], is_transposed) if is_in_one else None
