"""The routes that open and close sessions, on a worker and on a router alike."""

from aiohttp import web as aiohttp_web

from baton.http import web
from baton.http.routes import Route, caller_of
from baton.http.sessions import CloseSession, Name, OpenSession, SessionStore


def session_routes(sessions: SessionStore) -> list[Route]:
    async def open_session(request: aiohttp_web.Request) -> aiohttp_web.Response:
        body = web.parse(await web.read_body(request) or b"{}", OpenSession)
        return web.json_response(sessions[caller_of(request).owner].open(body.session_id))

    async def close_session(request: aiohttp_web.Request) -> aiohttp_web.Response:
        body = web.parse(await web.read_body(request), CloseSession)
        sessions[caller_of(request).owner].close(body.session_id)
        return aiohttp_web.Response()

    return [
        Route("GET POST", "/open_session", open_session, "Open a session", body=OpenSession, reply=Name),
        Route("GET POST", "/close_session", close_session, "Close a session", body=CloseSession),
    ]
