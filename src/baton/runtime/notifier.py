"""Waiting for a change of state without polling."""

import asyncio
import math
import time
from collections.abc import Callable


class Notifier:
    """Wakes the tasks that wait on it. Unlike `asyncio.Condition` it has no lock, so synchronous code can notify."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}  # an ordered set, so waiters wake in arrival order

    def notify(self) -> None:
        """Wake every current waiter. This is not thread-safe, and costs almost nothing if nobody waits."""
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self, timeout_s: float = math.inf) -> None:
        """Return at the next notification, or after the timeout."""
        await wait_for_any(self, timeout_s=timeout_s)

    async def wait_until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Test `condition` now and after each notification. Return whether it held before the timeout."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            if (remaining_s := deadline_s - time.monotonic()) <= 0:
                return False
            await self.wait(remaining_s)
        return True


async def wait_for_any(*notifiers: Notifier, timeout_s: float = math.inf) -> None:
    """Return at the next notification from any of `notifiers`, or after the timeout."""
    waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    for notifier in notifiers:
        notifier._waiters[waiter] = None
    try:
        await asyncio.wait([waiter], timeout=None if timeout_s == math.inf else timeout_s)
    finally:
        for notifier in notifiers:
            notifier._waiters.pop(waiter, None)
