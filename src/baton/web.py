"""What all of Baton's HTTP servers share: JSON in and out, event streams, and errors in OpenAI's shape."""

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

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 * 2**20
END_OF_STREAM = b"data: [DONE]\n\n"
_SHUTDOWN_GRACE_S = 1.0
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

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
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise RequestError("the body cannot be read: its encoding is damaged") from None


def parse(body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None


def invalid_field(error: msgspec.ValidationError) -> RequestError:
    problem, _, place = str(error).partition(" - at `")
    path = place.rpartition("$")[2].strip(".`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        path = f"{path}.{missing[1]}".lstrip(".")
        return RequestError(f"{path} is required", field=path)
    return RequestError(f"{path or 'the body'} is not valid: {problem}", field=path or None)


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": error.status}}


def error_response(error: RequestError) -> web.Response:
    response = json_response(error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


async def open_event_stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)
    return response


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        failure = error
    except web.HTTPException as error:
        failure = RequestError(f"{error.reason}: {request.method} {request.raw_path}", status=error.status)
    except ConnectionResetError:  # the client left in the middle of a write
        return web.Response(status=499)
    except Exception:
        logger.exception("a handler failed")
        failure = RequestError("an internal error; the server's log has the details", status=500)
    return error_response(failure)


# SGLang's routers try gRPC on every worker's HTTP port, which would log a traceback each time.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
