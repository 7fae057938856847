"""The offsets by which Python names memory to the native module. Unlike pointers, they hold in any mapping."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.backends.cpu._native import StateFormat, WeightFormat


class TensorPlace(NamedTuple):
    offset_bytes: int  # in the activations
    stride_floats: int
    width: int
    per_sample_row: bool
    copies: int
    members: int


class MatrixPlace(NamedTuple):
    offset_bytes: int  # in the weight arena
    panels: int
    depth: int
    format: WeightFormat


class FactorsPlace(NamedTuple):
    product: int  # the GEMM's index among the `reduce_for_adapters` ops
    down: MatrixPlace  # in the adapter's own memory
    up_offset_bytes: int
    up_panels: NDArray[np.int32]  # [panel][depth, start of the first vector, start of the second]


class LayerPlace(NamedTuple):
    offset_bytes: int  # in the pool: the layer's start within page 0
    page_stride_bytes: int
    heads: int
    head_bytes: int
    format: StateFormat
    is_state: bool
