"""Bounds the memory and the parsing time that all of a server's request bodies take together."""

import asyncio
from collections import Counter

from aiohttp import web

from baton.errors import RequestError
from baton.limits import MAX_BODY_BYTES
from baton.runtime import machine

PARSE_PAUSE_S = 0.01  # leaves the event loop to streams between two long parses
_FREE_BODY_BYTES = 2**17  # never charged, so that large requests cannot crowd out small ones
_CHARGED_BYTES = web.RequestKey("charged_bytes", int)


class BodyBudget:
    def __init__(self) -> None:
        self._owner_limit_bytes = max(machine.available_memory_bytes() // 8, 8 * MAX_BODY_BYTES)
        self._used_bytes = Counter[str]()  # by API key; one key may take half of the whole budget
        self._parse_lock = asyncio.Lock()

    def charge(self, request: web.Request, owner: str, total_bytes: int) -> None:
        """Set the request's charge to `total_bytes`, or raise a 503 if there is no room. 0 releases it."""
        if not (more_bytes := max(total_bytes - _FREE_BODY_BYTES, 0) - request.get(_CHARGED_BYTES, 0)):
            return
        used_bytes = max(self._used_bytes[owner], self._used_bytes.total() // 2)
        if more_bytes > 0 and used_bytes + more_bytes > self._owner_limit_bytes:
            raise RequestError("the large requests under way have taken the memory that is set aside", status=503)
        request[_CHARGED_BYTES] = request.get(_CHARGED_BYTES, 0) + more_bytes
        self._used_bytes[owner] += more_bytes

    def charge_more(self, request: web.Request, owner: str, more_bytes: int) -> None:
        if more_bytes > _FREE_BODY_BYTES:
            self.charge(request, owner, request.get(_CHARGED_BYTES, 0) + more_bytes)

    async def wait_to_parse(self) -> None:
        """Space out large bodies that arrive together, so that streams advance between their parses."""
        async with self._parse_lock:
            await asyncio.sleep(PARSE_PAUSE_S)
