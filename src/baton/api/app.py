"""A worker's HTTP routes: its handlers for the shared endpoints, and the routes that only a worker has."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import prometheus_client
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler
from msgspec import Struct

from baton.api import endpoints, large_body, schemas, tokenization
from baton.api.admin import adapters, profiling, weights
from baton.api.admin.control import ControlRoutes, RoleBody
from baton.api.admin.info import ServerInfo
from baton.api.anthropic import messages
from baton.api.anthropic.messages_body import PromptBody
from baton.api.body import check_model
from baton.api.call import CallContext
from baton.api.handler import generation_handler
from baton.api.model_routes import MODEL_ROUTES
from baton.api.reply import Json
from baton.api.service import Service
from baton.http import openapi, web
from baton.http.dialects import RESPONSES_PATH
from baton.http.routes import Route, caller_of, request_id
from baton.http.session_routes import session_handlers
from baton.http.stored_responses import ResponseStore

Body = TypeVar("Body", bound=Struct)


def worker_routes(service: Service, stored: ResponseStore) -> list[Route]:
    info, control = ServerInfo(service), ControlRoutes(service)

    def call_of(request: aiohttp_web.Request) -> CallContext:
        return CallContext(service.worker.model, service.sessions[caller_of(request).owner], request_id(request))

    def text_handler(body: type[Body], answer: Callable[[Body, CallContext], Awaitable[Json]]) -> Handler:
        async def handle(request: aiohttp_web.Request) -> aiohttp_web.Response:
            parsed = await large_body.parse(await web.read_body(request), body)
            answered = await answer(parsed, call_of(request))
            await web.yield_after_parse(request.content.total_bytes)
            return web.json_response(answered)

        return handle

    async def one_model(request: aiohttp_web.Request) -> aiohttp_web.Response:
        name = request.match_info["model"]
        check_model(name, call_of(request))
        cards = info.models()["data"]
        named = (card for card in cards if name in (card["id"], f"{card['parent']}:{card['id']}"))
        return web.json_response(next(named, cards[0]))  # `default` names the served model

    async def metrics(request: aiohttp_web.Request) -> aiohttp_web.Response:
        return aiohttp_web.Response(text=prometheus_client.generate_latest(service.metrics.registry).decode())

    handlers: dict[str, Handler] = {
        **{
            path: generation_handler(service, kind, prepare, stored if path == RESPONSES_PATH else None)
            for path, (kind, prepare) in MODEL_ROUTES.items()
        },
        "/v1/responses/{response_id}": stored.handle,
        "/v1/messages/count_tokens": text_handler(PromptBody, messages.count_tokens),
        "/tokenize": text_handler(tokenization.TokenizeBody, tokenization.tokenize),
        "/detokenize": text_handler(tokenization.DetokenizeBody, tokenization.detokenize),
        **session_handlers(service.sessions),
        "/abort_request": control.abort,
        "/v1/models": _json(info.models),
        "/v1/models/{model:.+}": one_model,
        "/model_info": _json(info.model_info),
        "/server_info": _json(info.server_info),
        "/v1/loads": _json(info.loads),
        "/get_load": _json(info.older_loads),
        "/health": control.health,
        "/health_generate": control.health_generate,
        "/metrics": metrics,
        "/openapi.json": _json(lambda: openapi.describe(routes)),
        "/flush_cache": control.flush_cache,
        "/pause_generation": control.pause,
        "/continue_generation": control.resume,
        **adapters.handlers(service),
        **weights.handlers(service),
        **profiling.handlers(service),
    }
    routes = [
        *endpoints.bind(handlers),
        Route(
            "POST", "/drain /undrain", control.drain, "Refuse or take new requests", "admin", reply=schemas.StatusReply
        ),
        Route("POST", "/set_role", control.set_role, "Change the role", "admin", RoleBody, schemas.StatusReply),
    ]
    return routes


def _json(value: Callable[[], object]) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.Response:
        return web.json_response(value())

    return handle
