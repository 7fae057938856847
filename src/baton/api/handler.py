"""The HTTP handler shared by all routes that run the model."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

import msgspec
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton.api import large_body, lazy_json
from baton.api.call import CallContext
from baton.api.endpoints import PROMPT_ONLY_PATHS
from baton.api.reply import Reply
from baton.api.routing_fields import RoutingFields
from baton.api.service import Service, Tokens
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.http import frames, server, web
from baton.http.client_stream import ClientStream
from baton.http.dialects import Dialect, dialect_of
from baton.http.event_stream import EventStream
from baton.http.routes import caller_of, request_id
from baton.http.stored_responses import ResponseStore
from baton.runtime.tasks import TimeSlice

Body = TypeVar("Body", bound=msgspec.Struct)

_WRITE_BYTES = 2**17


def generation_handler(
    service: Service,
    kind: type[Body],
    prepare: Callable[[Body, CallContext], Awaitable[Reply]],
    responses: ResponseStore | None = None,
) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        arrived_s, raw_body = time.monotonic(), await web.read_body(request)
        routing_fields = await large_body.parse(raw_body, RoutingFields)
        is_framed, dialect = request.headers.get("Accept") == frames.CONTENT_TYPE, dialect_of(request.path)
        events, store = EventStream(request), None
        stream = ClientStream(request, frames.CONTENT_TYPE) if is_framed else events
        if responses and not is_framed:  # a router keeps its own
            fields = web.parse(raw_body, dict[str, msgspec.Raw])
            store = responses.resolve(request, fields)
            raw_body = bytearray(msgspec.json.encode(fields))

        async def parse_and_prepare(call: CallContext) -> Reply:
            return await prepare(await large_body.parse(raw_body, kind), call)

        async def request_prefill() -> None:
            await stream.write(frames.encode(frames.NeedsPrefill()))

        async def answer(reply: Reply, tokens: Tokens) -> frames.End:
            if is_framed:  # the headers tell the router that the request has reached this worker
                server.extend_write_timeout(request)
                await stream.begin()
            await _send_tokens(stream, reply, tokens, dialect, is_framed)
            if reply.stream:
                pieces = chain(lazy_json.encode_events(reply.closing_events(), dialect), [dialect.end_of_stream])
            else:
                pieces = chain(lazy_json.encode(reply.lazy_whole()))
                if not is_framed:
                    stream.response.content_type = "application/json"
            if store and reply.stored:
                store(reply.stored)
            body = await _send_all_but_last(stream, pieces, is_framed)
            return frames.End(200, body, reply.turn, _report(reply.choices, arrived_s), reply.stored)

        try:
            with events.pinging(
                routing_fields.stream is True and not is_framed and request.path not in PROMPT_ONLY_PATHS
            ):
                async with service.run_call(
                    request.path,
                    request_id(request),
                    routing_fields,
                    parse_and_prepare,
                    caller_of(request),
                    (lambda: None) if is_framed else stream.abort,  # a router drops its own client
                    request_prefill if is_framed else None,
                ) as (reply, tokens):
                    ending = await answer(reply, tokens)
        except RequestError as error:
            if not stream.has_begun:
                raise
            if not is_framed:
                return await events.fail(error)
            ending = frames.End(error.status, msgspec.json.encode(web.error_body(error)))
        if is_framed:
            return await stream.end(frames.encode(ending))
        return await stream.end(ending.body) if stream.has_begun or reply.stream else web.body_response(ending.body)

    return handle


async def _send_tokens(stream: ClientStream, reply: Reply, tokens: Tokens, dialect: Dialect, is_framed: bool) -> None:
    replay_slice = TimeSlice()
    async for choice, text in tokens:
        if not (reply.stream or is_framed):
            continue
        events = reply.lazy_events(choice, text) if reply.stream else []  # replayed tokens advance the reply too
        if choice.is_replaying:
            await replay_slice.yield_if_spent()
            continue
        data = await _send_all_but_last(stream, lazy_json.encode_events(events, dialect), is_framed) if events else b""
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
    """The request's timings for the router. A later sample's wait for the first one's pages counts as prefill."""
    if not (timings := [timing for choice in choices if (timing := choice.timings.timing(arrived_s))]):
        return None
    firsts = [choice for choice in choices if choice.request.choice == 0]
    slowest = max(timings, key=lambda timing: sum(msgspec.structs.astuple(timing)))
    queue_s = min(timing.queue_s for timing in timings)
    return frames.WorkerReport(
        msgspec.structs.replace(slowest, queue_s=queue_s, prefill_s=slowest.prefill_s + slowest.queue_s - queue_s),
        sum(len(choice.request.prompt) for choice in firsts),
        sum(choice.prompt.cached_tokens for choice in firsts),
        sum(choice.prompt.transferred_tokens for choice in firsts),
        min(choice.timings.full_s for choice in choices),
    )
