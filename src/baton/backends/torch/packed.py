"""Quantized matrices that stay packed on the device, in the one form of `baton.ops.formats`.

Codes of up to 4 bits lie two to a byte, low half first, and others take a byte. Factors keep their spans.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from baton.ops.formats import FactorType, Format, QuantizedRows

# The 8-bit floats are widened without loss, since sm_80 has no type for them.
_FACTOR_DTYPES: dict[FactorType, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float16,
    "e8m0": torch.bfloat16,
    "int8": torch.int8,
}


@dataclass(frozen=True)
class PackedMatrix:
    format: Format
    inputs: int
    codes: Tensor  # [...][row][byte]
    factors: tuple[Tensor, ...]  # [...][row][span]
    levels: Tensor | None  # of each code, if the format has a table
    input_order: Tensor | None  # the input that each column multiplies, if the format is reordered

    @classmethod
    def empty(cls, weight_format: Format, shape: tuple[int, ...], device: torch.device) -> Self:
        *rows, inputs = shape

        def allocate(per_item: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(*rows, -(-inputs // per_item), dtype=dtype, device=device)

        return cls(
            weight_format,
            inputs,
            allocate(weight_format.codes_per_byte, torch.uint8),
            tuple(allocate(factor.span, _FACTOR_DTYPES[factor.type]) for factor in weight_format.factors),
            torch.tensor(weight_format.levels, dtype=torch.float32).to(device) if weight_format.levels else None,
            torch.empty(inputs, dtype=torch.int32, device=device) if weight_format.is_reordered else None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    def __getitem__(self, index: int | slice) -> Self:
        return replace(self, codes=self.codes[index], factors=tuple(each[index] for each in self.factors))

    def fill(self, chunks: Iterable[QuantizedRows]) -> None:
        first = 0
        for _, codes, factors in chunks:
            if self.format.codes_per_byte == 2:
                codes = np.pad(codes, ((0, 0), (0, self.inputs % 2)))
                codes = codes[:, ::2] | codes[:, 1::2] << np.uint8(4)
            rows, first = self[first : first + len(codes)], first + len(codes)
            rows.codes.copy_(torch.from_numpy(np.array(codes, np.uint8, order="C")))
            for place, numbers in zip(rows.factors, factors, strict=True):
                place.copy_(torch.from_numpy(np.array(numbers[:, : place.shape[1]], np.float32, order="C")))


Matrix = Tensor | PackedMatrix
