"""The dashboard's routes. Its static files are public, and its data needs an API key, as `/workers` does."""

import time
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web as aiohttp_web

from baton.http import web
from baton.http.drain import Drain
from baton.http.routes import Route
from baton.router.dashboard.snapshot import Snapshot, take_snapshot
from baton.router.fleet.fleet import Fleet
from baton.router.proxy.history import History

_ASSETS = ("style.css", "icon.svg", "main.js", "api.js", "chat.js", "dom.js", "plots.js", "requests.js", "workers.js")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def dashboard_routes(fleet: Fleet, history: History, drain: Drain) -> list[Route]:
    async def data(request: aiohttp_web.Request) -> aiohttp_web.Response:
        response = web.json_response(take_snapshot(fleet, history, drain.is_draining, time.monotonic()))
        response.headers["Cache-Control"] = "no-store"
        return response

    return [
        _file_route("/", "index.html", "The dashboard"),
        *(_file_route(f"/dashboard/{name}", name, "A file of the dashboard") for name in _ASSETS),
        Route("GET", "/dashboard/data", data, "What the dashboard shows", reply=Snapshot),
    ]


def _file_route(path: str, name: str, summary: str) -> Route:
    body, media_type = (files(__package__) / name).read_bytes(), _MEDIA_TYPES[PurePath(name).suffix]

    async def send(request: aiohttp_web.Request) -> aiohttp_web.Response:
        return aiohttp_web.Response(body=body, content_type=media_type, charset="utf-8", headers=_HEADERS)

    return Route("GET", path, send, summary, "public", reply=str, text_type=media_type)
