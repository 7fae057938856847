"""How Python tells the native module where things lie. Offsets survive a mapping at another address."""

from typing import NamedTuple

from baton.backends.cpu._native import WeightFormat


class TensorPlace(NamedTuple):
    offset_bytes: int  # in the activations
    stride_floats: int
    width: int
    per_readout: bool


class MatrixPlace(NamedTuple):
    offset_bytes: int  # in the weight arena
    panels: int
    depth: int
    format: WeightFormat


class LayerPlace(NamedTuple):
    offset_bytes: int  # in a page
    kv_heads: int
    head_dim: int
