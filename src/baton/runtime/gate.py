"""Holds new requests back while an admin operation, such as a weight update, needs the model to itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import RequestError
from baton.runtime.notifier import Notifier


class Gate:
    def __init__(self, hold_timeout_s: float, timeout_message: str, max_held: float = math.inf) -> None:
        self.is_open = True
        self.held_requests = 0
        self._hold_timeout_s = hold_timeout_s
        self._timeout_message = timeout_message
        self._max_held = max_held
        self._opened = Notifier()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Keep the gate closed within the block. Blocks must not overlap."""
        self.is_open = False
        try:
            yield
        finally:
            self.is_open = True
            self._opened.notify()

    async def wait_until_open(self, requests: int = 1) -> None:
        """Raise a 503 if too many requests are held already, or if the gate stays closed past the timeout."""
        if self.is_open:
            return
        if self.held_requests >= self._max_held:
            raise RequestError(f"{self._max_held} requests are waiting for a change of the model", status=503)
        self.held_requests += requests
        try:
            if not await self._opened.wait_until(lambda: self.is_open, self._hold_timeout_s):
                raise RequestError(self._timeout_message, status=503)
        finally:
            self.held_requests -= requests
