"""A worker inside the caller's process, on a thread of its own."""

import asyncio
import atexit
import os
import sys
import threading
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from types import TracebackType
from typing import Any, Self

import msgspec
from rich.console import Console
from rich.progress import Progress

from baton.api.admin import profiling, weights
from baton.api.admin.adapters import LoadAdapterBody, UnloadAdapterBody
from baton.api.admin.info import ServerInfo
from baton.api.python.arguments import (
    Body,
    read_body,
    read_chat,
    read_classification,
    read_encoding,
    read_generation,
    read_reranking,
    read_scoring,
    sample_count,
    split_batch,
)
from baton.api.python.thread import SHUT_DOWN, LoopThread, Result
from baton.api.reply import Json
from baton.api.routing_fields import RoutingFields
from baton.api.schemas import AdapterResult
from baton.api.service import Prepare, Service
from baton.checkpoint.pushed import write_tensors
from baton.config import EngineConfig, LogConfig, SessionConfig, make_config
from baton.engine.admin.weights import WeightManager
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.ranks.push_file import new_push_file
from baton.engine.worker import Worker, open_worker
from baton.errors import RequestError, SetupError
from baton.http.access import Caller
from baton.http.sessions import SessionStore
from baton.runtime.logs import log_within_program
from baton.sizing.model_files import open_served_checkpoint

_LONG_BATCH = 8


class Engine:
    """Takes the flags of `baton serve` as keywords, and the fields of its routes in its methods.

    It starts processes only for further ranks, and may be used from any thread or event loop.
    """

    def __init__(self, model_path: str | os.PathLike[str], **options: Any) -> None:
        if log_options := {name: options.pop(name) for name in LogConfig.__struct_fields__ if name in options}:
            logs = make_config(LogConfig, log_options)
            log_within_program(logs.log_level, logs.log_format)
        elif options.get("log_requests"):
            log_within_program(None, "text")
        options = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in options.items()}
        session_options = {name: options.pop(name) for name in SessionConfig.__struct_fields__ if name in options}
        sessions = SessionStore(make_config(SessionConfig, session_options))
        config = make_config(EngineConfig, {"model_path": os.fspath(model_path), **options})
        if config.node_rank:
            raise SetupError("an Engine is node 0; start the other nodes with `baton serve`")
        settings = PeerSettings(cluster_key=os.environ.get("BATON_CLUSTER_KEY") or None)
        checkpoint = open_served_checkpoint(config)
        self._thread = LoopThread()
        self._stop = weakref.finalize(self, self._thread.stop)
        # At exit a finalizer runs after the threads that would finish the tiers' writes have stopped.
        getattr(threading, "_register_atexit", atexit.register)(self._stop)
        try:
            opening = open_worker(config, checkpoint, settings, owns_process=False)
            self._service = self._thread.enter(_serving(opening, sessions))
        except BaseException:
            self._stop()
            raise

    def generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Json | list[Json] | None = None,
        *,
        stream: bool = False,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Any:
        """What `/generate` gives: an answer, a list of them for a batch, or with `stream` an iterator of events.

        `progress` shows a bar. By default a long batch has one, in a terminal or a notebook.
        With `return_exceptions`, a prompt that fails has its `RequestError` in the list, and the others go on.
        """
        fields = {"text": prompt, "sampling_params": sampling_params, "stream": stream, **fields}
        if stream and not return_exceptions:
            return self._thread.iterate(self._events(read_generation(fields)))
        return self._thread.wait(self._batch(read_generation, fields, progress, return_exceptions))

    async def async_generate(
        self,
        prompt: str | list[str] | None = None,
        sampling_params: Json | list[Json] | None = None,
        *,
        stream: bool = False,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Any:
        """As `generate`. With `stream`, the result is an asynchronous iterator."""
        fields = {"text": prompt, "sampling_params": sampling_params, "stream": stream, **fields}
        if stream and not return_exceptions:
            return self._thread.iterate_async(self._events(read_generation(fields)))
        return await self._thread.wait_async(self._batch(read_generation, fields, progress, return_exceptions))

    def chat(self, messages: list[Json], *, stream: bool = False, **fields: Any) -> Any:
        """What `/v1/chat/completions` gives: a completion, or with `stream` an iterator of chunks."""
        prepare = read_chat(messages, stream, fields)
        return self._thread.iterate(self._events(prepare)) if stream else self._thread.wait(self._whole(prepare, False))

    async def async_chat(self, messages: list[Json], *, stream: bool = False, **fields: Any) -> Any:
        """As `chat`. With `stream`, the result is an asynchronous iterator."""
        prepare = read_chat(messages, stream, fields)
        if stream:
            return self._thread.iterate_async(self._events(prepare))
        return await self._thread.wait_async(self._whole(prepare, False))

    def encode(
        self,
        prompt: str | list[str] | None = None,
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Any:
        """What `/encode` gives: `{"embedding", "meta_info"}`, or a list of them for a batch."""
        return self._thread.wait(self._batch(read_encoding, {"text": prompt, **fields}, progress, return_exceptions))

    async def async_encode(
        self,
        prompt: str | list[str] | None = None,
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Any:
        return await self._thread.wait_async(
            self._batch(read_encoding, {"text": prompt, **fields}, progress, return_exceptions)
        )

    def rerank(self, query: str, documents: list[str], *, progress: bool | None = None, **fields: Any) -> Any:
        """What `/v1/rerank` gives: `{"results": [{"index", "relevance_score", "document"}, ...]}`, best first."""
        return self._thread.wait(
            self._whole(read_reranking({"query": query, "documents": documents, **fields}), progress)
        )

    def score(self, query: Any, items: Any, *, progress: bool | None = None, **fields: Any) -> Any:
        """What `/v1/score` gives: `{"scores": [a list for each item]}`."""
        return self._thread.wait(self._whole(read_scoring({"query": query, "items": items, **fields}), progress))

    def classify(self, prompt: Any, *, progress: bool | None = None, **fields: Any) -> Any:
        """What `/v1/classify` gives: `{"data": [{"index", "label", "probs", "num_classes"}, ...]}`."""
        return self._thread.wait(self._whole(read_classification({"input": prompt, **fields}), progress))

    def open_session(self, capacity_of_str_len: int | None = None, session_id: str | None = None) -> str:
        """The id to give as `session_params={"id": ...}`. The first argument is SGLang's, and is not needed."""
        return self._thread.call(lambda: self._service.sessions[Caller().owner].open(session_id))

    def close_session(self, session_id: str) -> None:
        self._thread.call(lambda: self._service.sessions[Caller().owner].close(session_id))

    def flush_cache(self) -> None:
        self._thread.wait(self._service.worker.flush_cache(0))

    def update_weights_from_disk(self, model_path: str | os.PathLike[str], **fields: Any) -> Json:
        """This and the methods below give what their routes give, and raise `RequestError` where those refuse."""
        fields = {"model_path": os.fspath(model_path), **fields}
        return self._on_weights(weights.update_from_disk, weights.DiskBody, fields)

    def update_weights_from_tensor(
        self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], **fields: Any
    ) -> Json:
        """Takes PyTorch tensors on any device, or NumPy arrays."""
        body, file = read_body(fields, weights.PushBody), new_push_file()
        try:
            write_tensors(file, list(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors))
        except BaseException:
            file.close()
            raise
        return self._thread.wait(weights.update_from_file(self._service.worker.weights, body, file))

    def init_weights_update_group(
        self, master_address: str, master_port: int, rank_offset: int, world_size: int, **fields: Any
    ) -> Json:
        fields |= {"master_address": master_address, "master_port": master_port}
        fields |= {"rank_offset": rank_offset, "world_size": world_size}
        return self._on_weights(weights.init_group, weights.InitGroupBody, fields)

    def update_weights_from_distributed(
        self, names: Iterable[str], dtypes: Iterable[object], shapes: Iterable[Iterable[int]], **fields: Any
    ) -> Json:
        fields |= {"names": list(names), "dtypes": list(map(str, dtypes)), "shapes": list(map(list, shapes))}
        return self._on_weights(weights.update_from_distributed, weights.DistributedBody, fields)

    def destroy_weights_update_group(self, group_name: str | None = None) -> Json:
        return self._on_weights(weights.destroy_group, weights.GroupBody, {"group_name": group_name})

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        return self._on_weights(weights.read, weights.ReadBody, {"name": name, "truncate_size": truncate_size})

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._on_weights(weights.release, weights.ReleaseBody, {"tags": tags})

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._on_weights(weights.resume, weights.MemoryBody, {"tags": tags})

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], pinned: bool = False, revision: str | None = None
    ) -> Json:
        """Every adapter stays in memory until it is unloaded, pinned or not."""
        fields = {"lora_name": lora_name, "lora_path": os.fspath(lora_path), "revision": revision}
        body = read_body(fields, LoadAdapterBody)
        commit = self._thread.wait(self._service.worker.adapters.load(body.lora_name, body.lora_path, body.revision))
        return self._adapter_result() | {"revision": commit}

    def unload_lora_adapter(self, lora_name: str) -> Json:
        body = read_body({"lora_name": lora_name}, UnloadAdapterBody)
        self._thread.wait(self._service.worker.adapters.unload(body.lora_name))
        return self._adapter_result()

    def start_profile(self, **fields: Any) -> None:
        self._thread.wait(profiling.start_profile(self._service.worker, read_body(fields, profiling.ProfileBody)))

    def stop_profile(self) -> list[str]:
        """The paths of the traces."""
        return self._thread.wait(self._service.worker.profiler.stop_profile())

    def start_expert_distribution_record(self) -> None:
        self._thread.wait(self._service.worker.profiler.start_expert_record())

    def stop_expert_distribution_record(self) -> None:
        self._thread.wait(self._service.worker.profiler.stop_expert_record())

    def dump_expert_distribution_record(self) -> Any:
        return msgspec.to_builtins(self._thread.wait(self._service.worker.profiler.dump_expert_record()))

    def get_server_info(self) -> Json:
        return self._thread.call(ServerInfo(self._service).server_info)

    def shutdown(self) -> None:
        """Fail what is running, and give back the threads and the memory."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.shutdown()

    # These run on the engine's thread.

    async def _whole(self, prepare: Prepare, progress: bool | None) -> Any:
        async with self._service.run_call("Engine", uuid.uuid4().hex, RoutingFields(), prepare) as (reply, tokens):
            with _progress_bar(len(reply.choices), progress) as advance:
                async for choice, _ in tokens:
                    if choice.finish:
                        advance()
            return reply.whole()

    async def _each_alone(self, read: Callable[[Json], Prepare], rows: list[Json], progress: bool | None) -> list[Any]:
        async def answers_to(row: Json) -> list[Any]:
            try:
                return list(await self._whole(read(row), False))
            except RequestError as error:
                return [error] * sample_count(row)
            finally:
                advance()

        with _progress_bar(len(rows), progress) as advance:
            return [answer for answers in await asyncio.gather(*map(answers_to, rows)) for answer in answers]

    async def _events(self, prepare: Prepare) -> AsyncGenerator[Json, None]:
        async with self._service.run_call("Engine", uuid.uuid4().hex, RoutingFields(), prepare) as (reply, tokens):
            async for choice, text in tokens:
                for event in reply.events(choice, text):
                    yield event
            for event in reply.closing_events():
                yield event

    # These run on the caller's thread.

    def _batch(
        self, read: Callable[[Json], Prepare], fields: Json, progress: bool | None, return_exceptions: bool
    ) -> Coroutine[Any, Any, Any]:
        if not return_exceptions:
            return self._whole(read(fields), progress)
        return self._each_alone(read, split_batch(fields), progress)

    def _adapter_result(self) -> Json:
        paths = self._thread.call(lambda: self._service.worker.adapters.paths)
        return {**AdapterResult(success=True, error_message="", loaded_adapters=paths)}

    def _on_weights(
        self, act: Callable[[WeightManager, Body], Coroutine[Any, Any, Result]], kind: type[Body], fields: Json
    ) -> Result:
        return self._thread.wait(act(self._service.worker.weights, read_body(fields, kind)))


@contextmanager
def _progress_bar(total: int, is_shown: bool | None) -> Iterator[Callable[[], None]]:
    if is_shown is False:
        yield lambda: None
        return
    console = Console(file=None if "ipykernel" in sys.modules else sys.stderr)
    is_shown = is_shown or (total >= _LONG_BATCH and (console.is_terminal or console.is_jupyter))
    with Progress(console=console, disable=not is_shown, redirect_stdout=False, redirect_stderr=False) as bar:
        yield partial(bar.advance, bar.add_task("Prompts", total=total))


@asynccontextmanager
async def _serving(opening: AbstractAsyncContextManager[Worker], sessions: SessionStore) -> AsyncIterator[Service]:
    async with opening as worker:
        try:
            yield Service(worker, sessions, is_shared=False)
        finally:
            worker.stop(SHUT_DOWN)
