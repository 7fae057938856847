"""What a backend needs of a LoRA adapter."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.ops.weights import Weight


class LoraFactors(NamedTuple):
    """For a row that uses the adapter, `x @ down.T @ up.T` is added to the projection of x."""

    down: NDArray[np.float32]  # lora_A, [rank, inputs]
    up: NDArray[np.float32]  # lora_B, [outputs, rank], already multiplied by the adapter's scale


class AdapterWeights(Protocol):
    def factors(self, weight: Weight) -> LoraFactors | None:
        """The factors for a weight of `linear` or `gated_linear`, sharded like it. None if it is not adapted."""
