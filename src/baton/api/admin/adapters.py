"""Routes that load and unload LoRA adapters."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from baton.api.params import Name
from baton.api.reply import Json
from baton.api.schemas import AdapterResult
from baton.api.service import Service
from baton.errors import RequestError
from baton.http import web


class UnloadAdapterBody(Struct):
    lora_name: Name


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Annotated[str, Meta(max_length=4096)]
    revision: Annotated[str, Meta(max_length=4096)] | None = None  # of an adapter on the hub
    pinned: bool | None = None  # every adapter stays in memory until it is unloaded


def handlers(service: Service) -> dict[str, Handler]:
    adapters = service.worker.adapters

    async def load(content: bytearray) -> Json:
        body = web.parse(content, LoadAdapterBody)
        return {"revision": await adapters.load(body.lora_name, body.lora_path, body.revision)}

    async def unload(content: bytearray) -> Json:
        await adapters.unload(web.parse(content, UnloadAdapterBody).lora_name)
        return {}

    def handler(change: Callable[[bytearray], Awaitable[Json]]) -> Handler:
        async def handle(request: aiohttp_web.Request) -> aiohttp_web.Response:
            try:
                details = await change(await web.read_body(request))
            except RequestError as error:
                result = AdapterResult(success=False, error_message=error.message, loaded_adapters=adapters.paths)
                return web.json_response({**result, **web.error_body(error)}, error.status)
            result = AdapterResult(success=True, error_message="", loaded_adapters=adapters.paths)
            return web.json_response({**result, **details})

        return handle

    return {"/load_lora_adapter": handler(load), "/unload_lora_adapter": handler(unload)}
