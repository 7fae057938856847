"""What a backend needs of a vision-language model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.core.step import Tile
from baton.ops.protocol import Model


class StageInput(NamedTuple):
    rows: NDArray[np.floating[Any]]
    rotary_positions: Sequence[int] = ()  # as in `Segment`


class VisionStage(Model, Protocol):
    """Processes one tile per step. Its input is a segment's embeddings, and its output each row's hidden state.

    A runner takes that output for logits, so `vocab_size` is its width.
    """

    @property
    def max_rows(self) -> int: ...

    def arrange(self, given: bytes, tile: Tile) -> StageInput:
        """Builds the stage's input from a tile's pixels, or from the previous stage's float32 output."""


class VisionModel(NamedTuple):
    # Empty on tensor-parallel ranks after the first, where `embed` replaces supplied embeddings with zeros.
    stages: tuple[VisionStage, ...]
    width: int  # of the last stage's output for a token


def vision_of(model: Model) -> VisionModel | None:
    return getattr(model, "vision_model", None)
