"""How a model names its weights: a tensor of the checkpoint, and the rearrangements that the ops need of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

LARGEST_FLOAT16 = 65504
LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_INT8_BLOCK, _INT8_LEAST_TOP_LEVEL = 32, 119  # see csrc/kernels/int8.h


def largest_weight(is_float16: bool, is_int8: bool) -> float:
    """The largest magnitude that a backend is sure to keep finite. `is_float16` is for one that computes in it."""
    if is_int8:  # a block is summed, and then kept as floats or as levels with a float16 scale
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
    """It holds no values. The methods are NumPy's, put off until a backend reads it."""

    name: str
    stored_shape: Shape
    keeps_precision: bool = False  # int8 leaves it, and the inputs that it multiplies, alone
    steps: tuple[_Reshape | _Transpose | _Take | _Shift, ...] = ()

    def reshape(self, *shape: int) -> "Weight":
        known = -prod(shape)
        return self._then(_Reshape(tuple(prod(self.shape) // known if size == -1 else size for size in shape)))

    def transpose(self, *axes: int) -> "Weight":
        return self._then(_Transpose(axes))

    def take(self, indices: Sequence[int], axis: int = 0) -> "Weight":
        if indices == range(self.shape[axis]):  # so that a rank with the whole of a weight has that very weight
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

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """From the stored tensor to this weight. The result may be a view with any strides."""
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
        """Values that take memory only while they are held: in the stored dtype, or float32 if they are computed."""

    def digest(self) -> str:
        """Identifies the tensors read so far, whatever their order and their files."""
