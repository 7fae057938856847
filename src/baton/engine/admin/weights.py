"""Updates a worker's weights, and releases and resumes its memory, as RL trainers need.

An update is first staged on every rank, while the old weights serve. Only then is the worker drained for the swap.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar

from baton.checkpoint.hub import find_model
from baton.checkpoint.pushed import TensorSpec
from baton.engine.admin.gate import WorkerGate
from baton.engine.admin.rank_errors import as_request_errors
from baton.engine.admin.trainers import TrainerGroups
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.ranks.broadcast import GroupSpec
from baton.engine.ranks.executor import Executor, common_weights_id
from baton.engine.ranks.push_file import FileHandle, new_push_file, temp_dir_full_error
from baton.engine.ranks.weights import Digests, RankWeights
from baton.errors import RequestError, SetupError
from baton.limits import MAX_BODY_BYTES
from baton.runtime.tasks import Tasks, all_of, ignore_failure

Result = TypeVar("Result")

KV_CACHE, WEIGHTS = "kv_cache", "weights"
_MAX_CALLS = 64
_CHUNK_BYTES = 8 * 2**20
_VERSION_CHARS = 16


class UpdateOptions(NamedTuple):
    version: str | None = None
    aborts_all: bool = False
    checks_only: bool = False


class WeightManager:
    """A change that has begun runs to completion, even if its caller disconnects.

    Changes take a lock and not a `SerialQueue`, so that a wait for one trainer's broadcast blocks no other call.
    """

    def __init__(
        self,
        model: LoadedModel,
        executor: Executor,
        loops: list[EngineLoop],
        gate: WorkerGate,
        on_change: Callable[[str], None],
    ) -> None:
        """`on_change` is called with each new weights id."""
        self.tasks = Tasks()
        # Room for float32, with a tied head and tensors that the model does not use.
        self.max_push_bytes = 4 * model.checkpoint.weight_bytes + MAX_BODY_BYTES
        self._model = model
        self._executor = executor
        self._loops = loops
        self._gate = gate
        self._on_change = on_change
        self._rank_weights = [handle.rank_weights for handle in executor.handles]
        self._trainers = TrainerGroups(executor)
        self._lock = asyncio.Lock()
        self._call_count = 0

    @property
    def version(self) -> str:
        return self._model.weight_version

    # Each update returns the number of requests that it has kept waiting.

    async def update_from_disk(
        self, model_path: str, load_format: str, revision: str | None, options: UpdateOptions
    ) -> tuple[int, str | None]:
        """Also returns the commit on the hub, or None for a folder."""

        async def update() -> tuple[int, str | None]:
            # The leader resolves the revision and downloads once, so that all ranks read one commit.
            _, commit = await asyncio.to_thread(
                find_model,
                model_path,
                revision,
                with_weights=load_format != "dummy",
                download_dir=self._model.config.download_dir,
            )
            path = None if load_format == "dummy" else model_path
            waiting = await self._update(
                lambda rank_weights: rank_weights.stage_checkpoint(model_path, load_format, commit), options, path
            )
            return waiting, commit

        return await self._run_to_completion(update)

    async def update_from_file(self, file: IO[bytes], options: UpdateOptions) -> int:
        """Takes a `new_push_file` that holds safetensors, and closes it."""
        return await self._run_to_completion(lambda: self._push(file, options), file.close)

    async def update_from_group(self, name: str, specs: Sequence[TensorSpec], options: UpdateOptions) -> int:
        """The tensors are validated after they arrive, so that a refusal does not leave the trainer blocked."""

        async def update() -> int:
            with new_push_file() as file:
                await self._trainers.receive(name, specs, file)
                return await self._push(file, options)

        if await asyncio.to_thread(lambda: sum(spec.size_bytes for spec in specs)) > self.max_push_bytes:
            raise RequestError(f"shapes add up to over this model's limit of {self.max_push_bytes} bytes")
        return await self._run_to_completion(update)

    async def join_group(self, group_spec: GroupSpec) -> None:
        await self._run_to_completion(lambda: self._trainers.join(group_spec))

    async def leave_group(self, name: str) -> None:
        await self._run_to_completion(lambda: self._trainers.leave(name))

    async def read(self, name: str, row_count: int) -> list[Any]:
        async def read() -> list[Any]:
            async with self._lock:
                return await self._rank_weights[0].read(name, row_count)

        return await self._run_to_completion(read)

    async def release(self, tags: Collection[str], checks_only: bool) -> None:
        await self._run_to_completion(lambda: self._release(tags, checks_only))

    async def resume(self, tags: Collection[str]) -> None:
        await self._run_to_completion(lambda: self._resume(tags))

    async def _run_to_completion(
        self, work: Callable[[], Awaitable[Result]], clean_up: Callable[[], None] = lambda: None
    ) -> Result:
        async def run() -> Result:
            self._call_count += 1
            try:
                if self._call_count > _MAX_CALLS:
                    raise RequestError(f"the limit of {_MAX_CALLS} waiting changes is reached", status=503)
                with as_request_errors():
                    return await work()
            except OSError as error:
                raise RequestError(str(temp_dir_full_error(error))) from None
            finally:
                self._call_count -= 1
                clean_up()

        task = self.tasks.spawn(run())
        ignore_failure(task)  # the caller may have disconnected
        await asyncio.wait([task])
        if task.cancelled():
            raise RequestError("the worker is shutting down", status=503)
        return task.result()

    async def _push(self, file: IO[bytes], options: UpdateOptions) -> int:
        async def stage(rank_weights: RankWeights) -> Digests:
            if not await rank_weights.open_push(FileHandle.of(file)):
                for start in range(0, os.fstat(file.fileno()).st_size + 1, _CHUNK_BYTES):
                    await rank_weights.add_to_push(
                        await asyncio.to_thread(os.pread, file.fileno(), _CHUNK_BYTES, start)
                    )
            return await rank_weights.stage_push()

        file.flush()
        return await self._update(stage, options, None)

    async def _update(
        self, stage: Callable[[RankWeights], Awaitable[Digests]], options: UpdateOptions, path: str | None
    ) -> int:
        async with self._lock:
            try:
                weights_id = common_weights_id(await all_of(map(stage, self._rank_weights)), self._model.checkpoint)
                if is_loaded := WEIGHTS not in self._gate.released:
                    await all_of(rank_weights.check_files() for rank_weights in self._rank_weights)
                if options.checks_only:
                    return 0
                async with self._gate.drained(aborts_all=options.aborts_all):
                    if is_loaded:
                        await self._swap()
                    for rank_weights in self._rank_weights:
                        rank_weights.commit()
                    self._model.weight_version = options.version or weights_id[:_VERSION_CHARS]
                    self._model.weights_path = path
                    await self._invalidate_kv(weights_id)
                    return self._gate.queued_requests + self._gate.held_requests
            finally:
                for rank_weights in self._rank_weights:
                    rank_weights.discard()

    async def _swap(self) -> None:
        """If a file changes or memory runs out halfway, the ranks hold a mixture that must not serve."""
        try:
            await all_of(rank_weights.load() for rank_weights in self._rank_weights)
        except SetupError as error:
            for rank_weights in self._rank_weights:
                rank_weights.discard()
            try:
                await self._load_or_release()
            except SetupError:
                raise SetupError(f"{error} The old weights cannot be loaded either, and are now released.") from None
            raise

    async def _load_or_release(self) -> None:
        try:
            await all_of(rank_weights.load() for rank_weights in self._rank_weights)
        except SetupError:
            self._gate.released.add(WEIGHTS)
            self._gate.abort_calls()
            with suppress(SetupError):
                await all_of(rank_weights.release() for rank_weights in self._rank_weights)
            raise

    async def _invalidate_kv(self, weights_id: str) -> None:
        """The pool is empty already. Storage keeps the old pages, but their keys contain the old weights id."""
        self._on_change(weights_id)
        for handle in self._executor.handles:
            handle.rank_cache.change_model(self._model.stored_id(weights_id))
        await self._drop_links("the weights have changed")
        await all_of(loop.cache_controller.clear(["host"]) for loop in self._loops if loop.cache_controller)

    async def _release(self, tags: Collection[str], checks_only: bool) -> None:
        async with self._lock:
            if not (pending := {KV_CACHE, WEIGHTS}.intersection(tags) - self._gate.released):
                return
            if KV_CACHE in pending:
                await all_of(handle.rank.check_pool_release() for handle in self._executor.handles)
            if checks_only:
                return
            async with self._gate.drained():
                self._gate.abort_calls()
                self._gate.released |= pending
                if KV_CACHE in pending:
                    await self._drop_links("the KV pool is released")  # a peer may have it mapped
                    await all_of(handle.rank.release_pool() for handle in self._executor.handles)
                if WEIGHTS in pending:
                    await all_of(rank_weights.release() for rank_weights in self._rank_weights)

    async def _resume(self, tags: Collection[str]) -> None:
        async with self._lock:
            pending = self._gate.released.intersection(tags)
            if WEIGHTS in pending:
                await all_of(rank_weights.check_files() for rank_weights in self._rank_weights)
            if pending:
                async with self._gate.drained():
                    if WEIGHTS in pending:
                        await self._load_or_release()
                        self._gate.released.remove(WEIGHTS)
                    if KV_CACHE in pending:
                        await all_of(handle.rank.restore_pool() for handle in self._executor.handles)
                        await self._drop_links("the KV pool has moved")
                        self._gate.released.remove(KV_CACHE)

    async def _drop_links(self, reason: str) -> None:
        await all_of(loop.peers.drop_links(reason) for loop in self._loops)
