"""A client's stream of server-sent events, with pings while it is silent and an error in its own dialect."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import web as aiohttp_web

from baton.errors import RequestError
from baton.http import web
from baton.http.client_stream import ClientStream
from baton.http.dialects import dialect_of

PING_INTERVAL_S = 10.0  # well within the idle timeouts of proxies and agents
_EVENT_END = b"\n\n"


class EventStream(ClientStream):
    def __init__(self, request: aiohttp_web.Request) -> None:
        super().__init__(request, web.EVENT_STREAM)
        self._dialect = dialect_of(request.path)
        self._first_event = bytearray()
        self._event_count = 0
        self._is_between_events = True
        self._written_s = time.monotonic()

    async def write(self, data: bytes) -> None:
        if not data:
            await self.begin()
            return
        if not self._event_count and not self._dialect.end_of_stream:
            self._first_event += data.partition(_EVENT_END)[0]
        self._event_count += data.count(_EVENT_END)
        self._is_between_events = False
        await super().write(data)
        self._is_between_events, self._written_s = data.endswith(_EVENT_END), time.monotonic()

    async def fail(self, error: RequestError) -> aiohttp_web.StreamResponse:
        return await self.end(self._dialect.error_events(error, bytes(self._first_event), self._event_count))

    @contextmanager
    def pinging(self, is_streamed: bool) -> Iterator[None]:
        """The first ping sends the headers, so a later failure is an event."""
        task = asyncio.create_task(self._ping()) if is_streamed and self._dialect.ping else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def _ping(self) -> None:
        with suppress(ConnectionError):  # the handler finds out for itself
            while True:
                await asyncio.sleep(self._written_s + PING_INTERVAL_S - time.monotonic())
                if time.monotonic() - self._written_s >= PING_INTERVAL_S * 0.99:  # a timer may fire a little early
                    self._written_s = time.monotonic()
                    if self._is_between_events:
                        await self.begin()
                        await self.response.write(self._dialect.ping)
