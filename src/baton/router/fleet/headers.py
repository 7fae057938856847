"""The headers of the router's requests to workers."""

from aiohttp import web as aiohttp_web

from baton.http.access import KEY_STATUS_HEADER
from baton.http.routes import ID_HEADER, caller_of, credentials_of, request_id


def key_headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def passed_headers(request: aiohttp_web.Request) -> dict[str, str]:
    """The headers that go with a client's request."""
    key_status = caller_of(request).key_status
    return {
        ID_HEADER: request_id(request),
        **credentials_of(request),
        **({KEY_STATUS_HEADER: key_status} if key_status else {}),
    }
