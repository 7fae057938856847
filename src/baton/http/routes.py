"""A table of routes, from which a server's app, access rules and OpenAPI document are built."""

import asyncio
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton import limits
from baton.core.request import ABORTED
from baton.errors import RequestError
from baton.http import audit, cors, web
from baton.http.access import CALLER_HEADER, KEY_STATUS_HEADER, Access, AccessControl, Caller
from baton.http.access_log import Observer, access_log
from baton.http.principals import Principal

ID_HEADER = "X-Request-ID"
_ID = aiohttp_web.RequestKey("id", str)
_CREDENTIALS = aiohttp_web.RequestKey[dict[str, str]]("credentials")
_PRINCIPAL = aiohttp_web.RequestKey("principal", Principal)


@dataclass(frozen=True)
class Route:
    methods: str  # such as "GET POST"
    paths: str  # the path, then any aliases
    handler: Handler
    summary: str = ""
    access: Access = "inference"
    body: Any = None  # the type of its JSON; this and `reply` may name a type as "module:Type", to defer the import
    reply: Any = None  # the type of its JSON, `str` for plain text, or None for no body
    streams: bool = False
    query: dict[str, Any] = field(default_factory=dict)
    takes_bytes: bool = False  # as well as its JSON body
    text_type: str = "text/plain"  # the media type of a reply that is `str`


def make_app(routes: Sequence[Route], guard: AccessControl, observe: Observer | None = None) -> aiohttp_web.Application:
    app = web.new_app()
    app.middlewares.insert(0, access_log(request_id, observe))
    app.on_response_prepare.append(_add_request_id)
    cors.allow_origins(app, guard.allowed_origins)
    for route in routes:
        for path in route.paths.split():
            resource = app.router.add_resource(path)
            for method in route.methods.split():
                resource.add_route(method, _guarded(route, guard))
    return app


def safe_id(given: str) -> str:
    """The caller's id for a request, if it is safe to repeat in logs and headers, or else a new one."""
    return given if re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", given) else uuid.uuid4().hex


def request_id(request: aiohttp_web.Request) -> str:
    if _ID not in request:
        request[_ID] = safe_id(request.headers.get(ID_HEADER, ""))
    return request[_ID]


def client_ids(rid: object, own_id: str) -> list[str]:
    """The ids by which a client may abort a request. `rid` has not been checked yet, and may be of any size."""
    given = rid[: limits.MAX_CHOICES] if isinstance(rid, list) else [rid]
    return [each[: limits.MAX_NAME_CHARS] if each and isinstance(each, str) else own_id for each in given]


def shown_ids(rid: object) -> str:
    return ", ".join(filter(None, client_ids(rid, "")))


def caller_of(request: aiohttp_web.Request) -> Caller:
    return request[web.CALLER]


def credentials_of(request: aiohttp_web.Request) -> dict[str, str]:
    """The headers that identify the request's caller to a worker."""
    return request[_CREDENTIALS]


def _guarded(route: Route, guard: AccessControl) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        headers = request.headers
        if principal := await guard.find_principal(route.access, headers):
            request[_PRINCIPAL] = principal
        # A route that takes POST as well as GET does more than read.
        is_unsafe_get = request.method == "GET" and "POST" in route.methods
        guard.check_site(route.access, headers, is_unsafe_get=is_unsafe_get, has_key=bool(principal))
        if principal:
            request[web.CALLER] = guard.check_role(route.access, principal)
            request[_CREDENTIALS] = guard.worker_headers(principal)
        else:
            given = guard.authorization(headers)
            on_behalf_of, key_status = headers.get(CALLER_HEADER, ""), headers.get(KEY_STATUS_HEADER, "")
            request[web.CALLER] = guard.check_key(route.access, given, on_behalf_of, key_status)
            request[_CREDENTIALS] = {"Authorization": given} if given and given.isascii() else {}
        return await route.handler(request)

    async def handle_and_audit(request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        status = 500
        try:
            status = (response := await handle(request)).status
            return response
        except (RequestError, aiohttp_web.HTTPException) as error:
            status = error.status
            raise
        except asyncio.CancelledError:
            status = ABORTED
            raise
        finally:
            principal = request.get(_PRINCIPAL) or guard.key_holder(guard.authorization(request.headers))
            audit.log_admin_call(request, request_id(request), principal, status)

    return handle_and_audit if guard.is_audited and route.access == "admin" else handle


async def _add_request_id(request: aiohttp_web.Request, response: aiohttp_web.StreamResponse) -> None:
    response.headers[ID_HEADER] = request_id(request)
