"""`--quantization`: gives a checkpoint's plain matrices a format as they are read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from baton.backends.cpu import _native
from baton.backends.runner import Quantization
from baton.errors import SetupError
from baton.ops.formats import BLOCK_DEPTH, ROTATED_INT8, Factor, Format, QuantizedRows
from baton.ops.weights import Weight, WeightReader

_GROUP = 32
_FACTORS = (Factor("scale", "bfloat16", BLOCK_DEPTH), Factor("scale", "int8", _GROUP), Factor("zero", "int8", _GROUP))
_INT4, _INT5 = Format("int4", "uint4", _FACTORS, zero=1 / 8), Format("int4", "uint5", _FACTORS, zero=1 / 4)
# Errors in these matter most, so they get a fifth bit.
_SENSITIVE = re.compile(r"\b(v_proj|down_proj|mlp\.c_proj|embed_tokens|wte|lm_head)\.")
_VALUES_AT_ONCE = 2**17


def quantizing(reader: WeightReader, quantization: Quantization | None) -> WeightReader:
    return _QuantizingReader(reader, quantization) if quantization else reader


@dataclass(frozen=True)
class _QuantizingReader:
    stored: WeightReader
    quantization: Quantization

    def read(self, weight: Weight) -> NDArray[Any]:
        """For int8 the values are as stored, since each backend rotates and rounds them itself."""
        if self.format_of(weight) in (None, ROTATED_INT8):
            return self.stored.read(weight)
        return np.concatenate([rows.values() for rows in self.read_quantized(weight)])

    def format_of(self, weight: Weight) -> Format | None:
        if (stored := self.stored.format_of(weight)) and stored.is_integer:
            raise SetupError(
                f"{weight.name} is stored as {stored.name}, and rounding it again would only lose accuracy. "
                "Leave out --quantization."
            )
        if len(weight.shape) != 2 or weight.keeps_precision:
            return None
        return ROTATED_INT8 if self.quantization == "int8" else _INT5 if _SENSITIVE.search(weight.name) else _INT4

    def read_quantized(self, weight: Weight) -> Iterator[QuantizedRows]:
        weight_format = _INT5 if _SENSITIVE.search(weight.name) else _INT4
        values, depth = self.stored.read(weight), weight.shape[1]
        for first in range(0, len(values), step := _VALUES_AT_ONCE // depth + 1):
            rows = np.require(values[first : first + step], np.float32, ["ALIGNED", "C_CONTIGUOUS"])
            codes = np.empty(rows.shape, np.uint8)
            scales = np.empty((len(rows), -(-depth // BLOCK_DEPTH)), np.uint16)
            steps, zeros = np.empty((2, len(rows), -(-depth // _GROUP)), np.int8)
            _native.round_rows(rows, 5 if weight_format == _INT5 else 4, codes, scales, steps, zeros)
            yield QuantizedRows(weight_format, codes, [scales.view(bfloat16), steps, zeros])

    def input_order(self, weight: Weight) -> NDArray[np.intp]:
        return np.arange(weight.shape[1])

    def note(self, weight: Weight) -> None:
        self.stored.note(weight)

    def digest(self) -> str:
        return self.stored.digest()
