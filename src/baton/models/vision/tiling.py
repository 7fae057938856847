"""Idefics3's image processor, as arithmetic only: resize targets, the tile grid and the placeholder text."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.models.config import HFConfig

COLOURS = 3
PLACEHOLDER = "<image>"
_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_PIXELS = 4096  # a hard cap, whatever the settings say
_LANCZOS, _OTHER_FILTERS = 1, (0, 2, 3, 4, 5)  # as Pillow numbers them

Size = tuple[int, int]  # width and height


class Normalization(NamedTuple):
    scale: float
    means: tuple[float, ...]
    deviations: tuple[float, ...]

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        scaled = np.asarray(pixels * self.scale, np.float32)
        scaled -= np.array(self.means, np.float32)
        scaled /= np.array(self.deviations, np.float32)
        return scaled


@dataclass(frozen=True)
class Tiling:
    tile_pixels: int  # along a side
    longest_pixels: int | None  # an image is first scaled, up or down, to this longest side
    splits: bool
    resample: int

    def sizes(self, size: Size) -> list[Size]:
        """The sizes that an image is resized to, in order. The last is a whole number of tiles."""
        sizes = []
        if self.longest_pixels:
            size = _scaled(size, self.longest_pixels, multiple=2)
            sizes.append(size := _scaled(size, _LONGEST_PIXELS) if max(size) > _LONGEST_PIXELS else size)
        if not self.splits:
            return [*sizes, (self.tile_pixels, self.tile_pixels)]
        width, height = _scaled(size, self._whole_tiles(max(size)))
        return [*sizes, (self._whole_tiles(width), self._whole_tiles(height))]

    def _whole_tiles(self, pixels: int) -> int:
        return pixels + -pixels % self.tile_pixels


def spell(rows: int, columns: int, tile_tokens: int) -> str:
    """The placeholder text for a grid of tiles. A thumbnail tile comes last, or alone if the grid is 1x1."""
    tile = PLACEHOLDER * tile_tokens
    lines = [
        "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) for row in range(rows)
    ]
    grid = "\n".join(lines) + "\n\n" if rows * columns > 1 else ""
    return f"{grid}{_BORDER}{_WHOLE}{tile}{_BORDER}"


def read_processor(folder: Path) -> HFConfig:
    """Newer transformers nests the image processor's settings in the processor's. Every setting has a default."""
    nested, alone = folder / "processor_config.json", folder / "preprocessor_config.json"
    if nested.exists() and (config := HFConfig.read(nested)).has("image_processor"):
        return config.section("image_processor")
    return HFConfig.read(alone) if alone.exists() else HFConfig({}, alone)


def read_normalization(processor: HFConfig) -> Normalization:
    scale = processor.positive("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1.0
    if not processor.flag("do_normalize", True):
        return Normalization(scale, (0.0,) * COLOURS, (1.0,) * COLOURS)
    means, deviations = (processor.numbers(name, (0.5,) * COLOURS) for name in ("image_mean", "image_std"))
    if min(deviations) <= 0:
        raise processor.invalid("image_std", "positive")
    return Normalization(scale, means, deviations)


def read_tiling(processor: HFConfig, tile_pixels: int) -> Tiling:
    processor.section("max_image_size").choice("longest_edge", tile_pixels)
    size = processor.section("size")
    size.refuse("height", "width", "shortest_edge")
    longest_pixels = size.count("longest_edge", 4 * tile_pixels) if processor.flag("do_resize", True) else None
    resample = processor.choice("resample", _LANCZOS, *_OTHER_FILTERS)
    return Tiling(tile_pixels, longest_pixels, processor.flag("do_image_splitting", True), resample)


def _scaled(size: Size, longest: int, multiple: int = 1) -> Size:
    """Uses a float aspect ratio as transformers does, because its rounding decides the last pixel."""
    ratio = size[0] / size[1]
    shortest = int(longest / ratio if ratio >= 1 else longest * ratio)
    shortest = max(shortest + -shortest % multiple, 1)
    return (longest, shortest) if ratio >= 1 else (shortest, longest)
