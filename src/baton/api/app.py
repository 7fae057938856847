"""A worker's HTTP routes."""

from aiohttp import web as aiohttp_web

from baton import web
from baton.api.generation import generation_handler
from baton.api.info import InfoRoutes
from baton.api.native import generate
from baton.api.openai import chat, completions
from baton.engine.worker import Worker


def worker_app(worker: Worker) -> aiohttp_web.Application:
    info = InfoRoutes(worker)
    native = generation_handler(worker, generate.GenerateBody, generate.prepare)
    app = web.new_app()
    app.add_routes(
        [
            aiohttp_web.post("/v1/chat/completions", generation_handler(worker, chat.ChatBody, chat.prepare)),
            aiohttp_web.post(
                "/v1/completions", generation_handler(worker, completions.CompletionBody, completions.prepare)
            ),
            aiohttp_web.post("/generate", native),
            aiohttp_web.put("/generate", native),
            aiohttp_web.get("/v1/models", info.models),
            aiohttp_web.get("/health", info.health),
            aiohttp_web.get("/server_info", info.server_info),
        ]
    )
    return app
