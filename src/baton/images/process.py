"""The subprocess that decodes and tiles one image. Decoders cannot be interrupted, and some hold the GIL."""

from hashlib import sha256

from msgspec import msgpack

from baton import limits
from baton.images.decoding import DecodedImage, UnreadableImageError
from baton.images.preprocessor import TiledImage
from baton.models.vision.tiling import DynamicResolution, Tiling
from baton.runtime.fork_server import ParentConnection, limit_cpu_time, serve_forks


def cut(content: bytes, tiling: Tiling | DynamicResolution) -> TiledImage:
    shown = DecodedImage(content)
    return _tiles(shown, tiling) if isinstance(tiling, Tiling) else _one_tile(shown, tiling)


def _one_tile(shown: DecodedImage, resolution: DynamicResolution) -> TiledImage:
    try:
        [size] = resolution.sizes(shown.size)
    except ValueError as error:
        raise UnreadableImageError(str(error)) from None
    pixels = shown.resized(size, resolution.resample).tobytes()
    columns, rows = (side // resolution.token_pixels for side in size)
    return TiledImage(rows, columns, [pixels], sha256(msgpack.encode(size) + pixels).digest())


def _tiles(shown: DecodedImage, tiling: Tiling) -> TiledImage:
    side = tiling.tile_pixels
    first_size, *later_sizes = tiling.sizes(shown.size)
    image = shown.resized(first_size, tiling.resample)
    for size in later_sizes:
        image = image.resize(size, tiling.resample)
    lefts, tops = range(0, image.width, side), range(0, image.height, side)
    tiles = [image.crop((left, top, left + side, top + side)).tobytes() for top in tops for left in lefts]
    if len(tiles) > 1:
        tiles.append(image.resize((side, side), tiling.resample).tobytes())
    return TiledImage(len(tops), len(lefts), tiles, sha256(b"".join(tiles)).digest())


def _answer(parent: ParentConnection) -> None:
    tiling, content = msgpack.decode(parent.receive(), type=Tiling | DynamicResolution), parent.receive()
    limit_cpu_time(limits.MAX_IMAGE_SECONDS)
    try:
        tiled = cut(content, tiling)
    except MemoryError:
        return  # the worker sees the exit, and reports the limits
    except Exception as error:  # each decoder has its own ways to fail
        parent.send(
            msgpack.encode(
                str(error) if isinstance(error, UnreadableImageError) else f"a damaged image: {error!s:.200}"
            )
        )
        return
    parent.send(msgpack.encode((tiled.rows, tiled.columns, len(tiled.tiles), tiled.digest)))
    for tile in tiled.tiles:  # one by one, so that no copy holds the worker's event loop for long
        parent.send(tile)


if __name__ == "__main__":
    from PIL import Image

    Image.init()  # once, and not in each child
    serve_forks(lambda setup: (b"", _answer), limits.MAX_IMAGE_MEMORY_BYTES)
