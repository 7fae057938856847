"""What a backend needs of a LoRA adapter."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.ops.weights import Weight


class LoraFactors(NamedTuple):
    """For the adapter's rows, a projection of x gains `x @ down.T @ up.T`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank], with the adapter's scale in it


class AdapterWeights(Protocol):
    def factors(self, weight: Weight) -> LoraFactors | None:
        """For the weight of any projection in `linear` or `gated_linear`, as a rank has it. None leaves it alone."""
