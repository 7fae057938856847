"""Cross-origin resource sharing (CORS), which lets the pages in `--allowed-origins` read replies. Others get none."""

import re
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

_PREFLIGHT_MAX_AGE_S = 600


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get("Origin", "")
        return bool(re.fullmatch("[!-~]+", origin)) and ("*" in origins or origin.lower() in origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A preflight carries no key. The request that follows it is checked as any other."""
        if request.method != "OPTIONS" or not is_allowed(request):
            return await handler(request)
        names = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
            "Access-Control-Allow-Headers": ", ".join(names),
            "Access-Control-Allow-Private-Network": "true",
            "Access-Control-Max-Age": str(_PREFLIGHT_MAX_AGE_S),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-ID"

    if origins:
        app.middlewares.append(answer_preflight)
        app.on_response_prepare.append(add_headers)
