"""Reads block-scaled FP8 checkpoints, which are dequantised as they load."""

from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import float8_e4m3fn
from numpy.typing import NDArray

from baton.models.config import HFConfig

DTYPE = "F8_E4M3"
SCALES_SUFFIX = "_scale_inv"  # despite its name, dequantising multiplies by it

_VALUE_OF_BYTE = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)


class Block(NamedTuple):
    """The size of a scale block. Blocks at a matrix's edges may be smaller."""

    rows: int
    columns: int

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return -(-shape[0] // self.rows), -(-shape[1] // self.columns)


def read_block(config: HFConfig) -> Block | None:
    """The checkpoint's FP8 block size, or None if it is not quantised."""
    settings = config.section("quantization_config", "quantization_config.")
    if not settings.values:
        return None
    if (method := settings.text("quant_method", "unnamed")) != "fp8":
        raise config.unsupported(
            "quantization_config.quant_method", method, "bfloat16, float16, float32 or block-scaled fp8 weights"
        )
    settings.choice("fmt", "e4m3")
    settings.choice("expert_dtype", "fp8")
    if not settings.has("weight_block_size"):
        raise config.unsupported("quantization_config.weight_block_size", None, "a scale for each block")
    size = settings.integers("weight_block_size")
    if len(size) != 2 or min(size) < 1:
        raise settings.invalid("weight_block_size", "two positive integers")
    return Block(*size)


def dequantize(codes: NDArray[Any], scales: NDArray[Any], block: Block) -> NDArray[np.float32]:
    values = np.empty(codes.shape, np.float32)
    block_of_column = np.arange(codes.shape[1]) // block.columns
    for index, row_scales in enumerate(scales.astype(np.float32)):
        rows = slice(index * block.rows, (index + 1) * block.rows)
        np.multiply(_VALUE_OF_BYTE.take(codes[rows]), row_scales[block_of_column], out=values[rows])
    return values
