"""The compressed-tensors formats that LLM Compressor writes: packed integers, int8, FP8, MXFP4 and NVFP4.

A checkpoint's settings for activations and the KV cache are advice for other kernels, and do not change its weights.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.quantized.fp4 import fp4_tensor
from baton.checkpoint.quantized.fp8 import fp8_tensor, read_block
from baton.checkpoint.quantized.module import (
    WHOLE_AXIS,
    GroupedTensor,
    ScaleGroup,
    StoredModule,
    as_levels,
    integer_format,
    unpack_bits,
    words_for,
)
from baton.checkpoint.stored import FP8_DTYPE, PLAIN_DTYPES, StoredTensor
from baton.checkpoint.tensors import Arrays, Rows, Tensor
from baton.errors import SetupError
from baton.models.config import HFConfig

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)


class _Scheme(NamedTuple):
    """One of the config's groups of modules."""

    is_float: bool
    bits: int
    group: ScaleGroup
    is_symmetric: bool

    def describes(self, codes: StoredTensor, scales: StoredTensor, shape: tuple[int, int]) -> bool:
        outputs, inputs = shape
        if self.is_float:
            stored = ("U8", (outputs, inputs // 2)) if self.bits == 4 else (FP8_DTYPE, shape)
        else:
            stored = ("I8", shape) if codes.dtype == "I8" else ("I32", (outputs, words_for(inputs, self.bits)))
        grid = self.group.grid(shape)
        has_grid = scales.shape == grid or (grid == (1, 1) and scales.shape in ((), (1,)))
        return has_grid and (codes.dtype, codes.shape) == stored


@dataclass(frozen=True)
class CompressedTensorsMethod:
    schemes: tuple[_Scheme, ...]

    @classmethod
    def read(cls, settings: HFConfig) -> "CompressedTensorsMethod":
        settings.choice("format", *_FORMATS)
        settings.refuse("transform_config")
        settings.unrecorded.section("sparsity_config").choice("format", "dense")
        groups = settings.unrecorded.section("config_groups")
        weights = [groups.section(name).section("weights") for name in groups.values]
        return cls(tuple(_read_scheme(each) for each in weights if each.values))

    def find(self, module: StoredModule) -> Tensor | None:
        codes = module.get("weight_packed") or module.get("weight")
        if codes is None or codes.dtype in PLAIN_DTYPES:
            return None
        outputs, inputs = module.weight.stored_shape
        shape, scales = (outputs, inputs), module.find("weight_scale", None, [*PLAIN_DTYPES, FP8_DTYPE, "U8"])
        # The tensors tell which group a module is in, without matching its name and class as the package does.
        fitting = [each for each in self.schemes if each.describes(codes, scales, shape)]
        if not fitting:
            raise SetupError(
                f"In {codes.path}, {codes.name} is {codes.dtype} {list(codes.shape)} with scales {list(scales.shape)}, "
                "which fits none of the config_groups. Use the config.json that belongs to these weights."
            )
        scheme = fitting[0]
        if scheme.is_float:
            return fp4_tensor(module, codes, scales) if scheme.bits == 4 else fp8_tensor(codes, scales, scheme.group)
        parts, grid = {".codes": codes, ".scales": scales}, scheme.group.grid(shape)
        if module.get("weight_zero_point") or not any(each.is_symmetric for each in fitting):
            is_packed = (zeros := module.find("weight_zero_point", None, ["I32", "I8"])).dtype == "I32"
            zeros_shape = (words_for(outputs, scheme.bits), grid[1]) if is_packed else scales.shape
            parts[".zeros"] = module.find("weight_zero_point", zeros_shape, [zeros.dtype])
        if module.get("weight_g_idx"):
            parts[".g_idx"] = module.find("weight_g_idx", (inputs,), ["I32"])
        weight_format = integer_format(
            f"int{scheme.bits}",
            scheme.bits,
            scheme.group.factor(shape, scales),
            has_zeros=".zeros" in parts,
            is_reordered=".g_idx" in parts,
        )
        return _IntegerTensor(parts, shape, weight_format, scheme.group, scheme.bits)


def _read_scheme(weights: HFConfig) -> _Scheme:
    is_float = weights.choice("type", "int", "float") == "float"
    bits = weights.choice("num_bits", 8, 4) if is_float else weights.choice("num_bits", 8, 2, 3, 4, 5, 6, 7)
    is_symmetric = weights.choice("symmetric", True) if is_float else weights.flag("symmetric", True)
    match weights.choice("strategy", "tensor", "channel", "group", "tensor_group", "block"):
        case "tensor":
            group = ScaleGroup(WHOLE_AXIS, WHOLE_AXIS)
        case "channel":
            group = ScaleGroup(1, WHOLE_AXIS)
        case "block":
            group = read_block(weights, "block_structure")
        case _:
            group = ScaleGroup(1, weights.count("group_size"))
    if is_float and bits == 4:
        weights.choice("group_size", 16, 32)
    return _Scheme(is_float, bits, group, is_symmetric)


@dataclass(frozen=True)
class _IntegerTensor(GroupedTensor):
    bits: int

    def _codes(self, arrays: Arrays, rows: Rows) -> NDArray[np.uint8]:
        return self._levels(arrays[".codes"][rows], self.shape[1])

    def _by_group(self, arrays: Arrays, rows: Rows) -> list[NDArray[Any]]:
        grid, own = self.group.grid(self.shape), rows // self.group.rows
        factors = [arrays[".scales"].reshape(grid)[own]]
        if (zeros := arrays.get(".zeros")) is not None:
            factors.append(self._levels(zeros.reshape(-1, grid[1]).T, grid[0]).T[own])
        return factors

    def _levels(self, stored: NDArray[Any], count: int) -> NDArray[np.uint8]:
        """Packed numbers have half their range added. Those in bytes of their own are signed."""
        if stored.dtype == np.int8:
            return as_levels(stored.view(np.uint8) + np.uint8(2 ** (self.bits - 1)), self.bits)
        return as_levels(unpack_bits(stored, self.bits, count), self.bits)
