"""What a backend needs of a model that reads images."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.ops.protocol import Model


class VisionStage(Model, Protocol):
    """Takes one tile in one step. Its input enters as a segment's embeddings, and leaves as each row's hidden state."""

    @property
    def rows(self) -> int: ...

    def arrange(self, given: bytes) -> NDArray[np.floating[Any]]:
        """Its input, from a tile's pixels or from the float32 output of the stage before."""


class VisionModel(NamedTuple):
    # Empty on a rank with a later part of the vocabulary, where `embed` turns whatever a segment brings into zeros.
    stages: tuple[VisionStage, ...]
    width: int  # of the embeddings that they end in


def vision_of(model: Model) -> VisionModel | None:
    return getattr(model, "sight", None)
