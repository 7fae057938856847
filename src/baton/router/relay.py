"""Sending one request to its workers, and the answer back to the client."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

import aiohttp
import msgspec

from baton import frames, web
from baton.errors import RequestError
from baton.router.fleet import Fleet, Placement
from baton.router.member import Member


@dataclass(frozen=True)
class Outbound:
    """A request as the router passes it on."""

    path: str
    fields: dict[str, object]
    headers: dict[str, str]
    needs_decode: bool = True  # or else reading the prompt is all there is to it


class Relay:
    def __init__(self, http: aiohttp.ClientSession, fleet: Fleet) -> None:
        self._http = http
        self._fleet = fleet
        self._finishing: set[asyncio.Task[frames.End | None]] = set()

    async def answer(self, outbound: Outbound) -> AsyncGenerator[frames.Part | frames.End, None]:
        """The parts of the answer, and then exactly one end."""
        try:
            async with aclosing(self._attempt(outbound, self._fleet.place(outbound.needs_decode))) as received:
                async for frame in received:
                    yield frame
        except RequestError as error:
            yield _failure(error)

    async def _attempt(
        self, outbound: Outbound, placement: Placement
    ) -> AsyncGenerator[frames.Part | frames.End, None]:
        member, body = placement.answerer, _worker_body(outbound, placement)
        headers = {**outbound.headers, "Accept": frames.CONTENT_TYPE}
        opening = asyncio.create_task(member.send(self._http, "POST", outbound.path, body, headers))
        prefill = asyncio.create_task(self._prefill(placement.prefill, outbound, body))
        try:
            # Prefill may fail before decode has joined it, and then only the router can tell the client.
            await asyncio.wait((opening, prefill), return_when=asyncio.FIRST_COMPLETED)
            if not opening.done() and (refusal := prefill.result()) is not None:
                yield refusal
                return
            reply, received = await opening, bytearray()
            with member.blamed():
                if reply.content_type != frames.CONTENT_TYPE:
                    yield frames.End(reply.status, await reply.read())
                    return
            while True:
                with member.blamed():
                    if not (data := await reply.content.readany()):
                        raise aiohttp.ServerDisconnectedError
                received += data
                for frame in frames.take(received):
                    if isinstance(frame, frames.End) and frame.status == 200 and not prefill.done():
                        self._finishing.add(prefill)  # its reply is on its way, and closing would waste a connection
                        prefill.add_done_callback(self._finishing.discard)
                    yield frame
                    if isinstance(frame, frames.End):
                        return
        finally:
            # A closed connection is what tells a worker to abort.
            if prefill not in self._finishing:
                prefill.cancel()
            if not opening.cancel() and not opening.cancelled() and opening.exception() is None:
                opening.result().release()

    async def _prefill(self, member: Member | None, outbound: Outbound, body: bytes) -> frames.End | None:
        """Prefill's error, if it has one. Its answer is of no use: decode's has the first token too."""
        if member is None:
            return None
        try:
            status, content, _ = await member.fetch(self._http, "POST", outbound.path, body, outbound.headers)
        except RequestError as error:
            return _failure(error)
        return None if status == 200 else frames.End(status, content)


def _worker_body(outbound: Outbound, placement: Placement) -> bytes:
    if (prefill := placement.prefill) is None:
        return msgspec.json.encode(outbound.fields)
    meeting = {"bootstrap_host": prefill.host, "bootstrap_port": prefill.bootstrap_port}
    return msgspec.json.encode({**outbound.fields, **meeting, "bootstrap_room": secrets.randbits(63)})


def _failure(error: RequestError) -> frames.End:
    return frames.End(error.status, msgspec.json.encode(web.error_body(error)))
