"""GGUF's tensor types. Each quantized one has a layout of its block, a format, and a function from one to the other.

Such a function takes [block] records, and returns the codes and each of the format's factors, by block.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.backends.cpu import _native
from baton.checkpoint.stored import FP8_DTYPE
from baton.ops.formats import FP4_LEVELS, Factor, Format

Array = NDArray[Any]
Unpacked = tuple[Array, ...]


class TensorType(NamedTuple):
    name: str
    block: np.dtype[Any]
    block_values: int = 1
    format: Format | None = None
    unpack: Callable[[Array], Unpacked] | None = None


def _fields(packed: Array, bits: int, run: int) -> Array:
    """The `bits`-wide fields of [block][byte]: of each `run` of bytes, all lowest fields, then all next ones."""
    fields = np.empty((len(packed), packed.shape[1] * 8 // bits), np.uint8)
    _native.unpack_fields(packed, bits, run, fields)
    return fields


def _joined(low: Array, high: Array, low_bits: int = 4) -> Array:
    high *= 2**low_bits  # which NumPy does faster than a shift of bytes
    high |= low
    return high


def _signed(numbers: Array, middle: int) -> Array:
    return np.asarray(numbers.astype(np.int8) - np.int8(middle))


def _nibbles(blocks: Array) -> Unpacked:
    return _fields(blocks["codes"], 4, 16), blocks["scale"]


def _q4_1(blocks: Array) -> Unpacked:
    return *_nibbles(blocks), -blocks["least"]


def _q5_0(blocks: Array) -> Unpacked:
    fifth_bits = np.unpackbits(np.ascontiguousarray(blocks["high"]), bitorder="little").reshape(len(blocks), -1)
    return _joined(_fields(blocks["codes"], 4, 16), fifth_bits), blocks["scale"]


def _q5_1(blocks: Array) -> Unpacked:
    return *_q5_0(blocks), -blocks["least"]


def _q8_0(blocks: Array) -> Unpacked:
    return blocks["codes"], blocks["scale"]


def _q2_k(blocks: Array) -> Unpacked:
    steps = blocks["steps"]
    return _fields(blocks["codes"], 2, 32), blocks["scale"], steps & 15, blocks["offset"], steps >> 4


def _q3_k(blocks: Array) -> Unpacked:
    steps = _joined(_fields(blocks["steps"][:, :8], 4, 8), _fields(blocks["steps"][:, 8:], 2, 4))
    codes = _joined(_fields(blocks["codes"], 2, 32), _fields(blocks["high"], 1, 32), low_bits=2)
    return codes, blocks["scale"], _signed(steps, 32)


def _q4_k(blocks: Array) -> Unpacked:
    """Of three words, two have the first four groups' 6-bit scales and offsets. The other groups' fill what is left."""
    words = np.ascontiguousarray(blocks["steps"]).view("<u4")
    steps = np.empty((2, len(blocks), 2), "<u4")
    for index in range(2):
        steps[index, :, 0] = words[:, index] & 0x3F3F3F3F
        steps[index, :, 1] = (words[:, 2] >> 4 * index & 0x0F0F0F0F) | (words[:, index] >> 2 & 0x30303030)
    scales, offsets = steps.view(np.int8)
    return _fields(blocks["codes"], 4, 32), blocks["scale"], scales, blocks["offset"], offsets


def _q5_k(blocks: Array) -> Unpacked:
    low, *factors = _q4_k(blocks)
    return _joined(low, _fields(blocks["high"], 1, 32)), *factors


def _q6_k(blocks: Array) -> Unpacked:
    return _joined(_fields(blocks["codes"], 4, 64), _fields(blocks["high"], 2, 32)), blocks["scale"], blocks["steps"]


def _tq1_0(blocks: Array) -> Unpacked:
    """A byte is a fraction whose first digits in base 3 are codes."""

    def digits(packed: Array, count: int) -> Array:
        shifted = packed[:, None] * (3 ** np.arange(count, dtype=np.uint8))[:, None]
        return np.asarray(shifted.astype(np.uint16) * 3 >> 8, np.uint8).reshape(len(packed), -1)

    codes = blocks["codes"]
    return np.hstack([digits(codes[:, :32], 5), digits(codes[:, 32:48], 5), digits(codes[:, 48:], 4)]), blocks["scale"]


def _narrow(bits: int, run: int, blocks: Array) -> Unpacked:
    return _fields(blocks["codes"], bits, run), blocks["scale"]


def _nvfp4(blocks: Array) -> Unpacked:
    """Its scales have no sign, and their NaN stands for 0."""
    scales = blocks["scale"] & 0x7F
    return _fields(blocks["codes"], 4, 8), np.where(scales == 0x7F, np.uint8(0), scales)


def _iq4_xs(blocks: Array) -> Unpacked:
    steps = _joined(_fields(blocks["steps"], 4, 1), _fields(blocks["high"], 2, 1))
    return *_nibbles(blocks), _signed(steps, 32)


@cache
def _grid(name: str) -> Array:
    """The points that an IQ type's codes index, with each coordinate as an index of the type's magnitudes."""
    points = json.loads(Path(__file__).with_name("grids.json").read_text())[name].split()
    return (np.frombuffer("".join(points).encode(), np.uint8) - np.uint8(ord("0"))).reshape(len(points), -1)


def _on_grid(name: str, points: Array, signs: Array) -> Array:
    """Codes from 8 on are the negative levels. `signs` has a byte for each eight weights."""
    sign_bits = np.unpackbits(np.ascontiguousarray(signs, np.uint8), bitorder="little").reshape(len(points), -1)
    return _joined(_grid(name).take(points, axis=0).reshape(len(points), -1), sign_bits, low_bits=3)


def _with_parity(seven_signs: Array) -> Array:
    """The eighth sign makes the number of negative ones even."""
    signs = seven_signs.astype(np.uint8) & 127
    return np.asarray(signs | np.bitwise_count(signs) << 7)


def _xxs(name: str, points: Array, words: Array, scale: Array) -> Unpacked:
    """A word has the signs of 32 weights, and their scale."""
    signs = _with_parity(words[:, :, None] >> np.arange(0, 28, 7, dtype=np.uint32))
    return _on_grid(name, points, signs), scale, _odd(words >> 28)


def _odd(steps: Array) -> Array:
    return np.asarray(2 * steps + 1, np.int8)


def _iq2_xxs(blocks: Array) -> Unpacked:
    points = np.ascontiguousarray(blocks["words"][:, ::2]).view(np.uint8)
    return _xxs("IQ2_XXS", points, blocks["words"][:, 1::2], blocks["scale"])


def _iq3_xxs(blocks: Array) -> Unpacked:
    return _xxs("IQ3_XXS", blocks["codes"], blocks["words"], blocks["scale"])


def _iq2_xs(blocks: Array) -> Unpacked:
    codes = _on_grid("IQ2_XS", blocks["codes"] & 511, _with_parity(blocks["codes"] >> 9))
    return codes, blocks["scale"], _odd(_fields(blocks["steps"], 4, 1))


def _s(name: str, high_bits: int, blocks: Array) -> Unpacked:
    points = blocks["codes"] | _fields(blocks["high"], high_bits, 1).astype(np.uint16) << 8
    return _on_grid(name, points, blocks["signs"]), blocks["scale"], _odd(_fields(blocks["steps"], 4, 1))


def _triples(words: Array) -> Array:
    """The four lowest 3-bit fields of each word."""
    return np.asarray(words[:, :, None] >> np.arange(0, 12, 3, dtype=np.uint16) & 7).reshape(len(words), -1)


def _iq1_s(blocks: Array) -> Unpacked:
    words = blocks["words"]
    codes = _on_grid("IQ1", blocks["codes"] | _triples(words) << 8, (words >> 15).repeat(4, axis=1) * 255)
    return codes, blocks["scale"], _odd(words >> 12 & 7)


def _iq1_m(blocks: Array) -> Unpacked:
    high, words = _fields(blocks["high"], 4, 1).astype(np.uint16), blocks["words"]
    scale = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1).view(np.float16)
    return _on_grid("IQ1", blocks["codes"] | (high & 7) << 8, (high >> 3) * 255), scale, _odd(_triples(words))


def _plain(name: str, dtype: str) -> TensorType:
    return TensorType(name, np.dtype(dtype))


def _quantized(weight_format: Format, values: int, unpack: Callable[[Array], Unpacked], **layout: str) -> TensorType:
    return TensorType(weight_format.name, np.dtype(list(layout.items())), values, weight_format, unpack)


def _mirrored(*magnitudes: int) -> tuple[int, ...]:
    padded = (*magnitudes, *[0] * (8 - len(magnitudes)))
    return (*padded, *(-each for each in padded))


_SCALE_32, _OFFSET_32 = Factor("scale", "float16", 32), Factor("offset", "float16", 32)
_SCALE_256, _OFFSET_256 = Factor("scale", "float16", 256), Factor("offset", "float16", 256)
_STEPS_16, _STEPS_32 = ((_SCALE_256, Factor("scale", "int8", span)) for span in (16, 32))
_Q2_K_FACTORS = (*_STEPS_16, _OFFSET_256, Factor("offset", "int8", 16))
_Q4_K_FACTORS = (*_STEPS_32, _OFFSET_256, Factor("offset", "int8", 32))
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ2_LEVELS = _mirrored(8, 25, 43)
_IQ1_LEVELS = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)  # -1, 0 and 1 in eighths, moved up or down by one

# fmt: off
TYPES: dict[int, TensorType] = {
    0: _plain("F32", "f4"),
    1: _plain("F16", "f2"),
    28: _plain("F64", "f8"),
    30: _plain("BF16", "u2"),
    2: _quantized(Format("Q4_0", "uint4", (_SCALE_32,), zero=8), 32, _nibbles, scale="f2", codes="16u1"),
    3: _quantized(Format("Q4_1", "uint4", (_SCALE_32, _OFFSET_32)), 32, _q4_1, scale="f2", least="f2", codes="16u1"),
    6: _quantized(Format("Q5_0", "uint5", (_SCALE_32,), zero=16), 32, _q5_0, scale="f2", high="4u1", codes="16u1"),
    7: _quantized(Format("Q5_1", "uint5", (_SCALE_32, _OFFSET_32)), 32, _q5_1,
                  scale="f2", least="f2", high="4u1", codes="16u1"),
    8: _quantized(Format("Q8_0", "int8", (_SCALE_32,)), 32, _q8_0, scale="f2", codes="32u1"),
    10: _quantized(Format("Q2_K", "uint4", _Q2_K_FACTORS), 256, _q2_k,
                   steps="16u1", codes="64u1", scale="f2", offset="f2"),
    11: _quantized(Format("Q3_K", "uint4", _STEPS_16, zero=4), 256, _q3_k,
                   high="32u1", codes="64u1", steps="12u1", scale="f2"),
    12: _quantized(Format("Q4_K", "uint4", _Q4_K_FACTORS), 256, _q4_k,
                   scale="f2", offset="f2", steps="12u1", codes="128u1"),
    13: _quantized(Format("Q5_K", "uint5", _Q4_K_FACTORS), 256, _q5_k,
                   scale="f2", offset="f2", steps="12u1", high="32u1", codes="128u1"),
    14: _quantized(Format("Q6_K", "uint6", _STEPS_16, zero=32), 256, _q6_k,
                   codes="128u1", high="64u1", steps="16i1", scale="f2"),
    16: _quantized(Format("IQ2_XXS", "table", _STEPS_32, 1 / 8, levels=_IQ2_LEVELS), 256, _iq2_xxs,
                   scale="f2", words="16u4"),
    17: _quantized(Format("IQ2_XS", "table", _STEPS_16, 1 / 8, levels=_IQ2_LEVELS), 256, _iq2_xs,
                   scale="f2", codes="32u2", steps="8u1"),
    22: _quantized(Format("IQ2_S", "table", _STEPS_16, 1 / 8, levels=_IQ2_LEVELS), 256, partial(_s, "IQ2_S", 2),
                   scale="f2", codes="32u1", signs="32u1", high="8u1", steps="8u1"),
    18: _quantized(Format("IQ3_XXS", "table", _STEPS_32, 1 / 4, levels=_mirrored(4, 12, 20, 28, 36, 44, 52, 62)), 256,
                   _iq3_xxs, scale="f2", codes="64u1", words="8u4"),
    21: _quantized(Format("IQ3_S", "small_table", _STEPS_32, levels=_mirrored(*range(1, 16, 2))), 256,
                   partial(_s, "IQ3_S", 1), scale="f2", codes="64u1", high="8u1", signs="32u1", steps="4u1"),
    19: _quantized(Format("IQ1_S", "small_table", _STEPS_32, 1 / 8, levels=_IQ1_LEVELS), 256, _iq1_s,
                   scale="f2", codes="32u1", words="8u2"),
    29: _quantized(Format("IQ1_M", "small_table", _STEPS_16, 1 / 8, levels=_IQ1_LEVELS), 256, _iq1_m,
                   codes="32u1", high="16u1", words="4u2"),
    20: _quantized(Format("IQ4_NL", "table", (_SCALE_32,), levels=_IQ4_LEVELS), 32, _nibbles, scale="f2", codes="16u1"),
    23: _quantized(Format("IQ4_XS", "table", _STEPS_32, levels=_IQ4_LEVELS), 256, _iq4_xs,
                   scale="f2", high="2u1", steps="4u1", codes="128u1"),
    34: _quantized(Format("TQ1_0", "uint4", (_SCALE_256,), zero=1), 256, _tq1_0, codes="52u1", scale="f2"),
    35: _quantized(Format("TQ2_0", "uint4", (_SCALE_256,), zero=1), 256, partial(_narrow, 2, 32),
                   codes="64u1", scale="f2"),
    39: _quantized(Format("MXFP4", "small_table", (Factor("scale", "e8m0", 32),), 1 / 2, levels=FP4_LEVELS), 32,
                   _nibbles, scale="u1", codes="16u1"),
    40: _quantized(Format("NVFP4", "small_table", (Factor("scale", "e4m3", 16),), 1 / 2, levels=FP4_LEVELS), 64, _nvfp4,
                   scale="4u1", codes="32u1"),
    41: _quantized(Format("Q1_0", "uint4", (Factor("scale", "float16", 128),), 2, zero=1 / 2), 128,
                   partial(_narrow, 1, 1), scale="f2", codes="16u1"),
    42: _quantized(Format("Q2_0", "uint4", (Factor("scale", "float16", 64),), zero=1), 64, partial(_narrow, 2, 1),
                   scale="f2", codes="16u1"),
    43: _quantized(Format(FP8_DTYPE, "fp8"), 1, lambda blocks: (blocks["codes"],), codes="u1"),
}
# fmt: on
TYPES_BY_NAME = {each.name: each for each in TYPES.values()}
