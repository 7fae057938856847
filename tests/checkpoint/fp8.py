"""Rounds a matrix to FP8 in blocks."""

from itertools import product

import torch

LARGEST_FP8 = 448


def quantize(matrix, block):
    """The codes, their scales, and the values that they stand for."""
    scales = torch.empty([-(-size // step) for size, step in zip(matrix.shape, block, strict=True)])
    codes, values = torch.empty(matrix.shape, dtype=torch.float8_e4m3fn), torch.empty(matrix.shape)
    for place in product(*map(range, scales.shape)):
        area = tuple(slice(index * step, (index + 1) * step) for index, step in zip(place, block, strict=True))
        scales[place] = matrix[area].float().abs().max() / LARGEST_FP8
        codes[area] = (matrix[area].float() / scales[place]).to(codes.dtype)
        values[area] = codes[area].float() * scales[place]
    return codes, scales, values
