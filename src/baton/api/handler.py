"""The HTTP handler shared by all routes that run the model."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import msgspec
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton.api import large_body, lazy_json
from baton.api.call import CallContext
from baton.api.reply import Reply
from baton.api.routing_fields import RoutingFields
from baton.api.service import Service, Tokens
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.http import frames, server, web
from baton.http.client_stream import ClientStream
from baton.http.routes import caller_of, request_id
from baton.runtime.tasks import TimeSlice

Body = TypeVar("Body", bound=msgspec.Struct)

_WRITE_BYTES = 2**17


def generation_handler(
    service: Service, kind: type[Body], prepare: Callable[[Body, CallContext], Awaitable[Reply]]
) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        arrived_s, raw_body = time.monotonic(), await web.read_body(request)
        routing_fields = await large_body.parse(raw_body, RoutingFields)

        async def parse_and_prepare(call: CallContext) -> Reply:
            return await prepare(await large_body.parse(raw_body, kind), call)

        is_framed = request.headers.get("Accept") == frames.CONTENT_TYPE
        stream = ClientStream(request, frames.CONTENT_TYPE if is_framed else web.EVENT_STREAM)

        async def request_prefill() -> None:
            await stream.write(frames.encode(frames.NeedsPrefill()))

        try:
            async with service.run_call(
                request.path,
                request_id(request),
                routing_fields,
                parse_and_prepare,
                caller_of(request),
                (lambda: None) if is_framed else stream.abort,  # a router drops its own client
                request_prefill if is_framed else None,
            ) as (reply, tokens):
                if not (reply.stream or is_framed):
                    async for _ in tokens:
                        pass
                    stream.response.content_type = "application/json"
                    rest = await _send_all_but_last(stream, lazy_json.encode(reply.lazy_whole()), is_framed)
                    return await stream.end(rest) if stream.has_begun else web.body_response(rest)
                if is_framed:  # the headers tell the router that the request has reached this worker
                    server.extend_write_timeout(request)
                    await stream.begin()
                await _send_tokens(stream, reply, tokens, is_framed)
                pieces = [_closing_events(reply)] if reply.stream else lazy_json.encode(reply.lazy_whole())
                body = await _send_all_but_last(stream, pieces, is_framed)
                ending = frames.End(200, body, reply.turn, _report(reply.choices, arrived_s))
        except RequestError as error:
            if not stream.has_begun:
                raise
            ending = frames.End(error.status, msgspec.json.encode(web.error_body(error)))
        return await stream.end(frames.encode(ending) if is_framed else ending.as_events())

    return handle


async def _send_tokens(stream: ClientStream, reply: Reply, tokens: Tokens, is_framed: bool) -> None:
    replay_slice = TimeSlice()
    async for choice, text in tokens:
        events = reply.lazy_events(choice, text) if reply.stream else []  # replayed tokens update the parsers too
        if choice.is_replaying:
            await replay_slice.yield_if_spent()
            continue
        data = await _send_all_but_last(stream, lazy_json.encode_events(events), is_framed) if events else b""
        if is_framed:
            token, prompt = choice.tokens[-1] if choice.first_new_token < len(choice.tokens) else None, choice.prompt
            data = frames.encode(
                frames.Part(choice.index, token, data, prompt.cached_tokens, prompt.transferred_tokens)
            )
        await stream.write(data)
        if reply.stream and choice.finish:
            choice.forget_scores()


async def _send_all_but_last(stream: ClientStream, pieces: Iterable[bytes], is_framed: bool) -> bytes:
    """Send a long text as it is made, so that it is never in memory whole. Returns its end, or all of a short one."""
    unsent, time_slice = bytearray(), TimeSlice()
    for piece in pieces:
        if len(unsent) >= _WRITE_BYTES:
            await stream.write(frames.encode(frames.Fragment(bytes(unsent))) if is_framed else bytes(unsent))
            unsent.clear()
        unsent += piece
        await time_slice.yield_if_spent()
    return bytes(unsent)


def _report(choices: Sequence[Choice], arrived_s: float) -> frames.WorkerReport | None:
    if not (timings := [timing for choice in choices if (timing := choice.timings.timing(arrived_s))]):
        return None
    return frames.WorkerReport(
        max(timings, key=lambda timing: sum(msgspec.structs.astuple(timing))),
        sum(len(choice.request.prompt) for choice in choices),
        sum(choice.prompt.cached_tokens for choice in choices),
        sum(choice.prompt.transferred_tokens for choice in choices),
    )


def _closing_events(reply: Reply) -> bytes:
    return b"".join(map(web.event, reply.closing_events())) + web.END_OF_STREAM
