"""Keeps requests from a worker that has restarted with another model or state, before any regular probe has noticed.

Only a new connection can reach a new process. So each is held back until a probe that began after it has answered.
"""

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection

from baton.errors import RequestError
from baton.router.fleet import Fleet
from baton.router.member import Member

# The worker to which the current task is about to send a request.
addressee: ContextVar[Member] = ContextVar("addressee")


class CheckingConnector(aiohttp.TCPConnector):
    def __init__(self, fleet: Fleet, probing: aiohttp.ClientSession, own_headers: dict[str, str]) -> None:
        super().__init__(limit=0)
        self._fleet = fleet
        self._probing = probing
        self._own_headers = own_headers
        self._checked: WeakSet[object] = WeakSet()

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Connection:
        member = addressee.get()
        instance_id = member.info.instance_id
        connection = await super().connect(req, traces, timeout)
        if (protocol := connection.protocol) not in self._checked:
            try:
                await self.check(member, instance_id)
            except BaseException:
                connection.close()
                raise
            self._checked.add(protocol)
        return connection

    async def refresh(self, members: Iterable[Member]) -> None:
        await asyncio.gather(*(member.refresh(self._probing, self._own_headers) for member in members))

    async def check(self, member: Member, instance_id: str) -> None:
        """That it is still the process that was chosen, and has the current model."""
        is_confirmed = await member.refresh(self._probing, self._own_headers)
        if member.is_up and not is_confirmed and member.exhaustion.is_recent:
            raise member.exhaustion.error()
        if not is_confirmed or self._fleet.lag_of(member):
            raise RequestError(f"the {member.role} worker is not known to have the current model", status=503)
        if member.info.instance_id != instance_id:
            raise RequestError(f"lost the {member.role} worker: it has restarted", status=502)
