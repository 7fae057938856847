"""A streamed response with backpressure, which can be aborted even if its client has stopped reading."""

import asyncio
import time
from collections.abc import Awaitable

from aiohttp import web

SLICE_BYTES = 2**18  # one write of a long reply would copy all of it, on the event loop
_ABORT_GRACE_S = 1.0


class ClientStream:
    """Writes block on a slow client. After `abort`, the client has a short grace period to read the rest."""

    def __init__(self, request: web.Request, content_type: str) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
        self._request = request
        self._grace_s: float | None = None  # the remaining grace period; None until aborted
        self._blocked: asyncio.Timeout | None = None

    @property
    def has_begun(self) -> bool:
        return self.response.prepared

    async def begin(self) -> None:
        if not self.has_begun:
            await self.response.prepare(self._request)

    async def write(self, data: bytes) -> None:
        await self.begin()  # headers go out with the first write, so an early failure keeps its own status
        for start in range(0, len(data), SLICE_BYTES):
            if start:
                await asyncio.sleep(0)
            await self._wait_for(self.response.write(data[start : start + SLICE_BYTES]))

    async def end(self, data: bytes) -> web.StreamResponse:
        if len(data) > SLICE_BYTES:
            await self.write(data)
            data = b""
        await self.begin()
        await self._wait_for(self.response.write_eof(data))
        return self.response

    def abort(self) -> None:
        if self._grace_s is None:
            self._grace_s = _ABORT_GRACE_S
            if self._blocked:
                self._blocked.reschedule(asyncio.get_running_loop().time() + _ABORT_GRACE_S)

    async def _wait_for(self, writing: Awaitable[None]) -> None:
        started_s, grace_s = time.monotonic(), self._grace_s
        try:
            async with asyncio.timeout(grace_s) as self._blocked:
                await writing
        except TimeoutError:
            if transport := self._request.transport:
                transport.abort()
            raise ClientNotReading from None
        finally:
            self._blocked = None
            if grace_s is not None:
                self._grace_s = grace_s - (time.monotonic() - started_s)


class ClientNotReading(ConnectionResetError):
    def __str__(self) -> str:
        return "aborted, and dropped since the client was not reading"
