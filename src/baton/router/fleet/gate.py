"""Holds requests back while the model changes, so that no request sees two versions of it.

The gate tracks each admitted request by a ticket, so a change can wait for those requests, abort them or recall them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from baton.core.request import ABORTED
from baton.errors import RequestError
from baton.runtime.gate import Gate
from baton.runtime.notifier import Notifier

_MAX_HELD_REQUESTS = 8192

Value = TypeVar("Value")


@dataclass(eq=False)
class GateTicket:
    """The gate's handle on one request."""

    adapters: Collection[str] = ()  # every name in the request that may be a LoRA adapter's
    on_abort: Callable[[], None] = lambda: None
    is_aborted: bool = False
    is_recalled: bool = False
    interrupted: Notifier = field(default_factory=Notifier)  # notified on abort, and when the gate closes to it
    _wait: asyncio.Timeout | None = None

    def stop_retries(self) -> None:
        self.is_aborted = True
        self.interrupted.notify()

    def abort(self) -> None:
        """Stop retries, and any wait for the client to read. The workers must be told separately."""
        self.stop_retries()
        self.on_abort()

    async def unless_aborted(self, work: Coroutine[Any, Any, Value]) -> Value:
        """For work that no worker has, and so none can abort. It is cancelled if the ticket is aborted."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self.interrupted.notify())
        try:
            await self.interrupted.wait_until(lambda: self.is_aborted or task.done())
        finally:
            task.cancel()
        if not task.done():
            raise RequestError("the request was aborted", status=ABORTED)
        return task.result()

    async def unless_recalled(self, work: Awaitable[Value]) -> Value | None:
        """Await `work`, or cancel it and return None if the ticket is recalled."""
        try:
            async with asyncio.timeout(0 if self.is_recalled else None) as self._wait:
                return await work
        except TimeoutError:
            return None
        finally:
            self._wait = None

    def recall(self) -> None:
        """Send the request back to the gate. This has no effect once its first token has arrived."""
        self.is_recalled = True
        if self._wait and not self._wait.expired():
            self._wait.reschedule(asyncio.get_running_loop().time())


class RouterGate:
    def __init__(self, hold_timeout_s: float) -> None:
        message = "a change of the model has outlasted --request-timeout-secs"
        self._gate = Gate(hold_timeout_s, message, _MAX_HELD_REQUESTS)
        self._adapter: str | None = None
        self._admitted: set[GateTicket] = set()
        self._ticket_left = Notifier()

    async def enter(self, ticket: GateTicket) -> None:
        self.leave(ticket)
        # A change probes the workers before it closes the gate, so back-to-back changes cannot starve requests.
        if self.is_closed_to(ticket):
            await self._gate.wait_until_open()
        ticket.is_recalled = False
        self._admitted.add(ticket)

    def leave(self, ticket: GateTicket) -> None:
        self._admitted.discard(ticket)
        self._ticket_left.notify()

    @contextmanager
    def closed(self, adapter: str | None = None) -> Iterator[None]:
        """Close the gate to the requests that name `adapter`, or to all requests."""
        self._adapter = adapter
        try:
            with self._gate.closed():
                for ticket in self.conflicting():
                    ticket.interrupted.notify()
                yield
        finally:
            self._adapter = None

    def is_closed_to(self, ticket: GateTicket) -> bool:
        return not self._gate.is_open and self._conflicts(ticket)

    def admitted(self) -> list[GateTicket]:
        return list(self._admitted)

    def conflicting(self) -> list[GateTicket]:
        """The admitted requests that the current change must wait for. While the gate is open, that is all of them."""
        return list(filter(self._conflicts, self._admitted))

    async def wait_until_clear(self, timeout_s: float) -> bool:
        """Return whether every conflicting request left before the timeout."""
        return await self._ticket_left.wait_until(lambda: not any(map(self._conflicts, self._admitted)), timeout_s)

    def _conflicts(self, ticket: GateTicket) -> bool:
        return self._adapter is None or self._adapter in ticket.adapters
