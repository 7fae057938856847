"""The headers of the router's requests to workers."""

from aiohttp import web as aiohttp_web

from baton.http.access import KEY_STATUS_HEADER
from baton.http.routes import ID_HEADER, authorization_of, caller_of, request_id


def key_headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def passed_headers(request: aiohttp_web.Request) -> dict[str, str]:
    """The client's headers that are forwarded with its request."""
    authorization, key_status = authorization_of(request), caller_of(request).key_status
    return {
        ID_HEADER: request_id(request),
        **({"Authorization": authorization} if authorization.isascii() and authorization else {}),
        **({KEY_STATUS_HEADER: key_status} if key_status else {}),
    }
