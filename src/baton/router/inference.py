"""The router's routes that run the model."""

import asyncio
import secrets
import time
from contextlib import aclosing
from typing import Any

import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Struct

from baton import frames, web
from baton.drain import Drain
from baton.errors import RequestError, error_message
from baton.router.attempt import Outbound
from baton.router.headers import passed_headers
from baton.router.history import History, Record
from baton.router.relay import Relay
from baton.routes import log_request, request_id
from baton.sessions import SessionParams, Sessions

# What only a router may say to a worker.
_INTERNAL_FIELDS = ("bootstrap_", "session_history", "relay_")
_HEALTH_TIMEOUT_S = 20.0
_MAX_COLONS = 4
_PROMPT_ONLY_PATHS = ("/v1/embeddings", "/encode")


class _Noted(Struct):
    """The fields that matter to the router. The rest pass through unparsed."""

    stream: bool | None = None
    session_params: SessionParams | None = None
    rid: Any = None
    model: Any = None
    lora_path: Any = None

    def adapter_names(self) -> set[str]:
        """Every name that may be an adapter's. `model` may be one, or MODEL:ADAPTER, and either may have colons."""
        paths = self.lora_path if isinstance(self.lora_path, list) else [self.lora_path]
        words = self.model.split(":", _MAX_COLONS) if isinstance(self.model, str) else []
        return {name for name in paths if isinstance(name, str)} | {":".join(words[at:]) for at in range(len(words))}


class _Abort(Struct):
    rid: str | None = None
    abort_all: bool | None = None


class Inference:
    def __init__(self, relay: Relay, sessions: Sessions, history: History, own_headers: dict[str, str]) -> None:
        self.drain = Drain("router")
        self._relay = relay
        self._sessions = sessions
        self._history = history
        self._own_headers = own_headers

    async def generate(self, request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        started_s, raw_body = time.monotonic(), await web.read_body(request)
        noted, given = web.parse(raw_body, _Noted), web.parse(raw_body, dict[str, msgspec.Raw])
        fields: dict[str, object] = {name: raw for name, raw in given.items() if not name.startswith(_INTERNAL_FIELDS)}
        fields |= {"relay_seed": secrets.randbits(63), "relay_created": int(time.time())}
        session = self._sessions.continuation(noted.session_params) if request.path == "/generate" else None
        if session:
            fields |= {"session_params": None, "session_history": session.history}
        needs_decode = request.path not in _PROMPT_ONLY_PATHS
        record = Record(request.path, started_s)
        outbound = Outbound(request.path, fields, passed_headers(request), record)
        response, outcome = web.stream_response(web.EVENT_STREAM), "the client left"
        ids = [str(rid or request_id(request)) for rid in (noted.rid if isinstance(noted.rid, list) else [noted.rid])]
        self.drain.check()
        self.drain.active += 1
        try:
            answer = self._relay.answer(outbound, ids, noted.adapter_names(), needs_decode=needs_decode)
            async with aclosing(answer) as received:
                while isinstance(frame := await anext(received), frames.Part):
                    self._history.note_part(record, frame, time.monotonic())
                    if noted.stream and needs_decode:
                        if not response.prepared:
                            await response.prepare(request)
                        await response.write(frame.events)
            outcome, record.status = str(frame.status), frame.status
            if session and frame.turn:
                session.record(frame.turn)
            if not response.prepared:
                return web.body_response(frame.body, frame.status)
            await response.write_eof(frame.as_events())
            return response
        finally:
            self.drain.active -= 1
            self._history.note_end(record, time.monotonic())
            log_request(
                request.path, request_id(request), noted.rid, f"{outcome}, in {time.monotonic() - started_s:.3f} s"
            )

    async def note_abort(self, request: aiohttp_web.Request) -> None:
        body = web.parse(await web.read_body(request), _Abort)
        if body.abort_all or body.rid:
            self._relay.abort("" if body.abort_all else body.rid or "")

    async def health_generate(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self.drain.check()
        try:
            await asyncio.wait_for(self.make_one_token(), _HEALTH_TIMEOUT_S)
        except TimeoutError:
            raise RequestError(f"no token was made in {_HEALTH_TIMEOUT_S:.0f} s", status=503) from None
        return aiohttp_web.Response()

    async def make_one_token(self, *, must_split: bool = False) -> None:
        fields: dict[str, object] = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}, "log_metrics": False}
        *_, end = [
            frame
            async for frame in self._relay.answer(
                Outbound("/generate", fields, self._own_headers), must_split=must_split
            )
        ]
        assert isinstance(end, frames.End)
        if end.status != 200:
            raise RequestError(f"a request failed: {error_message(end.body)}", status=503)
