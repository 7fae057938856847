"""What the API and the backends need of the vision part of a vision-language model, whatever its family."""

from typing import Protocol

from baton.core.step import Tile
from baton.models.vision.tiling import DynamicResolution, Tiling
from baton.ops.vision import VisionStage


class Vision(Protocol):
    @property
    def stages(self) -> tuple[VisionStage, ...]:
        """From a tile's pixels to the embeddings of its tokens."""

    @property
    def tiling(self) -> Tiling | DynamicResolution: ...

    @property
    def image_token(self) -> int:
        """The placeholder token: one for each image in a prompt as given, then one for each embedding."""

    @property
    def placeholder(self) -> str:
        """That token's text."""

    @property
    def deepstack_layers(self) -> int:
        """How many leading text layers have image features added to their output (DeepStack)."""

    def spell(self, rows: int, columns: int) -> str:
        """The text that replaces the placeholder of an image with this grid."""

    def tile(self, start: int, rows: int, columns: int, pixels: bytes) -> Tile:
        """One tile of such an image."""
