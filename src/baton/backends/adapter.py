"""What a backend needs of a LoRA adapter."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.backends.weights import Weight


class Factors(NamedTuple):
    """For the adapter's rows, a projection of x gains `x @ down.T @ up.T`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank], with the adapter's scale in it


class Adapter(Protocol):
    def factors(self, weight: Weight) -> Factors | None:
        """For the weight of any projection in `linear` or `gated_linear`, as a rank has it. None leaves it alone."""
