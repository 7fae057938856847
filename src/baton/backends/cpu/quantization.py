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
_PLAIN_INT8 = Format("int8", "int8", (Factor("scale", "bfloat16", _GROUP),))
# Errors in these matter most, so they get a fifth bit.
_SENSITIVE = re.compile(r"\b(v_proj|down_proj|mlp\.c_proj|embed_tokens|wte|lm_head)\.")
_VALUES_AT_ONCE = 2**17


def quantizing(reader: WeightReader, quantization: Quantization | None, rounds_inputs: bool = True) -> WeightReader:
    """int8's rotation is for the sake of rounded inputs, so a backend that keeps them as floats gets plain int8."""
    return _QuantizingReader(reader, quantization, rounds_inputs) if quantization else reader


@dataclass(frozen=True)
class _QuantizingReader:
    stored: WeightReader
    quantization: Quantization
    rounds_inputs: bool

    def read(self, weight: Weight) -> NDArray[Any]:
        """Rotated int8 is read as stored, since each backend rotates and rounds it itself."""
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
        if self.quantization == "int8":
            return ROTATED_INT8 if self.rounds_inputs else _PLAIN_INT8
        return _int4_format(weight)

    def read_quantized(self, weight: Weight) -> Iterator[QuantizedRows]:
        weight_format = _int4_format(weight)
        values, depth = self.stored.read(weight), weight.shape[1]
        for first in range(0, len(values), step := _VALUES_AT_ONCE // depth + 1):
            rows = np.require(values[first : first + step], np.float32, ["ALIGNED", "C_CONTIGUOUS"])
            if self.quantization == "int8":
                yield _round_to_int8(rows)
                continue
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


def _int4_format(weight: Weight) -> Format:
    return _INT5 if _SENSITIVE.search(weight.name) else _INT4


def _round_to_int8(rows: NDArray[np.float32]) -> QuantizedRows:
    groups = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _GROUP))).reshape(len(rows), -1, _GROUP)
    scales = np.maximum(np.abs(groups).max(axis=2) / 127, np.finfo(np.float32).tiny).astype(bfloat16)
    levels = np.rint(groups / scales.astype(np.float32)[:, :, None]).clip(-127, 127).astype(np.int8)
    return QuantizedRows(_PLAIN_INT8, levels.reshape(len(rows), -1)[:, : rows.shape[1]].view(np.uint8), [scales])
