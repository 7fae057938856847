"""One try at a request, on one worker or on a pair."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

import aiohttp
import msgspec

from baton import cluster_key, frames, web
from baton.errors import RequestError
from baton.router.fleet import Placement
from baton.router.member import Member

Frames = AsyncGenerator[frames.Part | frames.End, None]


@dataclass(frozen=True)
class Outbound:
    """A request as the router passes it on."""

    path: str
    fields: dict[str, object]
    headers: dict[str, str]


class Attempts:
    def __init__(self, http: aiohttp.ClientSession, key: str | None) -> None:
        self._http = http
        self._key = key
        self._finishing: set[asyncio.Task[frames.End | None]] = set()

    async def run(self, outbound: Outbound, placement: Placement) -> Frames:
        """The parts of the answer, and then exactly one end."""
        placement.answerer.in_flight += 1
        try:
            async with aclosing(self._run(outbound, placement)) as received:
                async for frame in received:
                    yield frame
        except RequestError as error:
            yield failure(error)
        finally:
            placement.answerer.in_flight -= 1

    async def _run(self, outbound: Outbound, placement: Placement) -> Frames:
        member, headers = placement.answerer, {**outbound.headers, "Accept": frames.CONTENT_TYPE}
        fields = outbound.fields | self._meeting(placement.prefill)
        body = msgspec.json.encode(fields | {"bootstrap_role": "decode"})
        opening = asyncio.create_task(member.send(self._http, "POST", outbound.path, body, headers))
        prefill = asyncio.create_task(self._prefill(placement.prefill, outbound, fields))
        try:
            # Prefill may fail before decode has joined it, and then only the router can tell.
            await asyncio.wait((opening, prefill), return_when=asyncio.FIRST_COMPLETED)
            if not opening.done() and (refusal := prefill.result()) is not None:
                yield refusal
                return
            async with aclosing(_read_frames(member, await opening)) as received:
                async for frame in received:
                    if isinstance(frame, frames.End) and frame.status == 200 and not prefill.done():
                        self._finishing.add(prefill)  # its reply is on its way, and closing would waste a connection
                        prefill.add_done_callback(self._finishing.discard)
                    yield frame
        finally:
            # A closed connection is what tells a worker to abort.
            if prefill not in self._finishing:
                prefill.cancel()
            if not opening.cancel() and not opening.cancelled() and opening.exception() is None:
                opening.result().release()

    async def _prefill(self, member: Member | None, outbound: Outbound, fields: dict[str, object]) -> frames.End | None:
        """Prefill's error, if it has one. Its answer is of no use: decode's has the first token too."""
        if member is None:
            return None
        body = msgspec.json.encode(fields | {"bootstrap_role": "prefill", "stream": False})
        member.in_flight += 1
        try:
            status, content, _ = await member.fetch(self._http, "POST", outbound.path, body, outbound.headers)
        except RequestError as error:
            return failure(error)
        finally:
            member.in_flight -= 1
        return None if status == 200 else frames.End(status, content)

    def _meeting(self, prefill: Member | None) -> dict[str, object]:
        if prefill is None:
            return {}
        host, port = prefill.host, prefill.bootstrap_port
        signature = self._key and cluster_key.sign(self._key, "prefill address", host, port)
        return {
            "bootstrap_host": host,
            "bootstrap_port": port,
            "bootstrap_room": secrets.randbits(63),
            "bootstrap_signature": signature,
        }


def failure(error: RequestError) -> frames.End:
    return frames.End(error.status, msgspec.json.encode(web.error_body(error)))


async def _read_frames(member: Member, reply: aiohttp.ClientResponse) -> Frames:
    if reply.content_type != frames.CONTENT_TYPE:  # it failed before its first token
        async with member.awaited():
            body = await reply.read()
        yield frames.End(reply.status, body)
        return
    received = bytearray()
    while True:
        async with member.awaited():
            if not (data := await reply.content.readany()):
                raise aiohttp.ServerDisconnectedError
        received += data
        for frame in frames.take(received):
            yield frame
            if isinstance(frame, frames.End):
                return
