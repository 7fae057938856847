"""The handlers that open and close sessions, for both a worker and a router."""

from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler

from baton.http import web
from baton.http.routes import caller_of
from baton.http.sessions import CloseSession, OpenSession, SessionStore


def session_handlers(sessions: SessionStore) -> dict[str, Handler]:
    async def open_session(request: aiohttp_web.Request) -> aiohttp_web.Response:
        body = web.parse(await web.read_body(request) or b"{}", OpenSession)
        return web.json_response(sessions[caller_of(request).owner].open(body.session_id))

    async def close_session(request: aiohttp_web.Request) -> aiohttp_web.Response:
        body = web.parse(await web.read_body(request), CloseSession)
        sessions[caller_of(request).owner].close(body.session_id)
        return aiohttp_web.Response()

    return {"/open_session": open_session, "/close_session": close_session}
