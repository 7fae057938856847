"""What the methods share: finding one projection's stored tensors, and turning groups' scales into factors."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.stored import FP8_DTYPE, StoredTensor
from baton.checkpoint.tensors import Arrays, QuantizedTensor, Rows, Tensor
from baton.errors import SetupError
from baton.models.config import RESTORE
from baton.ops.formats import BLOCK_DEPTH, FACTOR_DTYPES, Codes, Factor, FactorType, Format, QuantizedRows
from baton.ops.weights import Shape, Weight

WHOLE_AXIS = 2**31  # a scale group's size along an axis that it covers

_SCALE_TYPES: dict[str, FactorType] = {"F16": "float16", "BF16": "bfloat16", FP8_DTYPE: "e4m3", "U8": "e8m0"}


class StoredModule(NamedTuple):
    """The stored tensors that may belong to one weight, by the last part of their names."""

    folder: Path
    stored: Mapping[str, StoredTensor]
    weight: Weight

    def get(self, leaf: str) -> StoredTensor | None:
        return self.stored.get(self._name(leaf))

    def find(self, leaf: str, shape: Shape | None, dtypes: Collection[str]) -> StoredTensor:
        """Checks from the headers alone that the tensor is there as the config describes it."""
        if (tensor := self.get(leaf)) is None:
            raise SetupError(
                f"The weights in {self.folder} lack the tensor {self._name(leaf)}. "
                "Check that config.json belongs to them, or download the model again."
            )
        if tensor.dtype not in dtypes:
            raise SetupError(
                f"In {tensor.path}, {tensor.name} has the dtype {tensor.dtype}, and not {' or '.join(dtypes)}. "
                "Use the config.json that belongs to these weights, with its quantization_config."
            )
        if shape is not None and tensor.shape != shape:
            raise SetupError(
                f"In {tensor.path}, {tensor.name} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that belongs to these weights."
            )
        return tensor

    def _name(self, leaf: str) -> str:
        return f"{self.weight.name.rpartition('.')[0]}.{leaf}"


class Method(Protocol):
    def find(self, module: StoredModule) -> Tensor | None:
        """The matrix, or None if this one was left unquantized."""


class ScaleGroup(NamedTuple):
    """The weights that share a scale. Groups at a matrix's edges may be smaller."""

    rows: int
    columns: int

    def grid(self, shape: Shape) -> tuple[int, int]:
        return -(-shape[0] // self.rows), -(-shape[1] // self.columns)

    def factor(self, shape: Shape, scales: StoredTensor) -> Factor:
        span = BLOCK_DEPTH if self.columns >= shape[1] else math.gcd(self.columns, BLOCK_DEPTH)
        return Factor("scale", _SCALE_TYPES.get(scales.dtype, "float32"), span)


@dataclass(frozen=True)
class GroupedTensor(QuantizedTensor):
    """Has a scale, and perhaps a zero point, for each group."""

    group: ScaleGroup

    @abstractmethod
    def _codes(self, arrays: Arrays, rows: Rows) -> NDArray[np.uint8]: ...

    @abstractmethod
    def _by_group(self, arrays: Arrays, rows: Rows) -> list[NDArray[Any]]:
        """Each of the format's factors, as [row][group]."""

    def input_order(self) -> NDArray[np.intp]:
        inputs = np.arange(self.shape[1])
        if (stored := self.parts.get(".g_idx")) is None or (groups := stored.map().view("<i4")).max() < 0:
            return inputs
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order if self.format.is_reordered else inputs], inputs // self.group.columns):
            raise SetupError(f"In {stored.path}, {stored.name} does not fit group_size and desc_act. {RESTORE}")
        return order

    def _unpack(self, arrays: Arrays, rows: Rows) -> QuantizedRows:
        codes, order, factors = self._codes(arrays, rows), self.input_order(), []
        for factor, numbers in zip(self.format.factors, self._by_group(arrays, rows), strict=True):
            groups = np.arange(0, self.shape[1], factor.span) // self.group.columns
            spread = numbers.take(groups, axis=1, mode="clip")
            dtype = FACTOR_DTYPES[factor.type]
            factors.append(spread.view(dtype) if spread.dtype == np.uint8 else spread.astype(dtype, copy=False))
        return QuantizedRows(self.format, codes.take(order, axis=1) if self.format.is_reordered else codes, factors)


def integer_format(name: str, bits: int, scale: Factor, *, has_zeros: bool, is_reordered: bool = False) -> Format:
    """For unsigned codes as `as_levels` leaves them. Without zero points, the middle code stands for 0."""
    codes: Codes = "uint4" if bits <= 4 else "uint5" if bits == 5 else "uint6" if bits == 6 else "int8"
    if has_zeros:
        return Format(name, codes, (scale, Factor("zero", "int8", scale.span)), zero=1, is_reordered=is_reordered)
    return Format(name, codes, (scale,), zero=0 if bits == 8 else 2 ** (bits - 1), is_reordered=is_reordered)


def as_levels(unsigned: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """A level is a signed byte, so 8-bit codes and their zero points both lose 128."""
    return unsigned ^ np.uint8(128) if bits == 8 else unsigned


def unpack_bits(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """Each row's first `count` numbers, from a little-endian stream of bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed[:, :count]
    if bits == 4:
        pairs = packed.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    each_bit = np.unpackbits(packed, axis=1, count=count * bits, bitorder="little").reshape(len(packed), count, bits)
    return np.packbits(each_bit, axis=2, bitorder="little")[:, :, 0]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)
