"""Copies scattered pieces in one launch. A GPU reads pinned host memory at its host address."""

import math

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from baton.backends.torch.device import Device

_BLOCK_WORDS = tl.constexpr(2048)
_MOST_PROGRAMS = 32  # enough to fill PCIe, which leaves the other multiprocessors to the steps
_WORDS = {2: tl.int16, 4: tl.int32, 8: tl.int64}


def copy_pieces(addresses: NDArray[np.int64], size_bytes: int, device: Device) -> None:
    """`addresses` is [piece][source, target]."""
    word_bytes = math.gcd(8, size_bytes, int(np.bitwise_or.reduce(addresses, axis=None)))
    _copy_pieces[(min(len(addresses), _MOST_PROGRAMS),)](
        device.upload(addresses), len(addresses), WORDS=size_bytes // word_bytes, WORD=_WORDS[word_bytes], num_warps=8
    )


@triton.jit(do_not_specialize=["count"])
def _copy_pieces(addresses: tl.tensor, count: tl.tensor, WORDS: tl.constexpr, WORD: tl.constexpr) -> None:
    for piece in range(tl.program_id(0), count, tl.num_programs(0)):
        source = tl.load(addresses + 2 * piece).to(tl.pointer_type(WORD))
        target = tl.load(addresses + 2 * piece + 1).to(tl.pointer_type(WORD))
        for first in range(0, WORDS, _BLOCK_WORDS):
            words = first + tl.arange(0, _BLOCK_WORDS)
            tl.store(target + words, tl.load(source + words, words < WORDS), words < WORDS)
