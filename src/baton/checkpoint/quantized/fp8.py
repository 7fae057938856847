"""FP8 with a scale for each block, as DeepSeek and Qwen publish it, or for each matrix, as Mistral does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.quantized.module import WHOLE_AXIS, GroupedTensor, ScaleGroup, StoredModule
from baton.checkpoint.stored import FP8_DTYPE, PLAIN_DTYPES, StoredTensor
from baton.checkpoint.tensors import Arrays, Rows, Tensor
from baton.models.config import HFConfig
from baton.ops.formats import Format

SCALES_SUFFIX = "_scale_inv"  # despite its name, dequantizing multiplies by it
_WHOLE = ScaleGroup(WHOLE_AXIS, WHOLE_AXIS)


@dataclass(frozen=True)
class Fp8Method:
    block: ScaleGroup

    @classmethod
    def read(cls, settings: HFConfig) -> "Fp8Method":
        settings.choice("fmt", "e4m3")
        settings.choice("expert_dtype", "fp8")
        return cls(read_block(settings, "weight_block_size") if settings.has("weight_block_size") else _WHOLE)

    def find(self, module: StoredModule) -> Tensor | None:
        if (codes := module.get("weight")) is None or codes.dtype != FP8_DTYPE:
            return None
        shape = module.weight.stored_shape
        module.find("weight", shape, [FP8_DTYPE])
        scales = module.find(
            "weight" + SCALES_SUFFIX, None if self.block == _WHOLE else self.block.grid(shape), PLAIN_DTYPES
        )
        if self.block == _WHOLE:
            module.find("weight" + SCALES_SUFFIX, (1,) * len(scales.shape), PLAIN_DTYPES)
            scales = scales._replace(shape=(1, 1))
        return fp8_tensor(codes, scales, self.block)


def read_block(settings: HFConfig, name: str) -> ScaleGroup:
    if len(size := settings.integers(name)) != 2 or min(size) < 1:
        raise settings.invalid(name, "two positive integers")
    return ScaleGroup(*size)


def fp8_tensor(codes: StoredTensor, scales: StoredTensor, block: ScaleGroup) -> Tensor:
    outputs, inputs = codes.shape
    weight_format = Format("FP8", "fp8", (block.factor(codes.shape, scales),))
    return _Fp8Tensor({"": codes, SCALES_SUFFIX: scales}, (outputs, inputs), weight_format, block)


class _Fp8Tensor(GroupedTensor):
    def _codes(self, arrays: Arrays, rows: Rows) -> NDArray[np.uint8]:
        return arrays[""].view(np.uint8)[rows]

    def _by_group(self, arrays: Arrays, rows: Rows) -> list[NDArray[Any]]:
        return [arrays[SCALES_SUFFIX].reshape(self.group.grid(self.shape))[rows // self.group.rows]]
