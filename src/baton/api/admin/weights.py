"""Routes that replace and read the weights, and release and resume memory."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Iterator
from typing import IO, Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from baton.api.params import Name
from baton.api.reply import Json
from baton.api.service import Service
from baton.checkpoint.pushed import describe
from baton.config import LoadFormat, Port
from baton.engine.admin.weights import KV_CACHE, WEIGHTS, UpdateOptions, WeightManager
from baton.engine.ranks.broadcast import GroupSpec
from baton.engine.ranks.push_file import new_push_file, temp_dir_full_error
from baton.errors import RequestError
from baton.http import web

Body = TypeVar("Body", bound=Struct)

_MAX_TENSORS = 2**18
_MAX_WORLD_SIZE = 2**16
_UPLOAD_SILENCE_S = 60.0
_BASE64_CHUNK_CHARS = 2**20
_DEFAULT_GROUP = "weight_update_group"

_Text = Annotated[str, Meta(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]
_Shape = Annotated[list[Annotated[int, Meta(ge=1, le=2**31)]], Meta(max_length=8)]


class UpdateBody(Struct, kw_only=True):
    weight_version: Name | None = None
    abort_all_requests: bool | None = None
    flush_cache: bool | None = None  # the old weights' KV is always flushed
    check_only: bool | None = None  # only validate the update

    @property
    def options(self) -> UpdateOptions:
        return UpdateOptions(self.weight_version, bool(self.abort_all_requests), bool(self.check_only))


class DiskBody(UpdateBody, kw_only=True):
    model_path: _Text
    revision: _Text | None = None  # of a model on the hub
    load_format: LoadFormat | None = None


class PushBody(UpdateBody, kw_only=True):
    load_format: Literal["auto", "safetensors"] | None = None


class TensorBody(PushBody, kw_only=True):
    serialized_named_tensors: str | list[str]  # safetensors, in base64


class DistributedBody(PushBody, kw_only=True):
    names: Annotated[list[_Text], Meta(min_length=1, max_length=_MAX_TENSORS)]
    dtypes: list[Name]
    shapes: list[_Shape]
    group_name: Name | None = None


class GroupBody(Struct, kw_only=True):
    group_name: Name | None = None


class InitGroupBody(GroupBody, kw_only=True):
    master_address: _Text
    master_port: Port
    rank_offset: Annotated[int, Meta(ge=1, le=_MAX_WORLD_SIZE)]
    world_size: Annotated[int, Meta(ge=2, le=_MAX_WORLD_SIZE)]
    backend: Literal["gloo", "nccl"] | None = None
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 300.0  # seconds


class ReadBody(Struct, kw_only=True):
    name: _Text
    truncate_size: Annotated[int, Meta(ge=0, le=2**31)] = 100


class MemoryBody(Struct, kw_only=True):
    # CUDA graphs point into both the weights and the KV pool, so they are released and resumed with either.
    tags: Annotated[list[Literal["kv_cache", "weights", "cuda_graph"]], Meta(max_length=16)] | None = None


class ReleaseBody(MemoryBody, kw_only=True):
    check_only: bool = False


async def update_from_disk(weights: WeightManager, body: DiskBody) -> Json:
    load_format = "dummy" if body.load_format == "dummy" else "auto"
    waiting, commit = await weights.update_from_disk(body.model_path, load_format, body.revision, body.options)
    return _updated(weights, body) | {"num_paused_requests": waiting, "revision": commit}


async def update_from_file(weights: WeightManager, body: PushBody, file: IO[bytes]) -> Json:
    await weights.update_from_file(file, body.options)
    return _updated(weights, body)


async def update_from_distributed(weights: WeightManager, body: DistributedBody) -> Json:
    if not len(body.names) == len(body.dtypes) == len(body.shapes):
        raise RequestError("names, dtypes and shapes must be equally long")
    specs = await asyncio.to_thread(
        lambda: [describe(*each) for each in zip(body.names, body.dtypes, body.shapes, strict=True)]
    )
    await weights.update_from_group(body.group_name or _DEFAULT_GROUP, specs, body.options)
    return _updated(weights, body)


async def init_group(weights: WeightManager, body: InitGroupBody) -> Json:
    place = body.master_address, body.master_port, body.rank_offset, body.world_size
    await weights.join_group(GroupSpec(body.group_name or _DEFAULT_GROUP, *place, body.backend, body.timeout))
    return {"success": True, "message": "The worker has joined the group."}


async def destroy_group(weights: WeightManager, body: GroupBody) -> Json:
    await weights.leave_group(body.group_name or _DEFAULT_GROUP)
    return {"success": True, "message": "The worker has left the group."}


async def read(weights: WeightManager, body: ReadBody) -> list[Any]:
    return await weights.read(body.name, body.truncate_size)


async def release(weights: WeightManager, body: ReleaseBody) -> None:
    await weights.release(body.tags or (KV_CACHE, WEIGHTS), body.check_only)


async def resume(weights: WeightManager, body: MemoryBody) -> None:
    await weights.resume(body.tags or (KV_CACHE, WEIGHTS))


def handlers(service: Service) -> dict[str, Handler]:
    weights = service.worker.weights

    def handler(kind: type[Body], act: Callable[[WeightManager, Body], Awaitable[Any]]) -> Handler:
        async def answer(request: aiohttp_web.Request) -> Any:
            raw_body = await web.read_body(request)
            return await act(weights, web.parse(raw_body, kind) if raw_body else _from_query(request, kind))

        return _json_handler(answer)

    async def from_tensor(request: aiohttp_web.Request) -> Json:
        file = new_push_file()
        try:
            body = await _receive_tensors(request, file, weights.max_push_bytes)
        except BaseException:
            file.close()
            raise
        return await update_from_file(weights, body, file)

    return {
        "/update_weights_from_disk": handler(DiskBody, update_from_disk),
        "/update_weights_from_tensor": _json_handler(from_tensor),
        "/init_weights_update_group": handler(InitGroupBody, init_group),
        "/update_weights_from_distributed": handler(DistributedBody, update_from_distributed),
        "/destroy_weights_update_group": handler(GroupBody, destroy_group),
        "/get_weights_by_name": handler(ReadBody, read),
        "/release_memory_occupation": handler(ReleaseBody, release),
        "/resume_memory_occupation": handler(MemoryBody, resume),
    }


def _updated(weights: WeightManager, body: UpdateBody) -> Json:
    message = "The weights would be taken." if body.check_only else "The weights are updated."
    return {"success": True, "message": message, "weight_version": weights.version}


def _json_handler(answer: Callable[[aiohttp_web.Request], Awaitable[Any]]) -> Handler:
    async def handle(request: aiohttp_web.Request) -> aiohttp_web.Response:
        try:
            if isinstance(reply := await answer(request), list):
                return web.body_response(await asyncio.to_thread(_encode_rows, reply))
            return web.json_response(reply)
        except RequestError as error:  # in SGLang's shape, and in that of every other route
            return web.json_response(
                {"success": False, "message": error.message, **web.error_body(error)}, error.status
            )

    return handle


def _encode_rows(rows: list[Any]) -> bytes:
    """Encodes a row at a time, since one call for millions of values would hold the GIL."""
    return b"[%b]" % b",".join([msgspec.json.encode(row) for row in rows])


def _from_query(request: aiohttp_web.Request, kind: type[Body]) -> Body:
    fields = {name: request.query.getall(name) if name == "tags" else value for name, value in request.query.items()}
    return web.convert(fields, kind, strict=False)


async def _receive_tensors(request: aiohttp_web.Request, file: IO[bytes], limit_bytes: int) -> PushBody:
    async def write(data: bytes) -> None:
        try:
            await asyncio.to_thread(lambda: (file.write(data), file.flush()))
        except OSError as error:
            raise RequestError(str(temp_dir_full_error(error))) from None

    if request.headers.get("Content-Type", "").startswith(web.BYTES):
        options = _from_query(request, PushBody)
        async for chunk in web.read_chunks(request, limit_bytes, _UPLOAD_SILENCE_S):
            await write(chunk)
        return options
    body = web.parse(await web.read_body(request), TensorBody)
    given = body.serialized_named_tensors
    texts = [given] if isinstance(given, str) else given
    if not texts or texts.count(texts[0]) != len(texts):
        raise RequestError("serialized_named_tensors must be one file of whole tensors, or the same for each rank")
    for chunk in _decode_base64(texts[0]):
        await write(chunk)
    return body


def _decode_base64(text: str) -> Iterator[bytes]:
    """Decodes in pieces, so that the event loop runs between them."""
    for start in range(0, len(text), _BASE64_CHUNK_CHARS):
        end = start + _BASE64_CHUNK_CHARS
        try:
            if end < len(text) and text[end - 1] == "=":
                raise ValueError("padding before the end")
            yield base64.b64decode(text[start:end], validate=True)
        except ValueError:
            raise RequestError("serialized_named_tensors is not base64") from None
