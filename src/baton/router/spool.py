"""A body that is too large for memory, kept so that each worker can be sent it."""

import asyncio
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from typing import IO

import msgspec
from aiohttp import web as aiohttp_web

from baton import web
from baton.errors import RequestError
from baton.limits import MAX_BODY_BYTES

_CHUNK_BYTES = 2**20
_SILENCE_S = 60.0
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header


class Spool:
    """Its file has no name, so no other user can open it, and it goes when the router does."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size_bytes = 0

    @classmethod
    async def of(cls, request: aiohttp_web.Request) -> "Spool":
        spool = cls(tempfile.TemporaryFile())  # noqa: SIM115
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
        """Of a body that a worker has accepted."""
        header_bytes = int.from_bytes(os.pread(self._file.fileno(), _LENGTH_BYTES, 0), "little")
        return tensor_names(os.pread(self._file.fileno(), _LENGTH_BYTES + min(header_bytes, MAX_BODY_BYTES), 0))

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


def tensor_names(safetensors: bytes) -> frozenset[str]:
    """Needs only the header. Empty if that cannot be read."""
    end = _LENGTH_BYTES + int.from_bytes(safetensors[:_LENGTH_BYTES], "little")
    try:
        header = msgspec.json.decode(safetensors[_LENGTH_BYTES:end], type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return frozenset()
    return frozenset(header) - {"__metadata__"}
