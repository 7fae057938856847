"""Holds requests back while the model changes, so that none meets two versions of it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from baton.errors import RequestError

_MAX_HELD_REQUESTS = 8192

Value = TypeVar("Value")


@dataclass(eq=False)
class GateTicket:
    """One request's way through the gate."""

    adapters: Collection[str] = ()  # that it may be naming
    on_abort: Callable[[], None] = lambda: None
    is_aborted: bool = False
    _wait: asyncio.Timeout | None = None

    def abort(self) -> None:
        """The workers end what they are running. This stops further tries, and any wait for the client to read."""
        self.is_aborted = True
        self.on_abort()

    async def unless_recalled(self, work: Awaitable[Value]) -> Value | None:
        try:
            async with asyncio.timeout(None) as self._wait:
                return await work
        except TimeoutError:
            return None
        finally:
            self._wait = None

    def recall(self) -> None:
        """Send it back to the gate. That is too late once its answer has begun."""
        if self._wait and not self._wait.expired():
            self._wait.reschedule(asyncio.get_running_loop().time())


class RouterGate:
    def __init__(self, hold_timeout_s: float) -> None:
        self._hold_timeout_s = hold_timeout_s
        self._opened: asyncio.Event | None = None  # None while it is open
        self._adapter: str | None = None
        self._inside: set[GateTicket] = set()
        self._held_count = 0

    async def enter(self, ticket: GateTicket) -> None:
        self.leave(ticket)
        # A change probes the workers before it closes the gate, so a run of changes starves nobody.
        while self._opened and self._concerns(ticket):
            await self._hold(self._opened)
        self._inside.add(ticket)

    def leave(self, ticket: GateTicket) -> None:
        self._inside.discard(ticket)

    @contextmanager
    def closed(self, adapter: str | None = None) -> Iterator[None]:
        """To the requests that name `adapter`, or to all."""
        self._opened, self._adapter = asyncio.Event(), adapter
        try:
            yield
        finally:
            self._opened.set()
            self._opened = self._adapter = None

    def inside(self) -> list[GateTicket]:
        return list(self._inside)

    def in_the_way(self) -> list[GateTicket]:
        """Those that it is closed to, and that had entered before."""
        return list(filter(self._concerns, self._inside))

    def _concerns(self, ticket: GateTicket) -> bool:
        return self._adapter is None or self._adapter in ticket.adapters

    async def _hold(self, opened: asyncio.Event) -> None:
        if self._held_count >= _MAX_HELD_REQUESTS:
            raise RequestError(f"{_MAX_HELD_REQUESTS} requests are waiting for a change of the model", status=503)
        self._held_count += 1
        try:
            async with asyncio.timeout(self._hold_timeout_s):
                await opened.wait()
        except TimeoutError:
            raise RequestError("a change of the model has outlasted --request-timeout-secs", status=503) from None
        finally:
            self._held_count -= 1
