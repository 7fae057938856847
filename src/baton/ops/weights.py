"""How a model names its weights: a tensor of the checkpoint, and the rearrangements that the ops need of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.ops.formats import Format, QuantizedRows

Shape = tuple[int, ...]

LARGEST_FLOAT16 = 65504
LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_INT8_BLOCK, _INT8_LEAST_TOP_LEVEL = 32, 119  # see csrc/kernels/int8.h


def largest_weight(is_float16: bool, is_quantized: bool) -> float:
    """The largest weight magnitude that stays finite in a backend. `is_float16` means that it computes in float16."""
    if is_quantized:  # int8's Hadamard transform sums a block, which is then kept as floats or with a float16 scale
        return LARGEST_FLOAT16 * (1 if is_float16 else _INT8_LEAST_TOP_LEVEL) / _INT8_BLOCK
    return LARGEST_FLOAT16 if is_float16 else LARGEST_BFLOAT16


@dataclass(frozen=True)
class _Reshape:
    shape: Shape


@dataclass(frozen=True)
class _Transpose:
    axes: tuple[int, ...]


@dataclass(frozen=True)
class _Take:
    axis: int
    indices: range | tuple[int, ...]


@dataclass(frozen=True)
class _Shift:
    amount: float


@dataclass(frozen=True)
class Weight:
    """A lazy reference to a checkpoint tensor. Its NumPy-like methods are applied when a backend reads it."""

    name: str
    stored_shape: Shape
    keeps_precision: bool = False  # this weight is kept at 16 bits, and the inputs that it multiplies as floats
    steps: tuple[_Reshape | _Transpose | _Take | _Shift, ...] = ()

    def reshape(self, *shape: int) -> "Weight":
        known = -prod(shape)
        return self._then(_Reshape(tuple(prod(self.shape) // known if size == -1 else size for size in shape)))

    def transpose(self, *axes: int) -> "Weight":
        return self._then(_Transpose(axes))

    def take(self, indices: Sequence[int], axis: int = 0) -> "Weight":
        if indices == range(self.shape[axis]):  # an unsharded weight stays equal to itself, which keeps tied ones tied
            return self
        return self._then(_Take(axis, indices if isinstance(indices, range) else tuple(indices)))

    def plus(self, amount: float) -> "Weight":
        return self._then(_Shift(amount))

    @cached_property
    def shape(self) -> Shape:
        shape = self.stored_shape
        for step in self.steps:
            match step:
                case _Reshape():
                    shape = step.shape
                case _Transpose():
                    shape = tuple(shape[axis] for axis in step.axes)
                case _Take():
                    shape = (*shape[: step.axis], len(step.indices), *shape[step.axis + 1 :])
        return shape

    @property
    def is_transposed(self) -> bool:
        """Whether the checkpoint has it as [inputs][outputs], as GPT-2's does."""
        return self.steps[:1] == (_Transpose((1, 0)),)

    @property
    def shift(self) -> float:
        return sum(step.amount for step in self.steps if isinstance(step, _Shift))

    def stored_outputs(self) -> NDArray[np.intp] | None:
        """For each row, its index among the stored matrix's outputs. None unless the steps keep every row whole."""
        if len(self.stored_shape) != 2:
            return None
        outputs, inputs = self.stored_shape[::-1] if self.is_transposed else self.stored_shape
        rows = np.arange(outputs)
        for step in self.steps[self.is_transposed :]:
            match step:
                case _Reshape((*leading, last)) if last == inputs:
                    rows = rows.reshape(leading)
                case _Take(axis, indices) if axis < rows.ndim:
                    rows = rows.take(indices, axis)
                case _:
                    return None
        return rows if rows.ndim == 1 else None

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """Applies the deferred steps to the stored tensor. The result may be a view with any strides."""
        for step in self.steps:
            match step:
                case _Reshape(shape):
                    values = values.reshape(shape)
                case _Transpose(axes):
                    values = values.transpose(axes)
                case _Take(axis, range() as run):
                    values = values[(*[slice(None)] * axis, slice(run.start, run.stop, run.step))]
                case _Take(axis, indices):
                    values = values.take(indices, axis)
                case _Shift(amount):
                    values = values.astype(np.float32) + np.float32(amount)
        return values

    def _then(self, step: _Reshape | _Transpose | _Take | _Shift) -> "Weight":
        return replace(self, steps=(*self.steps, step))


class Projection(NamedTuple):
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]


class WeightReader(Protocol):
    def read(self, weight: Weight) -> NDArray[Any]:
        """The values, in the stored dtype or in float32 if computed. They take memory only while they are held."""

    def format_of(self, weight: Weight) -> Format | None:
        """The format in which a matrix is to be kept, or None if it is plain floats."""

    def read_quantized(self, weight: Weight) -> Iterator[QuantizedRows]:
        """The rows of a matrix that has a format, a few at a time."""

    def input_order(self, weight: Weight) -> NDArray[np.intp]:
        """For a format that is reordered, the input that each column of the quantized rows multiplies."""

    def note(self, weight: Weight) -> None:
        """Hashes and validates the weight's tensor, as its first read would."""

    def digest(self) -> str:
        """The weights id: a hash of the tensors read so far, independent of their order and their files."""
