"""Reference int8 quantisation of weights and activations, emulated in floats. See csrc/kernels/int8.h."""

import torch
from torch import Tensor
from torch.nn import functional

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
