"""The router's routes that run the model."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Struct

from baton import limits
from baton.api.endpoints import PROMPT_ONLY_PATHS, SCORE_PROBE
from baton.errors import RequestError, error_message
from baton.http import frames, web
from baton.http.access import Caller
from baton.http.access_log import log_request
from baton.http.client_stream import SLICE_BYTES, ClientNotReading
from baton.http.dialects import RESPONSES_PATH, error_from
from baton.http.drain import Drain
from baton.http.event_stream import EventStream
from baton.http.routes import caller_of, client_ids, request_id, shown_ids
from baton.http.seeds import default_seed
from baton.http.sessions import SessionParams, SessionStore
from baton.http.stored_responses import ResponseStore
from baton.router.fleet.gate import GateTicket
from baton.router.fleet.headers import passed_headers
from baton.router.proxy.attempt import ForwardedRequest, Frames, error_frame
from baton.router.proxy.failover import Failover
from baton.router.proxy.history import History, RequestRecord

# Prefixes of the fields that only a router may send to a worker. They are dropped from clients' bodies.
_INTERNAL_FIELDS = ("bootstrap_", "session_history", "relay_")
_HEALTH_TIMEOUT_S = 20.0
_MAX_COLONS = 4

# Answers a request for `/v1/responses` in rounds, each of which it asks of the workers.
ToolRunner = Callable[[Callable[[ForwardedRequest], Frames], ForwardedRequest, GateTicket], Frames]


class _RoutedFields(Struct):
    """The fields that matter to the router. The rest pass through unparsed."""

    stream: bool | None = None
    session_params: SessionParams | None = None
    rid: Any = None
    model: Any = None
    lora_path: Any = None

    def adapter_names(self) -> set[str]:
        """Every name that may be an adapter's. `model` may be one, or MODEL:ADAPTER, and either may have colons."""
        paths = self.lora_path[: limits.MAX_CHOICES] if isinstance(self.lora_path, list) else [self.lora_path]
        words = self.model.split(":", _MAX_COLONS) if isinstance(self.model, str) else []
        return {name for name in paths if isinstance(name, str)} | {":".join(words[at:]) for at in range(len(words))}


class _Abort(Struct):
    rid: str | None = None
    abort_all: bool | None = None


@dataclass(eq=False)
class _ActiveRequest:
    caller: Caller
    ids: Sequence[str]
    ticket: GateTicket
    shutdown: asyncio.Timeout  # expires when the router stops


class InferenceRoutes:
    def __init__(
        self,
        failover: Failover,
        sessions: SessionStore,
        responses: ResponseStore,
        history: History,
        on_end: Callable[[RequestRecord], None],
        own_headers: dict[str, str],
        run_tools: ToolRunner | None = None,
    ) -> None:
        self.drain = Drain("router")
        self._failover = failover
        self._sessions = sessions
        self._responses = responses
        self._history = history
        self._on_end = on_end
        self._own_headers = own_headers
        self._run_tools = run_tools
        self._request_numbers = count()
        self._active: set[_ActiveRequest] = set()

    async def generate(self, request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        started_s, caller = time.monotonic(), caller_of(request)
        routed, fields = _read_fields(await web.read_body(request))
        workers = self._failover.fleet.workers
        random_seed = next((each.info.random_seed for each in workers if each.info.random_seed is not None), None)
        fields["relay_seed"] = default_seed(random_seed, next(self._request_numbers))  # the same for every attempt
        sessions = self._sessions[caller.owner]
        session = sessions.continuation(routed.session_params) if request.path == "/generate" else None
        if session:
            fields |= {"session_params": None, "session_history": session.history}
        store = self._responses.resolve(request, fields) if request.path == RESPONSES_PATH else None
        record = RequestRecord(request.path, started_s)
        forwarded = ForwardedRequest(request.path, fields, passed_headers(request), record, caller.owner)
        stream, outcome = EventStream(request), "the client left"
        ticket = GateTicket(routed.adapter_names(), stream.abort)
        active = _ActiveRequest(caller, client_ids(routed.rid, request_id(request)), ticket, asyncio.timeout(None))
        self.drain.check()
        self.drain.active += 1
        self._history.active.add(record)
        try:
            with stream.pinging(bool(routed.stream) and request.path not in PROMPT_ONLY_PATHS):
                end = await self._relay_answer(active, forwarded, stream if routed.stream else None)
            outcome = str(end.status) if end.status == 200 else f"{end.status} {error_message(end.body)!r}"
            record.status = end.status
            if session and end.turn:
                session.record(end.turn)
            if store and end.stored:  # before the last event, on which the client may send its next request
                store(end.stored)
            if end.status != 200:
                error = error_from(end.status, end.body)
                return await stream.fail(error) if stream.has_begun else web.error_response(error, request.path)
            if not stream.has_begun and len(end.body) > SLICE_BYTES:
                stream.response.content_type, stream.response.content_length = "application/json", len(end.body)
                return await stream.end(end.body)
            return await stream.end(end.body) if stream.has_begun else web.body_response(end.body)
        except ClientNotReading as error:
            outcome = str(error)
            raise
        except ConnectionError:
            raise
        except Exception as error:
            record.status, reason = (
                (error.status, error.message) if isinstance(error, RequestError) else (500, "a fault")
            )
            outcome = f"{record.status} {reason!r}"
            raise
        finally:
            self.drain.active -= 1
            self._history.note_end(record, time.monotonic())
            self._on_end(record)
            duration_s = time.monotonic() - started_s
            log_request(request.path, request_id(request), shown_ids(routed.rid), record.status, outcome, duration_s)

    def abort(self, id_prefix: str, caller: Caller) -> None:
        for active in self._active:
            if not caller.may_abort(active.caller):
                continue
            are_named = [each.startswith(id_prefix) for each in active.ids]
            if all(are_named):
                active.ticket.abort()
            elif any(are_named):  # its other prompts go on, at their client's pace
                active.ticket.stop_retries()

    async def note_abort(self, request: aiohttp_web.Request) -> None:
        body = web.parse(await web.read_body(request), _Abort)
        if body.abort_all or body.rid:
            self.abort("" if body.abort_all else body.rid or "", caller_of(request))

    def shut_down(self) -> None:
        """End every request with an error, which a stream gets as its last event."""
        self.drain.is_draining = True
        for active in self._active:
            active.ticket.abort()
            active.shutdown.reschedule(asyncio.get_running_loop().time())

    async def _relay_answer(
        self, active: _ActiveRequest, forwarded: ForwardedRequest, stream: EventStream | None
    ) -> frames.End:
        needs_decode = forwarded.path not in PROMPT_ONLY_PATHS
        ask = partial(self._failover.answer, ticket=active.ticket, needs_decode=needs_decode)
        if self._run_tools and forwarded.path == RESPONSES_PATH:
            answer = self._run_tools(ask, forwarded, active.ticket)
        else:
            answer = ask(forwarded)
        self._active.add(active)
        try:
            async with active.shutdown, aclosing(answer) as received:
                while isinstance(frame := await anext(received), frames.Part):
                    self._history.note_part(forwarded.record, frame, time.monotonic())
                    if stream and needs_decode:
                        await stream.write(frame.events)
                return frame
        except TimeoutError:
            return error_frame(RequestError("the router is shutting down", status=503))
        finally:
            self._active.remove(active)

    async def health_generate(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self.drain.check()
        try:
            await asyncio.wait_for(self.make_one_token(), _HEALTH_TIMEOUT_S)
        except TimeoutError:
            raise RequestError(f"no token was made in {_HEALTH_TIMEOUT_S:.0f} s", status=503) from None
        return aiohttp_web.Response()

    async def make_one_token(self, *, must_split: bool = False) -> None:
        """With a model that generates nothing, this makes one score."""
        generates = not any(worker.info.is_embedding for worker in self._failover.fleet.workers)
        fields: dict[str, object] = (
            {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}} if generates else {**SCORE_PROBE}
        )
        probe = ForwardedRequest(
            "/generate" if generates else "/v1/score", fields | {"log_metrics": False}, self._own_headers
        )
        *_, end = [
            frame
            async for frame in self._failover.answer(probe, GateTicket(), must_split=must_split, needs_decode=generates)
        ]
        assert isinstance(end, frames.End)
        if end.status != 200:
            raise RequestError(f"a request failed: {error_message(end.body)}", status=503)


def _read_fields(body: bytearray) -> tuple[_RoutedFields, dict[str, object]]:
    """Returns the router's own fields and those to forward. Every attempt gets the time set here."""
    given = web.parse(body, dict[str, msgspec.Raw])
    own = {name: given[name] for name in given.keys() & _RoutedFields.__struct_fields__}
    for name, raw in own.items():
        if len(raw) > limits.MAX_ROUTED_FIELD_BYTES:
            raise RequestError(f"{name} is over the limit of {limits.MAX_ROUTED_FIELD_BYTES} bytes", field=name)
    routed = web.parse(msgspec.json.encode(own), _RoutedFields)
    fields: dict[str, object] = {name: raw for name, raw in given.items() if not name.startswith(_INTERNAL_FIELDS)}
    now = int(time.time())
    entry = {"relay_created": now, "relay_utc_offset_s": time.localtime(now).tm_gmtoff}
    return routed, fields | entry
