"""Reference int8 quantisation of weights, activations and KV. See csrc/kernels/int8.h and csrc/kernels/kv.h."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.layout import KEY_OUTLIERS

_BLOCK = 32
_WEIGHT_TOP_LEVELS = torch.arange(127, 119, -0.5)


def rounded_width(width: int) -> int:
    return width + -width % _BLOCK


def round_weights(weights: Tensor) -> Tensor:
    return _round(weights, _WEIGHT_TOP_LEVELS, torch.float16)


def round_inputs(x: Tensor) -> Tensor:
    return _round(x, _WEIGHT_TOP_LEVELS[:1], torch.float32) / _BLOCK


def restore(rounded_weights: Tensor, width: int) -> Tensor:
    return _hadamard(rounded_weights / _BLOCK).flatten(1)[:, :width]


def round_values(values: Tensor) -> tuple[Tensor, Tensor]:
    """The levels and the scales."""
    scales = _kv_scales(values.abs().amax(dim=-1, keepdim=True) / 127)
    return _kv_levels(values / scales, 127).to(torch.int8), scales


def round_keys(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The low bytes of the levels, the scales, and the outliers' dimensions and high bytes."""
    padded, top_level = functional.pad(keys, (0, KEY_OUTLIERS)), 127 * 256
    sizes, dimensions = padded.abs().nan_to_num(0).sort(descending=True, stable=True)
    scales = _kv_scales(torch.maximum(sizes[..., KEY_OUTLIERS, None] / 127, sizes[..., :1] / top_level))
    is_outlier, dimensions = sizes[..., :KEY_OUTLIERS] > 0, dimensions[..., :KEY_OUTLIERS]
    wide = _kv_levels(padded.gather(-1, dimensions) / scales, top_level)
    low = _kv_levels(padded / scales, 127).scatter(-1, dimensions, wide)[..., : keys.shape[-1]].to(torch.int8)
    outliers = torch.cat([dimensions * is_outlier, (wide + 128) >> 8], dim=-1)
    return low, scales, outliers.to(torch.uint8)


def key_levels(low_bytes: Tensor, outliers: Tensor) -> Tensor:
    dimensions, high_bytes = outliers.chunk(2, dim=-1)
    return low_bytes.float().scatter_add(-1, dimensions.long(), high_bytes.view(torch.int8) * 256.0)


def _kv_scales(scales: Tensor) -> Tensor:
    return scales.nan_to_num(0).clamp(2**-24, 65504).half()


def _kv_levels(scaled: Tensor, top_level: int) -> Tensor:
    return scaled.nan_to_num(-top_level).clamp(-top_level, top_level).round().long()


def rotate_blocks(x: Tensor) -> Tensor:
    """The orthonormal Hadamard transform of each whole block along the last axis."""
    whole, rest = torch.split(x, [x.shape[-1] // _BLOCK * _BLOCK, x.shape[-1] % _BLOCK], dim=-1)
    return torch.cat([_hadamard(whole.reshape(-1, _BLOCK)).view(whole.shape) * _BLOCK**-0.5, rest], dim=-1)


def _round(x: Tensor, top_levels: Tensor, scale_dtype: torch.dtype) -> Tensor:
    """Give each block's largest magnitude whichever of `top_levels` rounds the block best."""
    blocks = _hadamard(functional.pad(x, (0, -x.shape[1] % _BLOCK)))
    largest = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-20)

    def error(level: Tensor) -> Tensor:
        scaled = blocks * (level / largest)
        return ((scaled - scaled.round()).square() * 4096).round().sum(dim=2, keepdim=True) / level.square()

    best = top_levels[torch.stack([error(level) for level in top_levels]).argmin(dim=0)]
    return ((blocks * (best / largest)).round() * (largest * (1 / best)).to(scale_dtype)).flatten(1)


def _hadamard(x: Tensor) -> Tensor:
    """The Hadamard transform of each block, as [row][block][value]."""
    rows, width = x.shape
    for distance in (1, 2, 4, 8, 16):
        a, b = x.reshape(-1, 2, distance).unbind(1)
        x = torch.stack([a + b, a - b], dim=1)
    return x.view(rows, width // _BLOCK, _BLOCK)
