"""SGLang's `SglangScheduler` gRPC service, as a view of the native dialect."""

import asyncio
import hashlib
import io
import socket
import time
import zipfile
from array import array
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import msgspec
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as pb_grpc

from baton import __version__, limits, net, web
from baton.api import embeddings
from baton.api.envelope import Envelope
from baton.api.info import Info
from baton.api.native import generate
from baton.api.native.reply import GenerateReply, PromptView
from baton.api.reply import Json
from baton.api.service import Service
from baton.core.worker import total_of
from baton.engine.choice import Choice
from baton.errors import RequestError, SetupError
from baton.models.hub import TOKENIZER_FILES
from baton.routes import Access, Guard, caller_of, safe_id

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    499: grpc.StatusCode.CANCELLED,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_SHUTDOWN_GRACE_S = 1.0
_CHUNK_BYTES = 1 << 18
_SAME_IN_BOTH = (
    "temperature",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "min_new_tokens",
    "ignore_eos",
    "no_stop_trim",
)
_UNSET_WHEN_ZERO = (
    "top_p",
    "top_k",
    "repetition_penalty",
    "n",
    "regex",
    "json_schema",
    "structural_tag",
    "stream_interval",
)


@asynccontextmanager
async def serving(service: Service, guard: Guard, sock: socket.socket) -> AsyncIterator[None]:
    address = net.http_url(*sock.getsockname()[:2]).removeprefix("http://")
    options = {
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": limits.MAX_BODY_BYTES,
        # Routers ping while a request waits in the queue, and by default gRPC hangs up on those that do.
        "grpc.http2.max_ping_strikes": 0,
        "grpc.keepalive_permit_without_calls": 1,
    }
    server = grpc.aio.server(options=list(options.items()))
    pb_grpc.add_SglangSchedulerServicer_to_server(Scheduler(service, guard), server)
    try:
        server.add_insecure_port(address)  # `sock` only keeps the port: gRPC listens on a socket of its own
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}; pass another --port") from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(_SHUTDOWN_GRACE_S)


class Scheduler(pb_grpc.SglangSchedulerServicer):  # type: ignore[misc]
    def __init__(self, service: Service, guard: Guard) -> None:
        self._service = service
        self._guard = guard
        self._info = Info(service)

    async def Generate(self, request: Any, context: Any) -> AsyncIterator[Any]:
        split = request.disaggregated_params
        envelope = Envelope(rid=request.request_id, data_parallel_rank=max(request.data_parallel_rank, 0) or None)
        if split.bootstrap_host:
            envelope.bootstrap_host, envelope.bootstrap_port = split.bootstrap_host, split.bootstrap_port
            envelope.bootstrap_room = split.bootstrap_room % 2**32

        async def prepare(call: Any) -> GenerateReply:
            for field, is_given in (("image_data", request.mm_inputs.ByteSize()), ("lora_path", request.lora_id)):
                if is_given:
                    raise RequestError(f"{field} is not supported over gRPC; use HTTP", field=field)
            fields = _generate_fields(request, call.model.checkpoint.hidden_size)
            return await generate.prepare(web.convert(fields, generate.GenerateBody), call)

        async with (
            self._checked(context),
            _blaming_the_request(context),
            self._service.answering(
                "Generate", safe_id(request.request_id), envelope, prepare, caller_of(_authorization(context))
            ) as (reply, tokens),
        ):
            assert isinstance(reply, GenerateReply)
            async for choice, _ in tokens:
                if request.stream and choice.first_new_token < len(choice.tokens):
                    yield pb.GenerateResponse(request_id=request.request_id, chunk=_chunk(reply, choice))
                if choice.finish:
                    yield pb.GenerateResponse(request_id=request.request_id, complete=_complete(reply, choice))

    async def Embed(self, request: Any, context: Any) -> Any:
        async def prepare(call: Any) -> embeddings.PooledReply:
            if request.is_cross_encoder or request.HasField("mm_inputs"):
                raise RequestError("cross-encoding and media are not supported")
            body = web.convert({"rid": request.request_id}, embeddings.PoolingBody)
            choices = await embeddings.make_choices(body, call, [list(request.tokenized.input_ids)], "input_ids")
            return embeddings.PooledReply(body, choices)

        async with (
            self._checked(context),
            self._service.answering(
                "Embed", safe_id(request.request_id), Envelope(), prepare, caller_of(_authorization(context))
            ) as (reply, tokens),
        ):
            await anext(tokens)
            [vector] = reply.whole()
            return pb.EmbedResponse(
                embedding=vector, embedding_dim=len(vector), prompt_tokens=len(request.tokenized.input_ids)
            )

    async def Abort(self, request: Any, context: Any) -> Any:
        """Routers send this for their own requests, finished ones too. It takes a whole id, so it needs no admin."""
        async with self._checked(context):
            if request.request_id:
                self._service.worker.abort(f"{request.request_id}/")
            return pb.AbortResponse(success=True)

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        stopped = self._service.worker.stopped
        return pb.HealthCheckResponse(healthy=not stopped.done(), message=stopped.result() if stopped.done() else "ok")

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        async with self._checked(context):
            model = self._service.worker.model
            special = {name: model.tokenizer.token_id(text) for name, text in model.tokenizer.special_tokens.items()}
            return pb.GetModelInfoResponse(
                **_known(pb.GetModelInfoResponse, self._info.model_info()),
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
            archive = await asyncio.to_thread(_zip_tokenizer, self._service.worker.model.checkpoint.folder)
            for start in range(0, len(archive), _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                digest = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
                yield common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=digest)

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        async with self._checked(context):
            settings = self._info.server_info()
            state = total_of(settings.pop("internal_states"))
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
            return pb.GetLoadsResponse(**loads | {"loads": [_known(pb.SchedulerLoad, load) for load in loads["loads"]]})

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
    async def _checked(self, context: Any, access: Access = "inference") -> AsyncIterator[None]:
        try:
            self._guard.check(access, _authorization(context))
            yield
        except RequestError as error:
            await context.abort(_CODES.get(error.status, grpc.StatusCode.UNAVAILABLE), error.message)


@asynccontextmanager
async def _blaming_the_request(context: Any) -> AsyncIterator[None]:
    """Sends the headers ahead of a bad request's status. To sglang-router, a call that fails without them is the
    worker's fault, and two such requests would make it shun the worker for a minute."""
    try:
        yield
    except RequestError as error:
        if error.status == 400:
            with suppress(grpc.aio.UsageError):  # they have gone already
                await context.send_initial_metadata(())
        raise


def _authorization(context: Any) -> str:
    return str(dict(context.invocation_metadata() or ()).get("authorization", ""))


def _zip_tokenizer(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in ("config.json", *TOKENIZER_FILES):
            if (path := folder / name).exists():
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _known(message: Any, values: Json) -> Json:
    return {name: value for name, value in values.items() if name in message.DESCRIPTOR.fields_by_name}


def _generate_fields(request: Any, hidden_size: int) -> Json:
    given = request.sampling_params
    params = {name: getattr(given, name) for name in _SAME_IN_BOTH}
    params |= {name: getattr(given, name) or None for name in _UNSET_WHEN_ZERO}  # proto3 cannot tell 0 from unset
    params |= {
        "max_new_tokens": given.max_new_tokens if given.HasField("max_new_tokens") else None,
        "skip_special_tokens": given.skip_special_tokens,
        "stop": list(given.stop),
        "stop_token_ids": list(given.stop_token_ids),
        "logit_bias": dict(given.logit_bias),
        "ebnf": given.ebnf_grammar,
        "custom_params": bool(given.custom_params.fields),
    }
    flat = list(request.input_embeds)
    return {
        "input_ids": None if flat else list(request.tokenized.input_ids),
        "input_embeds": [flat[start : start + hidden_size] for start in range(0, len(flat), hidden_size)] or None,
        "sampling_params": params,
        "rid": request.request_id,
        "return_logprob": request.return_logprob,
        "logprob_start_len": request.logprob_start_len,
        "top_logprobs_num": request.top_logprobs_num,
        "token_ids_logprob": list(request.token_ids_logprob),
        "return_hidden_states": request.return_hidden_states,
        "custom_logit_processor": request.custom_logit_processor,
    }


def _chunk(reply: GenerateReply, choice: Choice) -> Any:
    view, first = reply.views[choice.index], choice.first_new_token
    return pb.GenerateStreamChunk(
        token_ids=choice.tokens[first:],
        output_logprobs=_output_logprobs(view, choice, first),
        input_logprobs=_input_logprobs(view, choice) if first == 0 else None,
        hidden_states=array("f", choice.logprobs[-1].hidden_state) if view.with_hidden_states else None,
        **_counts(choice),
    )


def _complete(reply: GenerateReply, choice: Choice) -> Any:
    view = reply.views[choice.index]
    states = (*choice.prompt.logprobs, *choice.logprobs) if view.with_hidden_states else ()
    return pb.GenerateComplete(
        output_ids=choice.tokens,
        finish_reason=choice.finish,
        matched_token_id=choice.matched if isinstance(choice.matched, int) else None,
        matched_stop_str=choice.matched if isinstance(choice.matched, str) else None,
        output_logprobs=_output_logprobs(view, choice, 0),
        input_logprobs=_input_logprobs(view, choice),
        all_hidden_states=[
            {"values": array("f", state.hidden_state), "layer": -1, "position": position}
            for position, state in enumerate(states)
        ],
        **_counts(choice),
    )


def _counts(choice: Choice) -> Json:
    counts = {"prompt_tokens": len(choice.request.prompt), "completion_tokens": len(choice.tokens)}
    return {**counts, "cached_tokens": choice.prompt.cached_tokens, "index": choice.index}


def _output_logprobs(view: PromptView, choice: Choice, first: int) -> Json | None:
    if not (view.with_logprobs and view.options):
        return None
    scored, listed = choice.scored_tokens(first), view.options.token_ids
    return {
        "token_ids": [token for token, _ in scored],
        "token_logprobs": [score.chosen for _, score in scored],
        "top_logprobs": [_top(score.top) for _, score in scored if view.options.top],
        "token_ids_logprobs": [
            {"token_ids": listed, "values": score.requested} for score in choice.logprobs[first:] if listed
        ],
    }


def _input_logprobs(view: PromptView, choice: Choice) -> Json | None:
    if not ((scored := view.scored_prompt(choice)) and view.options):
        return None
    return {
        "token_ids": [token for token, _ in scored],
        "token_logprobs": [{"value": score.chosen if score else None} for _, score in scored],
        "top_logprobs": [_top(score.top if score else ()) for _, score in scored if view.options.top],
    }


def _top(entries: Sequence[tuple[int, float]]) -> Json:
    return {"token_ids": [token for token, _ in entries], "values": [logprob for _, logprob in entries]}
