"""JSON over aiohttp for all of Baton's servers: reading bodies, and writing replies and errors."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from baton.errors import RequestError
from baton.http.access import Caller
from baton.http.body_budget import PARSE_PAUSE_S, BodyBudget
from baton.http.dialects import OPENAI, dialect_of
from baton.http.json_scan import JsonScan
from baton.limits import MAX_BODY_BYTES, MAX_BODY_FIELDS, MAX_SILENCE_SECONDS

logger = logging.getLogger(__name__)

BYTES = "application/octet-stream"
EVENT_STREAM = "text/event-stream"
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_CHUNK_BYTES = 2**16
_LARGE_BODY_BYTES = 2**22

Body = TypeVar("Body")


CALLER = web.RequestKey("caller", Caller)
_BODY = web.RequestKey("body", bytearray)
_BUDGET = web.AppKey("budget", BodyBudget)


def new_app() -> web.Application:
    app = web.Application(middlewares=[_errors_to_json])
    app[_BUDGET] = BodyBudget()
    return app


async def read_body(request: web.Request) -> bytearray:
    """Read a JSON body, and refuse one that would be slow to parse. Later calls return the same bytes."""
    if _BODY not in request:
        scan, body = JsonScan(), bytearray()
        async for chunk in read_chunks(request, MAX_BODY_BYTES, MAX_SILENCE_SECONDS):
            if body:
                await asyncio.sleep(0)  # yield, since all of a compressed body may be ready at once
            scan.feed(chunk)
            if scan.fields > MAX_BODY_FIELDS:
                raise RequestError(f"the body is over the limit of {MAX_BODY_FIELDS} fields")
            _charge(request, scan.memory_bytes)
            body += chunk  # joining the chunks at the end would hold up the event loop
        if scan.memory_bytes > _LARGE_BODY_BYTES:
            await request.app[_BUDGET].wait_to_parse()
        request[_BODY] = body
    return request[_BODY]


def _charge(request: web.Request, total_bytes: int) -> None:
    request.app[_BUDGET].charge(request, request.get(CALLER, Caller()).owner, total_bytes)


def charge_more(request: web.Request, size_bytes: int) -> None:
    """For memory that a request takes beyond its own body's. Raises a 503 if there is no room."""
    request.app[_BUDGET].charge_more(request, request.get(CALLER, Caller()).owner, size_bytes)


async def yield_after_parse(size_bytes: int) -> None:
    """Pause between two passes over a large body. A token needs several event loop iterations to reach its client."""
    if size_bytes > _LARGE_BODY_BYTES:
        await asyncio.sleep(PARSE_PAUSE_S)


async def read_chunks(request: web.Request, limit_bytes: int, silence_s: float) -> AsyncIterator[bytes]:
    too_large = RequestError(f"the body is over the limit of {limit_bytes} bytes", status=413)
    if (request.content_length or 0) > limit_bytes:
        raise too_large
    size_bytes = 0
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(silence_s):
                chunk = await request.content.read(_CHUNK_BYTES)
            if (size_bytes := size_bytes + len(chunk)) > limit_bytes:
                raise too_large
            yield chunk
    except TimeoutError:
        raise RequestError(f"no more of the body has come for {silence_s:.0f} s", status=408) from None
    except web.RequestPayloadError:
        raise RequestError("the body cannot be read: its encoding is damaged") from None


def parse(body: bytes | bytearray, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise _invalid_field(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None


def convert(fields: dict[str, Any], kind: type[Body], *, strict: bool = True) -> Body:
    """Like `parse`, for fields that did not come as JSON. Unless `strict`, strings may stand for numbers and bools."""
    try:
        return msgspec.convert(fields, kind, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise _invalid_field(error) from None


def convert_field(value: Any, kind: Any, field: str) -> Any:
    """For a field whose type depends on another field."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _invalid_field(error, field) from None


def _invalid_field(error: msgspec.ValidationError, parent: str = "") -> RequestError:
    problem, _, place = str(error).partition(" - at `")
    path = (parent + place.rpartition("$")[2]).strip(".`").removesuffix("[...]")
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
    return OPENAI.error_body(error)


def error_response(error: RequestError, path: str = "") -> web.Response:
    """In the dialect of the route at this path."""
    return json_response(dialect_of(path).error_body(error), error.status)


@web.middleware
async def _errors_to_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        failure = error
    except web.HTTPException as error:
        failure = RequestError(f"{error.reason}: {request.method} {request.path}", status=error.status)
        response = error_response(failure, request.path)
        response.headers.extend({"Allow": error.headers["Allow"]} if "Allow" in error.headers else {})
        return response
    except ConnectionResetError:  # the client left in the middle of a write
        return web.Response(status=499)
    except Exception:
        logger.exception("a handler failed")
        failure = RequestError("an internal error; the server's log has the details", status=500)
    finally:
        _charge(request, 0)
    return error_response(failure, request.path)
