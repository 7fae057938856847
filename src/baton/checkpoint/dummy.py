"""Random weights, for measuring a model's speed without its checkpoint."""

from math import prod, sqrt
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from baton.checkpoint.reader import TensorReader
from baton.ops.formats import Format
from baton.ops.protocol import Weight

_VECTOR_SPREAD = 0.1


class DummyReader(TensorReader):
    """Makes up each tensor that it is not given, from its name and shape alone, so that all ranks and workers agree.

    Each row of a matrix is the previous row shifted by one value, so even a large model is generated instantly.
    """

    def read(self, weight: Weight) -> NDArray[Any]:
        if weight.name in self._tensors:
            return super().read(weight)
        name, shape = weight.name, weight.stored_shape
        columns = prod(shape[1:])
        noise = _noise(name, shape[0] + columns - 1)
        if len(shape) > 1:
            values = (noise / sqrt(columns)).astype(bfloat16)
        else:  # norm scales are near 1, and biases near 0
            values = (name.endswith("weight") + _VECTOR_SPREAD * noise).astype(bfloat16)
        self.digests[name] = f"{name} dummy {shape} {xxh3_128_hexdigest(values.tobytes())}"
        return weight.arrange(sliding_window_view(values, columns).reshape(shape))

    def format_of(self, weight: Weight) -> Format | None:
        return super().format_of(weight) if weight.name in self._tensors else None

    def note(self, weight: Weight) -> None:
        if weight.name in self._tensors:
            super().note(weight)
        else:
            self.read(weight)


def _noise(name: str, count: int) -> NDArray[np.float32]:
    """Uniform with variance 1. It uses raw bits, the only random output that is stable across NumPy versions."""
    bits = np.random.PCG64(xxh3_64_intdigest(name.encode())).random_raw(count)
    return np.asarray(((bits >> 40) / 2**23 - 1) * sqrt(3), np.float32)
