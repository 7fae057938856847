"""Top-k and top-p by radix selection, which reads the logits eight times and writes nothing of their size.

A logit's key is an integer that is ordered as the logit is. Each pass fixes four more bits of the least key to keep: it
adds up what lies at or above each of 16 pivots. The sums are integers, so their order does not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.sampler import WEIGHT_UNITS

_PASSES, _PIVOTS = tl.constexpr(8), tl.constexpr(16)
_BLOCK, _PROGRAM_LOGITS = tl.constexpr(512), tl.constexpr(4096)
_WEIGHT_UNITS = tl.constexpr(WEIGHT_UNITS)


class RadixSelection:
    def by_count(self, logits: Tensor, top_k: Tensor) -> Tensor:
        return _least_kept(logits, None, None, top_k)

    def by_weight(self, logits: Tensor, peak: Tensor, scale: Tensor, top_p: Tensor) -> Tensor:
        return _least_kept(logits, peak.contiguous(), scale.contiguous(), top_p)


def _least_kept(logits: Tensor, peak: Tensor | None, scale: Tensor | None, wanted: Tensor) -> Tensor:
    (rows, size), wanted = logits.shape, wanted.contiguous()
    sums, least = logits.new_zeros((rows, _PASSES.value, _PIVOTS.value), dtype=torch.int64), logits.new_empty(rows, 1)
    for passes_done in range(_PASSES.value):
        _sum_above_pivots[rows, triton.cdiv(size, _PROGRAM_LOGITS.value)](
            logits, peak, scale, wanted, sums, passes_done, logits.stride(0), SIZE=size
        )
    _store_least[(rows,)](wanted, sums, least, IS_SHARE=peak is not None)
    return least


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to its key, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key_so_far(wanted: tl.tensor, sums: tl.tensor, passes_done: tl.tensor, IS_SHARE: tl.constexpr) -> tl.tensor:
    """The largest key, with zeros for its unknown bits, that has enough at or above it."""
    row, passes = tl.program_id(0), tl.arange(0, _PASSES)
    own = sums + row * (_PASSES * _PIVOTS)
    enough = tl.load(wanted + row)
    if IS_SHARE:
        enough *= tl.load(own).to(tl.float64)  # the first pivot has everything above it
    is_enough = tl.load(own + passes[:, None] * _PIVOTS + tl.arange(0, _PIVOTS)[None, :]) >= tl.maximum(enough, 1.0)
    digits = tl.where(passes < passes_done, tl.maximum(tl.sum(is_enough.to(tl.int64), 1) - 1, 0), 0)
    return tl.sum(digits << (28 - 4 * passes).to(tl.int64), 0) - 2**31


@triton.jit(do_not_specialize=["passes_done"])
def _sum_above_pivots(
    logits: tl.tensor, peak: tl.tensor, scale: tl.tensor, wanted: tl.tensor, sums: tl.tensor, passes_done: tl.tensor,
    logit_stride: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Without a peak and a scale, each logit weighs 1."""
    row, digits = tl.program_id(0).to(tl.int64), tl.arange(0, _PIVOTS)
    known = _key_so_far(wanted, sums, passes_done, peak is not None)
    pivots = (known + (digits.to(tl.int64) << (28 - 4 * passes_done))).to(tl.int32)
    above, first = tl.full([_PIVOTS], 0, tl.int64), tl.program_id(1) * _PROGRAM_LOGITS
    for start in range(first, tl.minimum(first + _PROGRAM_LOGITS, SIZE), _BLOCK):
        ids = start + tl.arange(0, _BLOCK)
        values = tl.load(logits + row * logit_stride + ids, ids < SIZE, -float("inf"))
        if peak is None:
            weights = (ids < SIZE).to(tl.int64)
        else:
            shares = tl.exp((values - tl.load(peak + row)) * tl.load(scale + row))
            weights = (tl.where(shares == shares, shares, 0.0) * _WEIGHT_UNITS).to(tl.int64)
        keys = _flip(values.to(tl.int32, bitcast=True))
        above += tl.sum(tl.where(keys[None, :] >= pivots[:, None], weights[None, :], 0), 1)
    tl.atomic_add(sums + (row * _PASSES + passes_done) * _PIVOTS + digits, above, sem="relaxed")


@triton.jit
def _store_least(wanted: tl.tensor, sums: tl.tensor, least: tl.tensor, IS_SHARE: tl.constexpr) -> None:
    key = _key_so_far(wanted, sums, _PASSES, IS_SHARE).to(tl.int32)
    tl.store(least + tl.program_id(0), _flip(key).to(tl.float32, bitcast=True))
