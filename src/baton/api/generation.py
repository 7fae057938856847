"""The HTTP handler that every generating route shares."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton import web
from baton.api.call import Call
from baton.api.envelope import Envelope
from baton.api.reply import Reply
from baton.engine.choice import Choice
from baton.engine.worker import Worker
from baton.errors import RequestError

Body = TypeVar("Body")


def generation_handler(worker: Worker, kind: type[Body], prepare: Callable[[Body, Call], Awaitable[Reply]]) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        raw_body = await web.read_body(request)
        envelope = web.parse(raw_body, Envelope)
        first_meeting = envelope.meetings(1) if worker.role != "unified" else []
        prompt_only = bool(first_meeting) and worker.role == "prefill"
        call = Call(worker.model, uuid.uuid4().hex, envelope.default_seed, prompt_only)
        try:
            reply = await prepare(web.parse(raw_body, kind), call)
            meetings = envelope.meetings(len(reply.choices)) if first_meeting else []
        except RequestError as error:
            if first_meeting:
                worker.refuse(first_meeting[0], error)
            raise
        async with aclosing(worker.generate(reply.choices, meetings)) as tokens:
            if reply.stream:
                return await _stream(request, reply, tokens)
            async for _ in tokens:
                pass
            # Log probabilities can take seconds to spell out, and streams and heartbeats share this thread.
            is_long = any(choice.request.logprobs for choice in reply.choices)
            return web.json_response(await asyncio.to_thread(reply.whole) if is_long else reply.whole())

    return handle


async def _stream(
    request: aiohttp_web.Request, reply: Reply, tokens: AsyncGenerator[tuple[Choice, str], None]
) -> aiohttp_web.StreamResponse:
    def encoded_events(choice: Choice, text: str) -> bytes:
        return b"".join(map(web.event, reply.events(choice, text)))

    token: tuple[Choice, str] | None = await anext(tokens)  # before the headers, so an early failure has its status
    response = await web.open_event_stream(request)
    try:
        while token is not None:
            is_long = bool(token[0].prompt.logprobs)
            await response.write(await asyncio.to_thread(encoded_events, *token) if is_long else encoded_events(*token))
            token = await anext(tokens, None)
        ending = reply.closing_events()
    except RequestError as error:
        ending = [web.error_body(error)]
    await response.write_eof(b"".join(map(web.event, ending)) + web.END_OF_STREAM)
    return response
