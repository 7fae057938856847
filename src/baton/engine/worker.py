"""The worker, which is the engine as the APIs see it: they submit choices, and stream their text."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgspec
from msgspec.structs import replace

from baton.backends.cpu.cores import cores_id
from baton.backends.cpu.runner import choose_instruction_set
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import LAST_SAVES_S, EngineConfig, Role
from baton.core.request import ABORTED, Failure, Request
from baton.core.step import StepResult
from baton.core.worker import CoreStats, Pause
from baton.engine.admin.adapters import LoraManager
from baton.engine.admin.gate import WorkerGate
from baton.engine.admin.profiler import Profiler
from baton.engine.admin.weights import KV_CACHE, WeightManager
from baton.engine.choice import Choice
from baton.engine.disagg.bootstrap_info import BootstrapInfo
from baton.engine.disagg.link import Hello, Link
from baton.engine.disagg.listener import PeerListener
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.disagg.transfer_metrics import TransferMetrics
from baton.engine.draft_runner import DraftRunner, check_vocabulary, open_draft_runner
from baton.engine.hicache.controller import add_up_tiers
from baton.engine.loop import EngineLoop, OutputListener
from baton.engine.model import LoadedModel, load_model
from baton.engine.output_queue import OutputQueue
from baton.engine.ranks.executor import Executor, start_executor
from baton.engine.replicas import make_dispatcher, make_loops
from baton.errors import RequestError, SetupError
from baton.http.fingerprint import describe_mismatch
from baton.runtime import numa
from baton.runtime.notifier import Notifier
from baton.runtime.tasks import TimeSlice, all_of
from baton.sizing.devices import gpu_support_for, resolve
from baton.sizing.draft import as_served
from baton.sizing.model_files import generates
from baton.sizing.numa_plan import bindings_of, with_numa_nodes
from baton.sizing.sizes import compute_sizes
from baton.sizing.tier_settings import write_policy
from baton.transport.channel import ChannelError
from baton.transport.selection import pins_memory


@asynccontextmanager
async def open_worker(
    config: EngineConfig, checkpoint: Checkpoint, settings: PeerSettings, *, owns_process: bool = True
) -> AsyncIterator["Worker"]:
    """A worker within another program binds that program to NUMA nodes only if it is asked to."""
    if settings.role.role != "unified" and not generates(config, checkpoint):
        raise SetupError(
            "this model generates no tokens, so it has no phases to split; leave out --disaggregation-mode"
        )
    given_chunk_tokens = config.chunked_prefill_size
    config = resolve(config, checkpoint.stored_dtype, gpu_support_for(config))
    if owns_process or config.numa_node:
        [config] = with_numa_nodes([config])
    if bindings := bindings_of(config):
        numa.bind(bindings[0])
    checkpoint = as_served(config, checkpoint)
    sizes = compute_sizes(config, checkpoint, memory_is_allotted=settings.is_supervised)
    config = replace(config, chunked_prefill_size=given_chunk_tokens)  # a GPU's default is only a ceiling
    settings.check_ports(sizes.parallelism.rank_count)
    async with AsyncExitStack() as stack:
        draft_runners = []
        if sizes.draft:
            check_vocabulary(config, checkpoint, sizes.draft.checkpoint)
            for _ in range(sizes.parallelism.data):
                draft_runners.append(await stack.enter_async_context(open_draft_runner(sizes.draft, sizes)))
        with ThreadPoolExecutor(1) as thread:  # the tokenizer loads while the ranks load their weights
            # No step runs, no grammar compiles and no peer connects before `worker` exists.
            model = thread.submit(load_model, config, checkpoint, sizes, lambda: worker.advance_soon())
            starting = start_executor(
                config,
                checkpoint,
                sizes,
                settings,
                bindings,
                on_results=lambda replica, results: worker.finish_steps(replica, results),
                on_control_link=lambda link: worker.adopt_link(link),
            )
            executor = await stack.enter_async_context(starting)
        worker: Worker = Worker(model.result(), executor, draft_runners, settings)
        stack.push_async_callback(worker.close)
        if config.enable_hierarchical_cache:
            model_id = worker.model.stored_id(executor.weights_id)
            await all_of(handle.rank_cache.open(model_id, executor.numerics_id) for handle in executor.handles)
            await all_of(loop.cache_controller.refresh_stats() for loop in worker.loops if loop.cache_controller)
        await worker.adapters.load_initial()
        await worker.set_role(worker.role)
        executor.enforce_heartbeats(settings.missed_beats_allowed)
        yield worker


class Worker:
    def __init__(
        self, model: LoadedModel, executor: Executor, draft_runners: list[DraftRunner], settings: PeerSettings
    ) -> None:
        self.model = model
        self.launch_weights = executor.weights_id
        self.instance_id = uuid.uuid4().hex
        self.role = self.launch_role = settings.role.role
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # resolves to the reason
        config, parallelism = model.config, model.sizes.parallelism
        self.hello = Hello(
            model.fingerprint(executor.weights_id),
            executor.numerics_id,
            parallelism,
            config.hicache_allow_other_numerics,
        )
        kv_transfers = {handle.shard: handle.kv_transfer for handle in executor.handles}
        self.peer_listener = PeerListener(kv_transfers, settings, config.page_size)
        self.transfer_metrics = TransferMetrics(config.model_name)
        self._progress = Notifier()
        self._dispatcher = make_dispatcher(
            model, executor, lambda replica, results: self.loops[replica].advance(results)
        )
        self.loops: list[EngineLoop] = make_loops(
            model, executor, self._dispatcher, draft_runners, settings, self.transfer_metrics, self._progress
        )
        self.gate = WorkerGate(model, self.loops, self._progress, self.steps_paused)
        self.weights = WeightManager(model, executor, self.loops, self.gate, self._on_weights)
        self.adapters = LoraManager(model, executor, self.steps_paused)
        self.profiler = Profiler(model, executor, self.loops, self.steps_paused)
        self._executor = executor
        self._pins_pool = pins_memory(settings.backend)
        self._requested_pause: Pause | None = None
        self._steps_paused = asyncio.Lock()
        self._share_hello()
        executor.leader.failure.add_done_callback(lambda failure: self.stop(failure.result(), 500))

    @property
    def disaggregation_mode(self) -> str:
        return "null" if self.role == "unified" else self.role

    @property
    def instruction_set(self) -> str | None:
        """Of the cpu backend's kernels on this host. It changes no answer."""
        return choose_instruction_set() if self.model.config.backend == "cpu" else None

    @property
    def request_count(self) -> int:
        return self.gate.queued_requests + self.gate.held_requests

    def stats(self) -> list[CoreStats]:
        return [loop.core.stats() for loop in self.loops]

    def speed(self) -> dict[str, object]:
        """What a router's `WorkerSpeed` reads."""
        sizes = self.model.sizes
        return {
            "costs": msgspec.to_builtins(next(filter(None, (loop.core.costs.report() for loop in self.loops)), None)),
            "chunk_tokens": sizes.chunk_tokens,
            "replicas": len(self.loops),
            "kv_bytes_per_token": sizes.layout.page_bytes // sizes.layout.page_size,
            "shared_cores": cores_id() if self.model.config.backend == "cpu" else None,
        }

    async def set_role(self, role: Role) -> None:
        """Requests under way are not affected, since each one names the phase that it wants served."""
        if role != "unified" and not self.model.generates:
            raise RequestError("role must be unified, since this model generates no tokens", field="role")
        if self._pins_pool and KV_CACHE in self.gate.released:
            raise RequestError("role cannot change while kv_cache is released; resume it first", field="role")
        await self.peer_listener.prepare_for(role)
        self.role = role
        for loop in self.loops:
            if (tiers := loop.core.tiers) and tiers.policy != (policy := write_policy(self.model.config, role)):
                tiers.write_everything_back()
                tiers.policy = policy
                loop.advance_soon()

    def stop(self, reason: str, status: int = 503) -> None:
        """Fail every request and take no more."""
        if not self.stopped.done():
            self.stopped.set_result(reason)
            for loop in self.loops:
                loop.stop(reason, status)
            self.model.grammars.close()
            self.model.image_preprocessor.close()

    async def close(self) -> None:
        self.stop("the worker is shutting down")
        await self.weights.tasks.close()
        for loop in self.loops:
            await loop.peers.tasks.close()
        saving_s = LAST_SAVES_S if self.model.config.storage_backend else 0
        saving = asyncio.create_task(all_of(loop.finish_saving(saving_s) for loop in self.loops))
        with suppress(asyncio.CancelledError):  # `baton up` also signals a worker that is already stopping
            await asyncio.shield(saving)
        await saving
        await self.peer_listener.close()

    def loop_for(self, request: Request, replica: int | None) -> EngineLoop:
        """The replica for an unsplit request: the one named, or else the least busy. Cache hits break ties."""
        if replica is not None and replica >= len(self.loops):
            message = f"data_parallel_rank is {replica}, and this worker's ranks are 0 to {len(self.loops) - 1}"
            raise RequestError(message, field="data_parallel_rank")
        if replica is not None or len(self.loops) == 1:
            return self.loops[replica or 0]
        return min(self.loops, key=lambda loop: (len(loop.request_ids), -loop.core.cached_tokens(request)))

    async def generate(
        self, choices: Sequence[Choice], bootstrap_infos: Sequence[BootstrapInfo] = (), replica: int | None = None
    ) -> AsyncGenerator[tuple[Choice, str], None]:
        """Yield a choice and its new text for each token. Closing the generator aborts what is unfinished."""
        outputs, time_slice = OutputQueue(choices, self._end), TimeSlice()
        unfinished: dict[str, Choice] = {}
        ending = RequestError("the request's connection to the other worker was closed", status=502)
        try:
            self._check_gate(bootstrap_infos, replica)
            async with self.gate.entering(choices):
                for choice in choices:
                    if bootstrap_infos:
                        await self._submit_split(choice, bootstrap_infos[choice.index], replica, outputs.put_nowait)
                    else:
                        if choice.request.choice == 0:  # a prompt's samples stay together, to share its pages
                            loop = self.loop_for(choice.request, replica)
                        loop.listen(choice.request.id, outputs.put_nowait, choice.timings)
                        loop.core.submit(choice.request)
                    unfinished[choice.request.id] = choice
                    await time_slice.yield_if_spent()
            self.abort(choice for choice in choices if choice.is_aborted)  # those aborted before submission
            while unfinished:
                output = await outputs.get()
                if output.request_id not in unfinished:  # a late token, from after its stop string
                    continue
                if isinstance(output, Failure) and output.status != ABORTED:
                    raise RequestError(output.message, status=output.status)
                choice = unfinished[output.request_id]
                for each in [None] if isinstance(output, Failure) else choice.with_replay(output):
                    text = choice.abort() if each is None else choice.push(each)
                    if choice.finish:
                        choice.timings.mark("last_output")
                        del unfinished[output.request_id]
                        self._end(output.request_id, "a stop string has ended the answer", 200)
                    yield choice, text
                    if choice.finish:
                        break
        except RequestError as error:
            ending = error
            raise
        finally:
            self.gate.forget(choices)
            for request_id in unfinished:
                self._end(request_id, ending.message, ending.status)

    def abort(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            choice.is_aborted = True
            self._end(choice.request.id, "the request was aborted", ABORTED)

    async def pause(self, pause: Pause) -> None:
        """Return once no step is running. The watchdog bounds the wait."""
        self._requested_pause = pause
        self._apply_pause()
        await self._until_steps_end()

    def resume(self) -> None:
        self._requested_pause = None
        self._apply_pause()

    @asynccontextmanager
    async def steps_paused(self) -> AsyncIterator[None]:
        """No step runs within the block, and only one block runs at a time. Requests keep their KV pages."""
        try:
            async with self._steps_paused:
                self._apply_pause()
                await self._until_steps_end()
                with suppress(ChannelError):  # a lost rank stops the worker
                    await all_of(handle.rank.until_idle() for handle in self._executor.handles)
                if self.stopped.done():
                    raise RequestError(self.stopped.result(), status=503)
                yield
        finally:
            self._apply_pause()

    async def flush_cache(self, timeout_s: float, tiers: Sequence[str] = ("device", "host")) -> None:
        """Empty these tiers. The "device" tier, which is the KV pool, waits up to `timeout_s` for requests to end."""
        deadline = time.monotonic() + timeout_s
        for loop in self.loops:
            while "device" in tiers and not loop.core.flush_cache():
                # An overlapped step may hold pages after its request has ended. The client cannot see that step,
                # so the timeout applies only while there are requests.
                left_s = deadline - time.monotonic()
                if self.stopped.done() or (loop.request_ids and left_s <= 0):
                    raise RequestError("the cache was not flushed, because requests are running or waiting")
                await self._progress.wait(left_s if left_s > 0 else math.inf)
            if loop.cache_controller:
                await loop.cache_controller.clear(tiers)

    def tier_stats(self) -> dict[str, dict[str, int]]:
        """The stats of each cache tier, summed over the replicas."""
        return add_up_tiers(loop.cache_controller.stats for loop in self.loops if loop.cache_controller)

    def refuse(self, bootstrap_info: BootstrapInfo, replica: int | None, error: RequestError) -> None:
        """Tell the other worker of a split request why this one will not serve it, or it would wait."""
        loop = self.loops[bootstrap_info.replica_among(len(self.loops), replica)]
        if bootstrap_info.side == "prefill":
            loop.core.refuse_prefill(bootstrap_info.room, error.message, error.status, time.monotonic())
            loop.advance_soon()
        else:
            loop.peers.tasks.spawn(_refuse_remotely(loop, bootstrap_info, error))

    def finish_steps(self, replica: int, results: list[StepResult]) -> None:
        """The executor calls this with the results of a replica's steps."""
        self._dispatcher.finish(replica, results)
        self.profiler.count_steps(replica, len(results))

    def advance_soon(self) -> None:
        for loop in self.loops:
            loop.advance_soon()

    def adopt_link(self, link: Link) -> None:
        """The executor calls this with each control link that a decode worker opens."""
        if 0 <= link.purpose.replica < len(self.loops):
            self.loops[link.purpose.replica].peers.adopt(link)
        else:
            link.channel.close("there is no such replica")

    def _check_gate(self, bootstrap_infos: Sequence[BootstrapInfo], replica: int | None) -> None:
        try:
            self.gate.check(is_split=bool(bootstrap_infos))
        except RequestError as error:
            if bootstrap_infos:
                self.refuse(bootstrap_infos[0], replica, error)
            raise

    async def _submit_split(
        self, choice: Choice, bootstrap_info: BootstrapInfo, replica: int | None, listener: OutputListener
    ) -> None:
        request, loop = choice.request, self.loops[bootstrap_info.replica_among(len(self.loops), replica)]
        if bootstrap_info.side == "prefill":
            loop.listen(request.id, listener, choice.timings)
            loop.core.submit_prefill(request, bootstrap_info.room, time.monotonic())
            return
        link = await loop.peers.link_to(bootstrap_info)
        if mismatch := describe_mismatch(link.peer_hello.fingerprint, self.hello.fingerprint):
            error = RequestError(mismatch, status=502)
            self.refuse(bootstrap_info, replica, error)
            raise error
        loop.listen(request.id, listener, choice.timings)
        loop.core.submit_decode(request, link.name, bootstrap_info.room, time.monotonic())

    def _end(self, request_id: str, message: str, status: int) -> None:
        for loop in self.loops:
            loop.abort(request_id, message, status)

    async def _until_steps_end(self) -> None:
        await asyncio.sleep(0)
        await self._progress.wait_until(
            lambda: self.stopped.done() or not any(each.steps_in_flight and each.is_paused for each in self.stats())
        )

    def _apply_pause(self) -> None:
        self.gate.is_paused = self._requested_pause is not None
        pause = self._requested_pause or ("in_place" if self._steps_paused.locked() else None)
        for loop in self.loops:
            loop.core.set_pause(pause)
            loop.advance_soon()

    def _on_weights(self, weights_id: str) -> None:
        self.hello = replace(self.hello, fingerprint=self.model.fingerprint(weights_id))
        self._share_hello()

    def _share_hello(self) -> None:
        for handle in self._executor.handles:
            handle.kv_transfer.set_hello(self.hello)


async def _refuse_remotely(loop: EngineLoop, bootstrap_info: BootstrapInfo, error: RequestError) -> None:
    with suppress(RequestError):  # a prefill worker that cannot be reached is not waiting
        link = await loop.peers.link_to(bootstrap_info)
        loop.core.refuse_decode(link.name, bootstrap_info.room, error.message, error.status)
        loop.advance_soon()
