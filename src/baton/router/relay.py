"""Sending one request to its workers, and the answer back to the client."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
import msgspec
from aiohttp import web as aiohttp_web

from baton import net, web
from baton.errors import RequestError
from baton.router.fleet import Placement
from baton.router.member import Member

_JSON = {"Content-Type": "application/json"}
_EVENT_END = b"\n\n"


class Relay:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._finishing: set[asyncio.Task[aiohttp_web.Response | None]] = set()

    async def generate(
        self, request: aiohttp_web.Request, fields: dict[str, msgspec.Raw], placement: Placement
    ) -> aiohttp_web.StreamResponse:
        body = _worker_body(fields, placement)
        answer = asyncio.create_task(self._open(placement.answerer, request, body))
        prefill = asyncio.create_task(self._prefill(placement.prefill, request, body))
        try:
            # Prefill may fail before decode has joined it, and then only the router can tell the client.
            await asyncio.wait((answer, prefill), return_when=asyncio.FIRST_COMPLETED)
            if not answer.done() and (refusal := prefill.result()) is not None:
                return refusal
            response = await _pass_on(request, placement.answerer, await answer)
            if (
                response.status == 200 and not prefill.done()
            ):  # its reply is on its way; closing would waste a connection
                self._finishing.add(prefill)
                prefill.add_done_callback(self._finishing.discard)
            return response
        finally:
            # A closed connection is what tells a worker to abort.
            if prefill not in self._finishing:
                prefill.cancel()
            if not answer.cancel() and not answer.cancelled() and answer.exception() is None:
                answer.result().release()

    async def forward(self, request: aiohttp_web.Request, member: Member) -> aiohttp_web.StreamResponse:
        async with await self._open(member, request, await web.read_body(request)) as reply:
            return await _pass_on(request, member, reply)

    async def _open(self, member: Member, request: aiohttp_web.Request, body: bytes) -> aiohttp.ClientResponse:
        with _blaming(member):
            return await self._http.request(request.method, member.url + request.raw_path, data=body, headers=_JSON)

    async def _prefill(
        self, member: Member | None, request: aiohttp_web.Request, body: bytes
    ) -> aiohttp_web.Response | None:
        """Prefill's error, if it has one. Its answer is of no use: decode's has the first token too."""
        if member is None:
            return None
        try:
            async with await self._open(member, request, body) as reply:
                response = await _whole(member, reply)
        except RequestError as error:
            return web.error_response(error)
        return None if response.status == 200 else response


def _worker_body(fields: dict[str, msgspec.Raw], placement: Placement) -> bytes:
    body: dict[str, object] = {name: value for name, value in fields.items() if not name.startswith("bootstrap_")}
    body["default_seed"] = secrets.randbits(63)
    if prefill := placement.prefill:
        body |= {
            "bootstrap_host": prefill.host,
            "bootstrap_port": prefill.bootstrap_port,
            "bootstrap_room": secrets.randbits(63),
        }
    return msgspec.json.encode(body)


async def _pass_on(
    request: aiohttp_web.Request, member: Member, reply: aiohttp.ClientResponse
) -> aiohttp_web.StreamResponse:
    if reply.content_type != "text/event-stream":
        return await _whole(member, reply)
    response = await web.open_event_stream(request)
    partial = b""  # only whole events go out, so that an error can always follow them
    try:
        while True:
            with _blaming(member):
                received = await reply.content.readany()
            if not received:
                break
            events, end, partial = (partial + received).rpartition(_EVENT_END)
            if end:
                await response.write(events + end)
    except RequestError as error:
        await response.write(web.event(web.error_body(error)) + web.END_OF_STREAM)
    await response.write_eof()
    return response


async def _whole(member: Member, reply: aiohttp.ClientResponse) -> aiohttp_web.Response:
    with _blaming(member):
        body = await reply.read()
    headers = {name: reply.headers[name] for name in ("Content-Type", "Retry-After") if name in reply.headers}
    return aiohttp_web.Response(body=body, status=reply.status, headers=headers)


@contextmanager
def _blaming(member: Member) -> Iterator[None]:
    """Turn a failed connection to a worker into the client's error."""
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        reason = net.describe(error) if isinstance(error, OSError) else "the connection was closed"
        if not isinstance(error, TimeoutError):
            member.mark_down(reason)
        raise RequestError(f"lost the {member.role} worker: {reason}", status=502) from None
