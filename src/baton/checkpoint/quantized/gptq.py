"""GPTQ and AWQ. Both store a matrix as [inputs][outputs], with codes and zero points packed into 32-bit words."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.quantized.module import (
    GroupedTensor,
    ScaleGroup,
    StoredModule,
    as_levels,
    integer_format,
    unpack_bits,
    words_for,
)
from baton.checkpoint.stored import PLAIN_DTYPES
from baton.checkpoint.tensors import Arrays, Rows, Tensor, TransposedTensor
from baton.models.config import HFConfig

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight outputs, among a word's 4-bit fields


@dataclass(frozen=True)
class PackedMethod:
    name: str
    bits: int
    group_size: int  # or -1 for a whole row
    is_reordered: bool = False
    are_zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus 1

    @classmethod
    def read_gptq(cls, settings: HFConfig) -> "PackedMethod":
        settings.refuse("is_marlin_format")
        if any(own and not pattern.startswith("-:") for pattern, own in settings.section("dynamic").values.items()):
            raise settings.unsupported("dynamic", settings.values["dynamic"], "one setting for all quantized modules")
        settings.choice("pack_dtype", "int32")
        version = settings.with_aliases(format="checkpoint_format").choice("format", "gptq", "gptq_v2")
        bits, is_reordered = settings.choice("bits", 4, 2, 3, 8), settings.flag("desc_act", False)
        return cls("GPTQ", bits, settings.count("group_size", 128, least=-1), is_reordered, version == "gptq")

    @classmethod
    def read_awq(cls, settings: HFConfig) -> "PackedMethod":
        settings.with_aliases(format="version").choice("format", "gemm", "GEMM")
        settings.choice("zero_point", True)
        return cls("AWQ", settings.choice("bits", 4), settings.count("group_size", 128, least=-1))

    def find(self, module: StoredModule) -> Tensor | None:
        if module.get("qweight") is None:
            return None
        stored_shape, is_transposed = module.weight.stored_shape, module.weight.is_transposed
        outputs, inputs = stored_shape[::-1] if is_transposed else stored_shape
        group = ScaleGroup(1, self.group_size if self.group_size > 0 else inputs)
        groups, output_words = group.grid((outputs, inputs))[1], words_for(outputs, self.bits)
        packed_shape = (inputs, output_words) if self.name == "AWQ" else (words_for(inputs, self.bits), outputs)
        parts = {
            ".qweight": module.find("qweight", packed_shape, ["I32"]),
            ".qzeros": module.find("qzeros", (groups, output_words), ["I32"]),
            ".scales": module.find("scales", (groups, outputs), PLAIN_DTYPES),
        }
        if self.is_reordered or module.get("g_idx"):
            parts[".g_idx"] = module.find("g_idx", (inputs,), ["I32"])
        scale = group.factor((outputs, inputs), parts[".scales"])
        weight_format = integer_format(self.name, self.bits, scale, has_zeros=True, is_reordered=self.is_reordered)
        kind = _AwqTensor if self.name == "AWQ" else _GptqTensor
        tensor = kind(parts, (outputs, inputs), weight_format, group, self)
        return TransposedTensor(tensor) if is_transposed else tensor


@dataclass(frozen=True)
class _GptqTensor(GroupedTensor):
    method: PackedMethod

    def _codes(self, arrays: Arrays, rows: Rows) -> NDArray[np.uint8]:
        bits = self.method.bits
        return as_levels(unpack_bits(arrays[".qweight"].take(rows, axis=1).T, bits, self.shape[1]), bits)

    def _by_group(self, arrays: Arrays, rows: Rows) -> list[NDArray[Any]]:
        words, bits, missing = arrays[".qzeros"], self.method.bits, int(self.method.are_zeros_less_one)
        if 32 % bits == 0:  # the ones were taken from whole words, so a zero point of 0 borrowed from its neighbour
            words, missing = words + np.uint32(missing * (2**32 - 1) // (2**bits - 1)), 0
        zeros = (unpack_bits(words, bits, self.shape[0])[:, rows].T + np.uint8(missing)) & np.uint8(2**bits - 1)
        return [arrays[".scales"][:, rows].T, as_levels(zeros, bits)]


@dataclass(frozen=True)
class _AwqTensor(GroupedTensor):
    method: PackedMethod

    def _codes(self, arrays: Arrays, rows: Rows) -> NDArray[np.uint8]:
        return _awq_outputs(arrays[".qweight"], rows)

    def _by_group(self, arrays: Arrays, rows: Rows) -> list[NDArray[Any]]:
        return [arrays[".scales"][:, rows].T, _awq_outputs(arrays[".qzeros"], rows)]


def _awq_outputs(words: NDArray[Any], outputs: Rows) -> NDArray[np.uint8]:
    """The 4-bit numbers of some outputs, a row for each."""
    places = outputs // 8 * 8 + _AWQ_PLACES[outputs % 8]
    first, end = places.min() // 2, places.max() // 2 + 1
    pairs = np.ascontiguousarray(words.view(np.uint8)[:, first:end].T)[places // 2 - first]
    pairs[places % 2 == 1] >>= 4
    return np.asarray(pairs & 15, np.uint8)
