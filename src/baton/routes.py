"""A server's routes as one table, from which come its app, its access rules and its OpenAPI document."""

import hmac
import ipaddress
import logging
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal

from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton import web
from baton.config import AccessConfig
from baton.errors import RequestError

logger = logging.getLogger(__name__)

Access = Literal["open", "inference", "admin"]

CALLER_HEADER = "Baton-Caller"
ID_HEADER = "X-Request-ID"
_ID = aiohttp_web.RequestKey("id", str)


@dataclass(frozen=True)
class Route:
    methods: str  # such as "GET POST"
    paths: str  # the name, then any older ones
    handler: Handler
    summary: str = ""
    access: Access = "inference"
    body: Any = None
    reply: Any = None  # the type of its JSON, `str` for plain text, or None for no body
    streams: bool = False
    query: dict[str, Any] = field(default_factory=dict)
    takes_bytes: bool = False  # as well as its JSON body
    text_type: str = "text/plain"  # the media type of a reply that is `str`


class Guard:
    def __init__(self, keys: AccessConfig, host: str) -> None:
        self.keys = keys
        self._is_local = ipaddress.ip_address(host).is_loopback

    def check(self, access: Access, authorization: str) -> None:
        admin_key = self.keys.admin_api_key
        if access == "admin" and admin_key:
            _require(authorization, [admin_key], "--admin-api-key")
        elif access == "admin" and not self._is_local:
            raise RequestError("this route changes state, so off loopback it needs --admin-api-key", status=403)
        elif access != "open" and self.keys.api_key:
            _require(authorization, [*self.keys.api_keys, *filter(None, [admin_key])], "--api-key")


def make_app(routes: Sequence[Route], guard: Guard) -> aiohttp_web.Application:
    app = web.new_app()
    app.on_response_prepare.append(_add_request_id)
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


def log_request(name: str, own_id: str, rid: object, outcome: str) -> None:
    """Every process that handles a request writes one such line."""
    logger.info("request %s%s %s: %s", own_id, f" (rid {str(rid)[:1000]!r})" if rid else "", name, outcome)


def caller_of(authorization: str, on_behalf_of: str = "") -> bytes:
    """Tells tenants apart. A caller may name whom it speaks for, but cannot leave its own key out."""
    return sha256(sha256(_bearer_token(authorization)).digest() + on_behalf_of.encode(errors="replace")).digest()


def _bearer_token(authorization: str) -> bytes:
    scheme, _, token = authorization.partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _require(authorization: str, keys: list[str], flag: str) -> None:
    given = _bearer_token(authorization)
    if not any(hmac.compare_digest(given, key.encode()) for key in keys):
        raise RequestError(f"send the server's {flag} as the header `Authorization: Bearer KEY`", status=401)


def _guarded(route: Route, guard: Guard) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.StreamResponse:
        guard.check(route.access, request.headers.get("Authorization", ""))
        return await route.handler(request)

    return handle


async def _add_request_id(request: aiohttp_web.Request, response: aiohttp_web.StreamResponse) -> None:
    response.headers[ID_HEADER] = request_id(request)
