"""How Python tells the native module where things lie. Offsets survive a mapping at another address."""

from typing import NamedTuple


class TensorPlace(NamedTuple):
    offset_bytes: int  # in the activations
    stride_floats: int
    width: int
    per_readout: bool


class MatrixPlace(NamedTuple):
    offset_bytes: int  # in the weight arena
    panels: int
    depth: int
    is_float16: bool  # or else bfloat16


class LayerPlace(NamedTuple):
    offset_bytes: int  # in a page
    kv_heads: int
    head_dim: int
