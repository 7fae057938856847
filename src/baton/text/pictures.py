"""From an image file's bytes to the tiles that a model reads."""

import io
from hashlib import sha256
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from baton import limits
from baton.errors import RequestError, install_hint
from baton.models.tiling import Tiling

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows many more, and runs other programs for some


class Picture(NamedTuple):
    rows: int
    columns: int
    tiles: list[bytes]  # row by row, and then the whole image unless that is all there is
    digest: bytes


def check_pillow(field: str) -> None:
    if find_spec("PIL") is None:
        raise RequestError(f"images need Pillow; {install_hint('images')}", field=field)


def cut(content: bytes, tiling: Tiling, field: str) -> Picture:
    """Takes a while, mostly without the GIL."""
    image, side = _decode(content, field), tiling.tile_pixels
    for size in tiling.sizes(image.size):
        image = image.resize(size, tiling.resample)
    lefts, tops = range(0, image.width, side), range(0, image.height, side)
    tiles = [image.crop((left, top, left + side, top + side)).tobytes() for top in tops for left in lefts]
    if len(tiles) > 1:
        tiles.append(image.resize((side, side), tiling.resample).tobytes())
    return Picture(len(tops), len(lefts), tiles, sha256(b"".join(tiles)).digest())


def _decode(content: bytes, field: str) -> "Image":
    """Upright, in RGB, and on white where it is transparent. Of an animation, the first frame."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = RequestError(
        f"{field} has an image over the limit of {limits.MAX_IMAGE_PIXELS} pixels, "
        f"or of {limits.MAX_IMAGE_SIDE_PIXELS} along a side; scale it down",
        field=field,
    )
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)  # reads only the header
        if image.width * image.height > limits.MAX_IMAGE_PIXELS or max(image.size) > limits.MAX_IMAGE_SIDE_PIXELS:
            raise too_large
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except RequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise RequestError(f"{field} has a file that is none of {', '.join(_FORMATS)}", field=field) from None
    except Exception as error:  # each decoder has its own ways to fail
        raise RequestError(f"{field} has a damaged image: {error!s:.200}", field=field) from None
