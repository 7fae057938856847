"""Image processors, as arithmetic only: the sizes that an image is scaled to, and how its colours are normalized."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.models.config import HFConfig

COLOURS = 3
_LONGEST_PIXELS = 4096  # a hard cap, whatever the settings say
_MAX_PATCHES = 8192  # of a whole image, whatever the settings say, since attention's time grows with their square
_MAX_ASPECT_RATIO = 200
_LANCZOS, _BICUBIC, _FILTERS = 1, 3, range(6)  # as Pillow numbers them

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


class Tiling(Struct, frozen=True, tag=True):
    """Idefics3 cuts an image into square tiles."""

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


class DynamicResolution(Struct, frozen=True, tag=True):
    """Qwen scales an image to a whole number of tokens, as near to its own size as the bounds allow."""

    token_pixels: int  # along a side
    min_pixels: int
    max_pixels: int
    resample: int

    @property
    def max_tokens(self) -> int:
        """A narrow image keeps a width of one token, and one that is scaled up is rounded up on both sides."""
        least, most = (pixels // self.token_pixels**2 + 1 for pixels in (self.min_pixels, self.max_pixels))
        return max(most, least + math.isqrt(4 * least * _MAX_ASPECT_RATIO) + 2)

    def sizes(self, size: Size) -> list[Size]:
        """Raises `ValueError` for a shape that the model cannot take."""
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise ValueError(f"an image with one side over {_MAX_ASPECT_RATIO} times the other")
        unit, pixels = self.token_pixels, size[0] * size[1]
        columns, rows = (round(side / unit) for side in size)
        if columns * rows * unit**2 > self.max_pixels:
            shrink = math.sqrt(pixels / self.max_pixels)
            columns, rows = (max(math.floor(side / shrink / unit), 1) for side in size)
        elif columns * rows * unit**2 < self.min_pixels:
            stretch = math.sqrt(self.min_pixels / pixels)
            columns, rows = (math.ceil(side * stretch / unit) for side in size)
        return [(columns * unit, rows * unit)]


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
    resample = processor.choice("resample", _LANCZOS, *_FILTERS)
    return Tiling(tile_pixels, longest_pixels, processor.flag("do_image_splitting", True), resample)


def read_dynamic_resolution(processor: HFConfig, patch_pixels: int, merged_patches: int) -> DynamicResolution:
    processor.choice("patch_size", patch_pixels)
    processor.choice("merge_size", merged_patches)
    processor.choice("do_resize", True)
    size = processor.section("size")
    most = processor.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280))
    most = min(most, _MAX_PATCHES * patch_pixels**2)
    least = min(processor.count("min_pixels", size.count("shortest_edge", 56 * 56)), most)
    return DynamicResolution(
        patch_pixels * merged_patches, least, most, processor.choice("resample", _BICUBIC, *_FILTERS)
    )


def _scaled(size: Size, longest: int, multiple: int = 1) -> Size:
    """Uses a float aspect ratio as transformers does, because its rounding decides the last pixel."""
    ratio = size[0] / size[1]
    shortest = int(longest / ratio if ratio >= 1 else longest * ratio)
    shortest = max(shortest + -shortest % multiple, 1)
    return (longest, shortest) if ratio >= 1 else (shortest, longest)
