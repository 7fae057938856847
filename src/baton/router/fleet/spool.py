"""Spools a large request body to a temporary file, so that the router can send it to each worker."""

import asyncio
import os
import sys
import tempfile
from base64 import b64decode
from collections.abc import AsyncIterator, Callable
from typing import IO

import msgspec
from aiohttp import web as aiohttp_web

from baton.errors import RequestError
from baton.http import web

_CHUNK_BYTES = 2**20
_SILENCE_S = 60.0
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header
_MAX_HEADER_BYTES = 8 * 2**20  # parsing holds the event loop


class Spool:
    """The file is unlinked, so no other user can open it, and it disappears when the router exits."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size_bytes = 0

    @classmethod
    async def of(cls, request: aiohttp_web.Request) -> "Spool":
        try:
            spool = cls(tempfile.TemporaryFile())  # noqa: SIM115
        except OSError as error:
            raise RequestError(f"the router cannot open a file for the body: {error.strerror}", status=503) from None
        try:
            async for chunk in web.read_chunks(request, sys.maxsize, _SILENCE_S):
                await asyncio.to_thread(spool._append, chunk)
        except BaseException:
            spool.close()
            raise
        return spool

    async def chunks(self) -> AsyncIterator[bytes]:
        for offset in range(0, self.size_bytes, _CHUNK_BYTES):
            yield await asyncio.to_thread(os.pread, self._file.fileno(), _CHUNK_BYTES, offset)

    def tensor_names(self) -> frozenset[str]:
        """The tensors in the body, which must be safetensors that a worker has accepted."""
        return _tensor_names(lambda size_bytes: os.pread(self._file.fileno(), size_bytes, 0))

    def close(self) -> None:
        self._file.close()

    def _append(self, chunk: bytes) -> None:
        try:
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            message = f"the router cannot keep the body: {error.strerror}; give it a TMPDIR with room"
            raise RequestError(message, status=507) from None
        self.size_bytes += len(chunk)


def encoded_tensor_names(text: str) -> frozenset[str]:
    """The tensors in a base64 safetensors file. Only the header is decoded."""
    return _tensor_names(lambda size_bytes: b64decode(text[: -(-size_bytes // 3) * 4])[:size_bytes])


def _tensor_names(read_start: Callable[[int], bytes]) -> frozenset[str]:
    """Empty if the header is too large or unreadable. The push is then kept, as if no later one overwrote it."""
    try:
        if (header_bytes := int.from_bytes(read_start(_LENGTH_BYTES), "little")) > _MAX_HEADER_BYTES:
            return frozenset()
        text = read_start(_LENGTH_BYTES + header_bytes)[_LENGTH_BYTES:]
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, ValueError):
        return frozenset()
    return frozenset(header) - {"__metadata__"}
