"""A worker's HTTP routes."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import prometheus_client
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler
from msgspec import Struct

from baton.api import embeddings, large_body, schemas, tokenization
from baton.api.admin import adapters, profiling, weights
from baton.api.admin.control import MAX_FLUSH_WAIT_S, AbortBody, ControlRoutes, PauseBody, RoleBody
from baton.api.admin.info import ServerInfo
from baton.api.call import CallContext
from baton.api.handler import generation_handler
from baton.api.openai import chat, completions
from baton.api.openai.chat_body import ChatBody
from baton.api.openai.common import check_model
from baton.api.reply import Json, Reply
from baton.api.service import Service
from baton.api.sglang import generate
from baton.http import openapi, web
from baton.http.routes import Route, caller_of, request_id
from baton.http.session_routes import session_routes

Body = TypeVar("Body", bound=Struct)


def worker_routes(service: Service) -> list[Route]:
    info, control = ServerInfo(service), ControlRoutes(service)

    def call_of(request: aiohttp_web.Request) -> CallContext:
        return CallContext(service.worker.model, service.sessions[caller_of(request).owner], request_id(request))

    def model_route(
        methods: str,
        path: str,
        summary: str,
        body: type[Body],
        prepare: Callable[[Body, CallContext], Awaitable[Reply]],
        reply: Any,
    ) -> Route:
        handler, streams = (
            generation_handler(service, body, prepare),
            "stream" in getattr(body, "__struct_fields__", ()),
        )
        return Route(methods, path, handler, summary, body=body, reply=reply, streams=streams)

    def text_route(
        paths: str, summary: str, body: type[Body], answer: Callable[[Body, CallContext], Awaitable[Json]], reply: Any
    ) -> Route:
        async def handle(request: aiohttp_web.Request) -> aiohttp_web.Response:
            parsed = await large_body.parse(await web.read_body(request), body)
            answered = await answer(parsed, call_of(request))
            await web.rest_after(request.content.total_bytes)
            return web.json_response(answered)

        return Route("POST", paths, handle, summary, body=body, reply=reply)

    async def one_model(request: aiohttp_web.Request) -> aiohttp_web.Response:
        name = request.match_info["model"]
        check_model(name, call_of(request))
        return web.json_response(
            next(card for card in info.models()["data"] if name in (card["id"], f"{card['parent']}:{card['id']}"))
        )

    async def metrics(request: aiohttp_web.Request) -> aiohttp_web.Response:
        return aiohttp_web.Response(text=prometheus_client.generate_latest(service.metrics.registry).decode())

    generated, encoded = schemas.Generated | list[schemas.Generated], schemas.Encoded | list[schemas.Encoded]
    flush_query = {
        "timeout": {"type": "number", "minimum": 0, "maximum": MAX_FLUSH_WAIT_S},
        "tier": {"enum": ["device", "host", "storage", "all"]},
    }
    routes = [
        model_route("POST", "/v1/chat/completions", "Chat", ChatBody, chat.prepare, schemas.ChatCompletion),
        model_route(
            "POST", "/v1/completions", "Complete", completions.CompletionBody, completions.prepare, schemas.Completion
        ),
        model_route(
            "POST", "/v1/embeddings", "Embed", embeddings.EmbeddingBody, embeddings.prepare_openai, schemas.Embeddings
        ),
        model_route("POST PUT", "/generate", "Generate", generate.GenerateBody, generate.prepare, generated),
        model_route("POST PUT", "/encode", "Embed", embeddings.EncodeBody, embeddings.prepare_native, encoded),
        text_route(
            "/tokenize /v1/tokenize", "Text to ids", tokenization.TokenizeBody, tokenization.tokenize, schemas.Tokenized
        ),
        text_route(
            "/detokenize /v1/detokenize",
            "Ids to text",
            tokenization.DetokenizeBody,
            tokenization.detokenize,
            schemas.Detokenized,
        ),
        *session_routes(service.sessions),
        Route("GET", "/v1/models", _json(info.models), "The served model", reply=schemas.Models),
        Route("GET", "/v1/models/{model:.+}", one_model, "One model", reply=Json),
        Route("GET", "/model_info /get_model_info", _json(info.model_info), "About the model", reply=Json),
        Route("GET", "/server_info /get_server_info", _json(info.server_info), "Settings and state", reply=Json),
        Route("GET", "/v1/loads", _json(info.loads), "The load", reply=schemas.Loads),
        Route("GET", "/get_load", _json(info.older_loads), "The load, in its older form", reply=list[Json]),
        Route("GET", "/health", control.health, "Whether requests can be served", "public"),
        Route("GET", "/health_generate", control.health_generate, "Whether a token can be made", "open"),
        Route("GET", "/metrics", metrics, "Prometheus metrics", "public", reply=str),
        Route("POST", "/abort_request", control.abort, "Abort requests", "own", AbortBody),
        Route(
            "GET POST", "/flush_cache", control.flush_cache, "Empty the cache", "admin", reply=str, query=flush_query
        ),
        Route("POST", "/pause_generation", control.pause, "Stop stepping", "admin", PauseBody, schemas.StatusReply),
        Route("POST", "/continue_generation", control.resume, "Step again", "admin", reply=schemas.StatusReply),
        Route(
            "POST", "/drain /undrain", control.drain, "Refuse or take new requests", "admin", reply=schemas.StatusReply
        ),
        Route("POST", "/set_role", control.set_role, "Change the role", "admin", RoleBody, schemas.StatusReply),
        *adapters.routes(service),
        *weights.routes(service),
        *profiling.routes(service),
        Route("GET", "/openapi.json", _json(lambda: openapi.describe(routes)), "This document", reply=Json),
    ]
    return routes


def _json(value: Callable[[], object]) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.Response:
        return web.json_response(value())

    return handle
