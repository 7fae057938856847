"""One log line for each request that runs the model, and for each other request that fails, with the reason."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import msgspec
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler, Middleware

from baton.core.request import ABORTED

logger = logging.getLogger(__name__)

# Called with each request's method, route, status and seconds.
Observer = Callable[[str, str, int, float], None]

_SHOWN_CHARS = 1000
# Each request has a task of its own. A stream that fails has a status of 200, and this has the real one.
_logged_status = ContextVar[int | None]("logged_status", default=None)


def log_request(route: str, own_id: str, client_ids: str, status: int, outcome: str, duration_s: float) -> None:
    _logged_status.set(status)
    given = client_ids[:_SHOWN_CHARS]
    fields = {"request_id": own_id, "rid": given or None, "route": route, "status": status, "duration_s": duration_s}
    logger.log(
        logging.WARNING if status >= 500 else logging.INFO,
        "request %s%s %s: %s, in %.3f s",
        *(own_id, f" (rid {given!r})" if given else "", route, outcome, duration_s),
        extra={"fields": fields},
    )


def access_log(id_of: Callable[[aiohttp_web.Request], str], observe: Observer | None) -> Middleware:
    @aiohttp_web.middleware
    async def log_and_observe(request: aiohttp_web.Request, handler: Handler) -> aiohttp_web.StreamResponse:
        started_s, status, resource = time.monotonic(), 500, request.match_info.route.resource
        # Neither is the client's own text, of which there would be no end as labels.
        method, route = (request.method, resource.canonical) if resource else ("other", "other")
        _logged_status.set(None)
        try:
            response = await handler(request)
            if (status := response.status) >= 400 and _logged_status.get() is None:
                outcome = f"{status} {_reason(response)[:_SHOWN_CHARS]!r}"
                log_request(route, id_of(request), "", status, outcome, time.monotonic() - started_s)
            return response
        except asyncio.CancelledError:
            status = ABORTED
            raise
        finally:
            if observe:
                observe(method, route, _logged_status.get() or status, time.monotonic() - started_s)

    return log_and_observe


def _reason(response: aiohttp_web.StreamResponse) -> str:
    """From the body of an error in any dialect, or of an admin route's result."""
    try:
        body = msgspec.json.decode(getattr(response, "body", None) or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, TypeError):
        body = {}
    error = body["error"] if isinstance(body.get("error"), dict) else body
    return str(error.get("message") or error.get("error_message") or response.reason)
