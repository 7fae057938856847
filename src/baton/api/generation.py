"""The HTTP handler that every route which runs the model shares."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import msgspec
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton import frames, http_server, web
from baton.api.call import Call
from baton.api.envelope import Envelope
from baton.api.reply import Reply
from baton.api.service import Service, Tokens
from baton.client_stream import ClientStream
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.routes import caller_of, request_id

Body = TypeVar("Body")


def generation_handler(
    service: Service, kind: type[Body], prepare: Callable[[Body, Call], Awaitable[Reply]]
) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        arrived_s, raw_body = time.monotonic(), await web.read_body(request)
        envelope = web.parse(raw_body, Envelope)
        is_framed = request.headers.get("Accept") == frames.CONTENT_TYPE
        stream = ClientStream(request, frames.CONTENT_TYPE if is_framed else web.EVENT_STREAM)
        try:
            async with service.answering(
                request.path,
                request_id(request),
                envelope,
                lambda call: prepare(web.parse(raw_body, kind), call),
                caller_of(request),
                (lambda: None) if is_framed else stream.abort,  # a router drops its own client
            ) as (reply, tokens):
                if not (reply.stream or is_framed):
                    async for _ in tokens:
                        pass
                    return aiohttp_web.Response(body=await _whole(reply), content_type="application/json")
                if is_framed:  # the headers tell the router that the request has reached this worker
                    http_server.extend_write_timeout(request)
                    await stream.begin()
                await _send_tokens(stream, reply, tokens, is_framed)
                body = _closing_events(reply) if reply.stream else await _whole(reply)
                ending = frames.End(200, body, reply.turn, _account(reply.choices, arrived_s))
        except RequestError as error:
            if not stream.has_begun:
                raise
            ending = frames.End(error.status, msgspec.json.encode(web.error_body(error)))
        return await stream.end(frames.encode(ending) if is_framed else ending.as_events())

    return handle


async def _send_tokens(stream: ClientStream, reply: Reply, tokens: Tokens, is_framed: bool) -> None:
    def encode(choice: Choice, text: str) -> bytes:
        events = b"".join(map(web.event, reply.events(choice, text))) if reply.stream else b""
        token = choice.tokens[-1] if choice.first_new_token < len(choice.tokens) else None
        part = frames.Part(choice.index, token, events, choice.prompt.cached_tokens, choice.prompt.transferred_tokens)
        return frames.encode(part) if is_framed else events

    async for choice, text in tokens:
        if choice.is_replaying:
            if reply.stream:
                reply.events(choice, text)  # only to bring the parsers up to date
            await asyncio.sleep(0)
        else:
            is_long = reply.stream and choice.prompt.logprobs
            await stream.write(await asyncio.to_thread(encode, choice, text) if is_long else encode(choice, text))


def _account(choices: Sequence[Choice], arrived_s: float) -> frames.Account | None:
    if not (timings := [timing for choice in choices if (timing := choice.stopwatch.timing(arrived_s))]):
        return None
    return frames.Account(
        max(timings, key=lambda timing: sum(msgspec.structs.astuple(timing))),
        sum(len(choice.request.prompt) for choice in choices),
        sum(choice.prompt.cached_tokens for choice in choices),
        sum(choice.prompt.transferred_tokens for choice in choices),
    )


def _closing_events(reply: Reply) -> bytes:
    return b"".join(map(web.event, reply.closing_events())) + web.END_OF_STREAM


async def _whole(reply: Reply) -> bytes:
    # Log probabilities can take seconds to spell out, and streams and heartbeats share this thread.
    is_long = any(choice.request.logprobs for choice in reply.choices)
    return msgspec.json.encode(await asyncio.to_thread(reply.whole) if is_long else reply.whole())
