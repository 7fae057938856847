"""Taking no new requests, and letting those under way finish."""

import asyncio
import logging
import time

from baton.errors import RequestError

logger = logging.getLogger(__name__)

_POLL_S = 0.02


class Drain:
    def __init__(self, server_name: str) -> None:
        self._server_name = server_name
        self.is_on = False
        self.active = 0  # requests under way

    def check(self) -> None:
        if self.is_on:
            raise RequestError(f"the {self._server_name} is draining", status=503)

    async def finish(self, timeout_s: float) -> None:
        self.is_on, deadline = True, time.monotonic() + timeout_s
        if self.active:
            logger.info("waiting up to %g s for %d requests; signal again to stop now", timeout_s, self.active)
        while self.active and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
