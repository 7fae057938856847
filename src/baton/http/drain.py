"""Graceful shutdown: refuse new requests, and wait for those in flight."""

import logging

from baton.errors import RequestError
from baton.runtime.notifier import Notifier

logger = logging.getLogger(__name__)


class Drain:
    def __init__(self, server_name: str) -> None:
        self._server_name = server_name
        self.is_draining = False
        self._active = 0
        self._changed = Notifier()

    @property
    def active(self) -> int:
        """The number of requests in flight."""
        return self._active

    @active.setter
    def active(self, count: int) -> None:
        self._active = count
        self._changed.notify()

    def check(self) -> None:
        if self.is_draining:
            raise RequestError(f"the {self._server_name} is draining", status=503)

    async def finish(self, timeout_s: float) -> None:
        self.is_draining = True
        if self.active:
            logger.info("waiting up to %g s for %d requests; signal again to stop now", timeout_s, self.active)
        await self._changed.wait_until(lambda: not self.active, timeout_s)
