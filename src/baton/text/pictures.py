"""From an image file's bytes to the tiles that a model reads."""

import asyncio
import io
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from msgspec import msgpack

from baton import limits, machine
from baton.errors import RequestError, install_hint
from baton.models.tiling import Tiling
from baton.text.fork_server import ForkServer, ProcessEnded

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows many more, and runs other programs for some
MAX_IMAGE_SECONDS = 20  # to decode and cut one
MAX_IMAGE_MEMORY_BYTES = 3 * 2**29
_FILES_AT_ONCE, _DECODED_AT_ONCE = 16, 2


class Picture(NamedTuple):
    rows: int
    columns: int
    tiles: list[bytes]  # row by row, and then the whole image unless that is all there is
    digest: bytes


def check_pillow(field: str) -> None:
    if find_spec("PIL") is None:
        raise RequestError(f"images need Pillow; {install_hint('images')}", field=field)


class PictureCutter:
    """Bounds the memory that all of a worker's images take: as files, decoded, and as tiles."""

    def __init__(self) -> None:
        self._server = ForkServer("baton.text.picture_process")
        self._files = asyncio.Semaphore(_FILES_AT_ONCE)
        self._decoded = asyncio.Semaphore(_DECODED_AT_ONCE)
        self._tile_bytes = 0
        self._most_tile_bytes = max(machine.available_memory_bytes() // 8, 2**29)

    async def cut(self, read: Callable[[], Awaitable[bytes]], tiling: Tiling, field: str) -> Picture:
        async with self._files:
            content = await read()
            async with self._decoded, self._server.fork() as child:
                child.send(msgpack.encode(tiling))
                child.send(content)
                try:
                    answer = msgpack.decode(await child.receive())
                    if isinstance(answer, str):
                        raise RequestError(f"{field} has {answer}", field=field)
                    rows, columns, tile_count, digest = answer
                    return Picture(rows, columns, [await child.receive() for _ in range(tile_count)], digest)
                except ProcessEnded:
                    limit = f"{MAX_IMAGE_SECONDS} s or of {MAX_IMAGE_MEMORY_BYTES >> 20} MiB of memory"
                    message = f"{field} has an image that takes more than the limit of {limit} to decode"
                    raise RequestError(message, field=field) from None

    def close(self) -> None:
        self._server.close()

    @contextmanager
    def holding(self, picture: Picture) -> Iterator[None]:
        """Counts its tiles for the length of the block. A file of 100 bytes may make megabytes of them."""
        size_bytes = sum(map(len, picture.tiles))
        if self._tile_bytes + size_bytes > self._most_tile_bytes:
            raise RequestError("the images under way have taken the memory that is set aside", status=503)
        self._tile_bytes += size_bytes
        try:
            yield
        finally:
            self._tile_bytes -= size_bytes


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
