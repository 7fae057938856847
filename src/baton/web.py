"""What all of Baton's HTTP servers share: JSON in and out, event streams, and errors in OpenAI's shape."""

import asyncio
import logging
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from baton import net
from baton.errors import RequestError
from baton.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH

logger = logging.getLogger(__name__)

BYTES = "application/octet-stream"
EVENT_STREAM = "text/event-stream"
END_OF_STREAM = b"data: [DONE]\n\n"
_SHUTDOWN_GRACE_S = 1.0
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")
_NOT_MARKS = bytes(set(range(256)) - set(b'[{]}"'))

Body = TypeVar("Body")


def new_app() -> web.Application:
    return web.Application(middlewares=[_answer_errors], client_max_size=MAX_BODY_BYTES)


@asynccontextmanager
async def serving(app: web.Application, sock: socket.socket) -> AsyncIterator[None]:
    """Serve `app` for the length of the block. A client that leaves cancels its handler."""
    net.listen(sock)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=_SHUTDOWN_GRACE_S
    )
    await runner.setup()
    try:
        await web.SockSite(runner, sock, backlog=socket.SOMAXCONN).start()
        yield
    finally:
        await runner.cleanup()


async def read_body(request: web.Request) -> bytes:
    too_large = RequestError(f"the body is over the limit of {MAX_BODY_BYTES} bytes", status=413)
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise RequestError("the body cannot be read: its encoding is damaged") from None
    if _is_too_deep(body):
        raise RequestError(f"the body's JSON is nested deeper than the limit of {MAX_JSON_DEPTH}")
    return body


async def read_chunks(request: web.Request, limit_bytes: int, silence_s: float) -> AsyncIterator[bytes]:
    """A body that is too large to be held in memory."""
    too_large = RequestError(f"the body is over the limit of {limit_bytes} bytes", status=413)
    if (request.content_length or 0) > limit_bytes:
        raise too_large
    size_bytes = 0
    try:
        while chunk := await asyncio.wait_for(request.content.readany(), silence_s):
            if (size_bytes := size_bytes + len(chunk)) > limit_bytes:
                raise too_large
            yield chunk
    except TimeoutError:
        raise RequestError(f"no more of the body has come for {silence_s:.0f} s", status=408) from None
    except web.RequestPayloadError:
        raise RequestError("the body cannot be read: its encoding is damaged") from None


def _is_too_deep(body: bytes) -> bool:
    if body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return False
    import numpy as np  # a router needs it for nothing else

    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_STEPS, _NOT_MARKS), np.int8)
    outside_strings = ~np.logical_xor.accumulate(marks == 0)
    return bool(marks[outside_strings].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH)


def parse(body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid_field(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None


def convert(fields: dict[str, Any], kind: type[Body], *, strict: bool = True) -> Body:
    """As `parse`, for fields that did not come as JSON. Unless `strict`, text may stand for numbers and truth."""
    try:
        return msgspec.convert(fields, kind, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise _invalid_field(error) from None


def _invalid_field(error: msgspec.ValidationError) -> RequestError:
    problem, _, place = str(error).partition(" - at `")
    path = place.rpartition("$")[2].strip(".`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        path = f"{path}.{missing[1]}".lstrip(".")
        return RequestError(f"{path} is required", field=path)
    if bound := re.fullmatch(r"Expected `\w+` (of length )?<= (.*)", problem):
        return RequestError(f"{path} is over the limit of {bound[2]}{' in length' * bool(bound[1])}", field=path)
    return RequestError(f"{path or 'the body'} is not valid: {problem}", field=path or None)


def body_response(body: bytes, status: int = 200, content_type: str = "application/json") -> web.Response:
    return web.Response(body=body, status=status, content_type=content_type, headers=_HEADERS_BY_STATUS.get(status))


def json_response(value: Any, status: int = 200) -> web.Response:
    return body_response(msgspec.json.encode(value), status)


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.status}}


def error_response(error: RequestError) -> web.Response:
    return json_response(error_body(error), error.status)


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def stream_response(content_type: str) -> web.StreamResponse:
    return web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        failure = error
    except web.HTTPException as error:
        response = error_response(RequestError(f"{error.reason}: {request.method} {request.path}", status=error.status))
        response.headers.extend({"Allow": error.headers["Allow"]} if "Allow" in error.headers else {})
        return response
    except ConnectionResetError:  # the client left in the middle of a write
        return web.Response(status=499)
    except Exception:
        logger.exception("a handler failed")
        failure = RequestError("an internal error; the server's log has the details", status=500)
    return error_response(failure)


# SGLang's routers try gRPC on every worker's HTTP port, which would log a traceback each time.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
