"""SGLang's `SglangScheduler` gRPC service, built on the native API."""

import asyncio
import hashlib
import io
import socket
import time
import zipfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

import grpc
import msgspec
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as pb_grpc

from baton import __version__, limits
from baton.api import embeddings
from baton.api.admin.info import ServerInfo
from baton.api.grpc import messages
from baton.api.health import check_generation
from baton.api.routing_fields import RoutingFields
from baton.api.service import Service
from baton.api.sglang import generate
from baton.api.sglang.reply import GenerateReply
from baton.core.request import ABORTED
from baton.core.worker import sum_stats
from baton.errors import RequestError, SetupError
from baton.http import web
from baton.http.access import Access, AccessControl, Caller
from baton.http.routes import safe_id
from baton.http.server import MAX_IDLE_SECONDS
from baton.runtime import net
from baton.runtime.listener import max_connections
from baton.runtime.tls import Tls
from baton.text.tokenizer import Tokenizer
from baton.text.tokenizer_process import json_from_child

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    422: grpc.StatusCode.FAILED_PRECONDITION,
    ABORTED: grpc.StatusCode.CANCELLED,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_SHUTDOWN_GRACE_S = 1.0
_CHUNK_BYTES = 1 << 18


@asynccontextmanager
async def serving(service: Service, guard: AccessControl, sock: socket.socket, tls: Tls | None) -> AsyncIterator[None]:
    address = net.host_and_port(*sock.getsockname()[:2])
    options = {
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": limits.MAX_BODY_BYTES,
        # Routers ping while a request waits in the queue, and by default gRPC hangs up on those that do.
        "grpc.http2.max_ping_strikes": 0,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.server_handshake_timeout_ms": 1000 * limits.MAX_SILENCE_SECONDS,
        "grpc.max_connection_idle_ms": 1000 * MAX_IDLE_SECONDS,
        "grpc.max_allowed_incoming_connections": max_connections(),
    }
    server = grpc.aio.server(options=list(options.items()))
    pb_grpc.add_SglangSchedulerServicer_to_server(SchedulerServicer(service, guard), server)
    try:  # `sock` only keeps the port: gRPC listens on a socket of its own
        if tls:
            pair = tls.key_path.read_bytes(), tls.certificate_path.read_bytes()
            authority = tls.authority_path.read_bytes() if tls.authority_path else None
            server.add_secure_port(address, grpc.ssl_server_credentials([pair], authority, bool(authority)))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}; pass another --port") from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(_SHUTDOWN_GRACE_S)


class SchedulerServicer(pb_grpc.SglangSchedulerServicer):  # type: ignore[misc]
    def __init__(self, service: Service, guard: AccessControl) -> None:
        self._service = service
        self._guard = guard
        self._info = ServerInfo(service)

    async def Generate(self, request: Any, context: Any) -> None:
        split = request.disaggregated_params
        routing_fields = RoutingFields(
            rid=request.request_id, data_parallel_rank=max(request.data_parallel_rank, 0) or None
        )
        if split.bootstrap_host:
            routing_fields.bootstrap_host, routing_fields.bootstrap_port = split.bootstrap_host, split.bootstrap_port
            routing_fields.bootstrap_room = split.bootstrap_room % 2**32

        async def prepare(call: Any) -> GenerateReply:
            for field, is_given in (("image_data", request.mm_inputs.ByteSize()), ("lora_path", request.lora_id)):
                if is_given:
                    raise RequestError(f"{field} is not supported over gRPC; use HTTP", field=field)
            fields = messages.generate_fields(request, call.model.checkpoint.hidden_size)
            return await generate.prepare(web.convert(fields, generate.GenerateBody), call)

        async with (
            self._checked(context) as caller,
            _headers_before_client_error(context),
            self._service.run_call("Generate", safe_id(request.request_id), routing_fields, prepare, caller) as (
                reply,
                tokens,
            ),
        ):
            assert isinstance(reply, GenerateReply)
            async for choice, _ in tokens:
                async for response in messages.responses(request, reply, choice):
                    await _write(context, response)

    async def Embed(self, request: Any, context: Any) -> Any:
        async def prepare(call: Any) -> embeddings.PooledReply:
            if request.is_cross_encoder or request.HasField("mm_inputs"):
                raise RequestError("cross-encoding and media are not supported")
            body = web.convert({"rid": request.request_id}, embeddings.PoolingBody)
            choices = await embeddings.make_choices(body, call, [list(request.tokenized.input_ids)], "input_ids")
            return embeddings.PooledReply(body, call, choices)

        async with (
            self._checked(context) as caller,
            self._service.run_call("Embed", safe_id(request.request_id), RoutingFields(), prepare, caller) as (
                reply,
                tokens,
            ),
        ):
            await anext(tokens)
            [vector] = reply.whole()
            return pb.EmbedResponse(
                embedding=vector, embedding_dim=len(vector), prompt_tokens=len(request.tokenized.input_ids)
            )

    async def Abort(self, request: Any, context: Any) -> Any:
        """Routers send this for their own requests, even finished ones. It takes a whole id, so needs no admin key."""
        async with self._checked(context) as caller:
            if request.request_id:
                self._service.abort(f"{request.request_id}/", caller)
            return pb.AbortResponse(success=True)

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        try:
            await check_generation(self._service)
        except RequestError as error:
            return pb.HealthCheckResponse(healthy=False, message=error.message)
        return pb.HealthCheckResponse(healthy=True, message="ok")

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        async with self._checked(context):
            model = self._service.worker.model
            special = {name: model.tokenizer.token_id(text) for name, text in model.tokenizer.special_tokens.items()}
            return pb.GetModelInfoResponse(
                **messages.known_fields(pb.GetModelInfoResponse, self._info.model_info()),
                max_context_length=model.sizes.context_length,
                max_req_input_len=min(model.sizes.context_length - 1, model.sizes.sequence_tokens),
                vocab_size=model.checkpoint.vocab_size,
                eos_token_ids=sorted(model.stop_token_ids),
                pad_token_id=special.get("pad_token"),
                bos_token_id=special.get("bos_token"),
                default_sampling_params_json=msgspec.json.encode(model.checkpoint.generation_defaults).decode(),
            )

    async def GetTokenizer(self, request: Any, context: Any) -> AsyncIterator[Any]:
        """smg asks for this when it cannot open the model's path itself."""
        async with self._checked(context):
            archive = await asyncio.to_thread(_zip_tokenizer, self._service.worker.model.tokenizer)
            for start in range(0, len(archive), _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
                yield common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=digest)

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        async with self._checked(context):
            settings = self._info.server_info()
            state = sum_stats(settings.pop("internal_states"))
            return pb.GetServerInfoResponse(
                server_args=settings,
                scheduler_info=state,
                active_requests=self._service.worker.request_count,
                is_paused=state["is_paused"],
                uptime_seconds=time.time() - self._info.started_s,
                start_time={"seconds": int(self._info.started_s)},
                sglang_version=__version__,
                server_type="grpc",
                max_total_num_tokens=settings["max_total_num_tokens"],
            )

    async def GetLoads(self, request: Any, context: Any) -> Any:
        async with self._checked(context):
            loads = self._info.loads()
            return pb.GetLoadsResponse(
                **loads | {"loads": [messages.known_fields(pb.SchedulerLoad, load) for load in loads["loads"]]}
            )

    async def FlushCache(self, request: Any, context: Any) -> Any:
        async with self._checked(context, "admin"):
            try:
                await self._service.worker.flush_cache(request.timeout_s)
            except RequestError as error:
                return common_pb2.FlushCacheResponse(success=False, message=error.message)
            return common_pb2.FlushCacheResponse(success=True)

    async def _unsupported(self, request: Any, context: Any) -> None:
        """The generated defaults give the same status, but log a traceback for each of a router's probes."""
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this method is not supported")

    SubscribeKvEvents = StartProfile = StopProfile = _unsupported
    LoadLoRAAdapter = UnloadLoRAAdapter = ListLoadedLoRAAdapters = _unsupported

    @asynccontextmanager
    async def _checked(self, context: Any, access: Access = "inference") -> AsyncIterator[Caller]:
        try:
            yield self._guard.check_key(access, _authorization(context))
        except RequestError as error:
            await context.abort(_CODES.get(error.status, grpc.StatusCode.UNAVAILABLE), error.message)


@asynccontextmanager
async def _headers_before_client_error(context: Any) -> AsyncIterator[None]:
    """Sends the headers before a bad request's status.

    sglang-router blames the worker for a call that fails without headers, and avoids it for a minute after two.
    """
    try:
        yield
    except RequestError as error:
        if error.status in (400, 422):
            with suppress(grpc.aio.UsageError):  # the headers were already sent
                await context.send_initial_metadata(())
        raise


async def _write(context: Any, response: Any) -> None:
    """Flow control holds a write back while the client is not reading."""
    try:
        async with asyncio.timeout(limits.MAX_UNREAD_SECONDS):
            await context.write(response)
    except TimeoutError:
        raise RequestError(f"the client read none of its reply for {limits.MAX_UNREAD_SECONDS} s", status=504) from None


def _authorization(context: Any) -> str:
    return str(dict(context.invocation_metadata() or ()).get("authorization", ""))


@lru_cache(maxsize=1)  # building it starts a subprocess
def _zip_tokenizer(tokenizer: Tokenizer) -> bytes:
    """Zips the loaded files with their settings applied, so that a router tokenizes exactly as this worker does."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {**tokenizer.files.contents, "tokenizer.json": json_from_child(tokenizer.files)}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
