"""Decodes and tiles image files in subprocesses, with limits on concurrency and memory."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from msgspec import msgpack

from baton import limits
from baton.errors import RequestError, install_hint
from baton.models.vision.tiling import DynamicResolution, Tiling
from baton.runtime import machine
from baton.runtime.fork_server import ForkServer, ProcessEnded

_FILES_AT_ONCE, _DECODED_AT_ONCE = 16, 2


class TiledImage(NamedTuple):
    rows: int  # of tiles, or of tokens where a whole image is one tile
    columns: int
    tiles: list[bytes]  # row by row, then a thumbnail if there is more than one tile
    digest: bytes


def check_pillow(field: str) -> None:
    if find_spec("PIL") is None:
        raise RequestError(f"images need Pillow; {install_hint('images')}", field=field)


class ImagePreprocessor:
    """Bounds the memory that all of a worker's images take: as files, decoded, and as tiles."""

    def __init__(self) -> None:
        self._server = ForkServer("baton.images.process")
        self._files = asyncio.Semaphore(_FILES_AT_ONCE)
        self._decoded = asyncio.Semaphore(_DECODED_AT_ONCE)
        self._tile_bytes = 0
        self._most_tile_bytes = max(machine.available_memory_bytes() // 8, 2**29)

    async def preprocess(
        self, read: Callable[[], Awaitable[bytes]], tiling: Tiling | DynamicResolution, field: str
    ) -> TiledImage:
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
                    return TiledImage(rows, columns, [await child.receive() for _ in range(tile_count)], digest)
                except ProcessEnded:
                    limit = f"{limits.MAX_IMAGE_SECONDS} s or of {limits.MAX_IMAGE_MEMORY_BYTES >> 20} MiB of memory"
                    message = f"{field} has an image that takes more than the limit of {limit} to decode"
                    raise RequestError(message, field=field) from None

    def close(self) -> None:
        self._server.close()

    @contextmanager
    def holding(self, tiled: TiledImage) -> Iterator[None]:
        """Charges the image's tiles to the memory budget within the block. A 100-byte file can make megabytes."""
        size_bytes = sum(map(len, tiled.tiles))
        if self._tile_bytes + size_bytes > self._most_tile_bytes:
            raise RequestError("the images under way have taken the memory that is set aside", status=503)
        self._tile_bytes += size_bytes
        try:
            yield
        finally:
            self._tile_bytes -= size_bytes
