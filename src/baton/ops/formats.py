"""Weight formats. Every quantized checkpoint unpacks to one form, with no loss, so a few kernels serve them all:

    weight = scale * (level - zero) - offset

A weight's code gives its level. The scale, zero and offset are each a product of factors, which neighbours along a row
share. K-quants, for example, have a small integer for each 32 weights, times a float16 for each 256.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from numpy.typing import NDArray

# The codes of a table index the format's levels. A small one's are at most 16, which makes its kernel faster.
Codes = Literal["bfloat16", "float16", "rotated_int8", "uint4", "uint5", "uint6", "int8", "table", "small_table", "fp8"]
FactorType = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0", "int8"]

BLOCK_DEPTH = 256  # the most weights that a factor may span
FACTOR_DTYPES: dict[FactorType, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype(bfloat16),
    "e4m3": np.dtype(float8_e4m3fn),
    "e8m0": np.dtype(float8_e8m0fnu),
    "int8": np.dtype(np.int8),
}
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of E2M1

_FP8_LEVELS: NDArray[np.float32] = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)


class Factor(NamedTuple):
    role: Literal["scale", "zero", "offset"]
    type: FactorType
    span: int  # the weights that share one number


@dataclass(frozen=True)
class Format:
    name: str = field(compare=False)
    codes: Codes
    factors: tuple[Factor, ...] = ()  # the first is a scale
    scale: float = 1.0  # multiplies the scale's factors
    zero: float = 0.0  # multiplies the zero's factors, or is the zero if there are none
    levels: tuple[int, ...] = ()
    is_reordered: bool = False  # GPTQ's act-order: groups are runs only once the inputs are in an order of their own

    @property
    def group(self) -> int:
        """How many weights a kernel sums before it applies their scale."""
        return min((16 if self.codes == "uint6" else 32, *(factor.span for factor in self.factors)))

    @property
    def codes_per_byte(self) -> int:
        """On a GPU."""
        return 2 if self.codes == "uint4" or 0 < len(self.levels) <= 16 else 1

    @property
    def device_bytes(self) -> float:
        """Of one weight on a GPU, where factors of 8-bit floats take 16 bits."""
        sizes = {"float32": 4, "int8": 1}
        return 1 / self.codes_per_byte + sum(sizes.get(factor.type, 2) / factor.span for factor in self.factors)

    @property
    def has_kernel(self) -> bool:
        return self.group == 32 or (self.group == 16 and self.codes in ("uint4", "uint6", "table", "small_table"))

    @property
    def is_integer(self) -> bool:
        """Whether the cpu backend rounds its inputs to int8 too."""
        return self.codes not in ("bfloat16", "float16", "fp8")


BFLOAT16, FLOAT16 = Format("bfloat16", "bfloat16"), Format("float16", "float16")
ROTATED_INT8 = Format("int8", "rotated_int8")  # see csrc/kernels/int8.h


def common_format(formats: Iterable[Format | None]) -> Format | None:
    """The format in which one GPU kernel can multiply by all these matrices, if they have one."""
    first, *others = set(formats)
    return None if others or (first and first.is_reordered) else first


class QuantizedRows(NamedTuple):
    format: Format
    codes: NDArray[np.uint8]  # [row][input]
    factors: Sequence[NDArray[Any]]  # [row][span] for each of the format's

    def values(self) -> NDArray[np.float32]:
        values = self._levels()
        if self.format.zero:
            values -= self._product("zero", self.format.zero)
        values *= self._product("scale", self.format.scale)
        if any(factor.role == "offset" for factor in self.format.factors):
            values -= self._product("offset", 1.0)
        return values

    def _levels(self) -> NDArray[np.float32]:
        if self.format.codes == "fp8":
            return _FP8_LEVELS.take(self.codes)
        if self.format.levels:
            return np.array(self.format.levels, np.float32).take(self.codes)
        return self.codes.view(np.int8).astype(np.float32)

    def _product(self, role: str, constant: float) -> NDArray[np.float32]:
        for_each_weight = (
            numbers.astype(np.float32).repeat(factor.span, axis=1)[:, : self.codes.shape[1]]
            for factor, numbers in zip(self.format.factors, self.factors, strict=True)
            if factor.role == role
        )
        return np.asarray(reduce(np.multiply, for_each_weight, np.array(constant, np.float32)))
