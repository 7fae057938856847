"""How each API frames its events and words its errors. Workers and routers both choose by the request's path."""

from typing import Any

import msgspec

from baton.errors import RequestError, error_message

Json = dict[str, Any]

MESSAGES_PATH = "/v1/messages"
RESPONSES_PATH = "/v1/responses"

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = _ERROR_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


class Dialect:
    """OpenAI's chat and completions, whose errors Baton's other routes share."""

    end_of_stream = b"data: [DONE]\n\n"
    ping = b": ping\n\n"  # a comment, which readers of server-sent events skip

    def frame(self, event: Json, encoded: bytes | None = None) -> bytes:
        return b"data: %b\n\n" % (encoded or msgspec.json.encode(event))

    def error_body(self, error: RequestError) -> Json:
        kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.status}}

    def error_events(self, error: RequestError, first_event: bytes, event_count: int) -> bytes:
        """The end of a stream that has failed after these events."""
        return self.frame(self.error_body(error)) + self.end_of_stream


class _SGLang(Dialect):
    ping = b""  # its clients read every line as JSON


class _NamedEvents(Dialect):
    end_of_stream = b""

    def frame(self, event: Json, encoded: bytes | None = None) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event, encoded))


class _Anthropic(_NamedEvents):
    ping = b'event: ping\ndata: {"type":"ping"}\n\n'

    def error_body(self, error: RequestError) -> Json:
        kind = _ANTHROPIC_ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}


class _Responses(_NamedEvents):
    def error_events(self, error: RequestError, first_event: bytes, event_count: int) -> bytes:
        """The `openai` package raises on the first event's `error` key, and Codex reads the second event."""
        body = self.error_body(error)
        detail = {"code": body["error"]["type"], "message": error.message, "param": error.field}
        events = self.frame({"type": "error", "sequence_number": event_count, **detail, **body})
        if first_event:
            response = msgspec.json.decode(first_event.partition(b"data: ")[2])["response"]
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            response |= {"status": "failed", "error": {"code": code, "message": error.message}}
            events += self.frame({"type": "response.failed", "sequence_number": event_count + 1, "response": response})
        return events


OPENAI, ANTHROPIC = Dialect(), _Anthropic()
_BY_PATH = {MESSAGES_PATH: ANTHROPIC, RESPONSES_PATH: _Responses(), "/generate": _SGLang()}


def dialect_of(path: str) -> Dialect:
    return _BY_PATH.get("/".join(path.split("/")[:3]), OPENAI)


def error_from(status: int, body: bytes) -> RequestError:
    """A worker's error, in any dialect."""
    try:
        field = msgspec.json.decode(body)["error"]["param"]
    except (msgspec.DecodeError, LookupError, TypeError):
        field = None
    return RequestError(error_message(body), field=field, status=status)
