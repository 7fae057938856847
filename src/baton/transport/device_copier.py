"""Runs one link's GPU copies on a thread, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from baton.transport.channel import Channel, ChannelError

Result = TypeVar("Result")


class DeviceCopier:
    """Calls run in order, and to their end even if nobody waits for them any more."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._executor = ThreadPoolExecutor(1, "baton-copy")
        self._last: Future[Any] | None = None

    async def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Run a copy. A device error closes the link, so that the transfer is never committed."""
        try:
            self._last = call = self._executor.submit(function, *arguments)
            return await asyncio.shield(asyncio.wrap_future(call))
        except RuntimeError as error:
            self._channel.close(reason := f"a copy of device memory failed: {error}")
            raise ChannelError(reason) from None

    async def drain(self) -> None:
        """Return once the calls made so far have ended."""
        if self._last is not None and not self._last.done():
            await asyncio.gather(asyncio.shield(asyncio.wrap_future(self._last)), return_exceptions=True)

    def close(self, finish: Callable[[], object] = lambda: None) -> None:
        """`finish` runs after the calls made so far."""
        self._executor.submit(finish)
        self._executor.shutdown(wait=False)
