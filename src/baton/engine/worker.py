"""A worker as its front ends see it: give it choices to make, and read them as they grow."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from msgspec.structs import replace

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import LAST_SAVES_S, EngineConfig, Role
from baton.core.request import ABORTED, Failure, Request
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
from baton.engine.hicache.controller import add_up_tiers
from baton.engine.loop import EngineLoop, Listener
from baton.engine.model import LoadedModel, load_model
from baton.engine.output_queue import OutputQueue
from baton.engine.ranks.executor import Executor, start_executor
from baton.engine.replicas import make_loops
from baton.errors import RequestError
from baton.http.fingerprint import describe_mismatch
from baton.runtime.tasks import TimeSlice, all_of
from baton.sizing.devices import gpu_support_for, resolve
from baton.sizing.sizes import work_out_sizes
from baton.sizing.tier_settings import write_policy
from baton.transport.channel import ChannelError
from baton.transport.selection import pins_memory

_POLL_S = 0.005


@asynccontextmanager
async def open_worker(config: EngineConfig, checkpoint: Checkpoint, settings: PeerSettings) -> AsyncIterator["Worker"]:
    config = resolve(config, checkpoint.stored_dtype, gpu_support_for(config))
    sizes = work_out_sizes(config, checkpoint, memory_is_allotted=settings.is_supervised)
    settings.check_ports(sizes.parallelism.rank_count)
    async with AsyncExitStack() as stack:
        with ThreadPoolExecutor(1) as beside:
            model = beside.submit(load_model, config, checkpoint, sizes)
            executor = await stack.enter_async_context(start_executor(config, checkpoint, sizes, settings))
        worker = Worker(model.result(), executor, settings)
        stack.push_async_callback(worker.close)
        if config.enable_hierarchical_cache:
            model_id = worker.model.stored_id(executor.weights_id)
            await all_of(handle.rank_cache.open(model_id, executor.numerics_id) for handle in executor.handles)
            await all_of(loop.cache_controller.refresh_stats() for loop in worker.loops if loop.cache_controller)
        await worker.adapters.load_given()
        await worker.set_role(worker.role)
        executor.enforce_heartbeats(settings.missed_beats_allowed)
        yield worker


class Worker:
    def __init__(self, model: LoadedModel, executor: Executor, settings: PeerSettings) -> None:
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
        self.peer_listener = PeerListener(executor, self.hello, settings, config.page_size, self._on_link)
        self.loops = make_loops(model, executor, settings)
        self.gate = WorkerGate(model, self.loops, self.steps_paused)
        self.weights = WeightManager(model, executor, self.loops, self.gate, self._on_weights)
        self.adapters = LoraManager(model, executor, self.steps_paused)
        self.profiler = Profiler(model, executor, self.loops, self.steps_paused)
        self._executor = executor
        self._pins_pool = pins_memory(settings.backend)
        self._asked_pause: Pause | None = None
        self._steps_paused = asyncio.Lock()
        executor.leader.failure.add_done_callback(lambda failure: self.stop(failure.result(), 500))

    @property
    def disaggregation_mode(self) -> str:
        return "null" if self.role == "unified" else self.role

    @property
    def request_count(self) -> int:
        return self.gate.queued_requests + self.gate.held_requests

    def stats(self) -> list[CoreStats]:
        return [loop.core.stats() for loop in self.loops]

    async def set_role(self, role: Role) -> None:
        """Each request says which part it wants played, so those under way are not affected."""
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
        """For a prompt that is not split: the named replica, or the least busy, and of those the best cached."""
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
            self.abort(choice for choice in choices if choice.is_aborted)  # before the core had them
            while unfinished:
                output = await outputs.get()
                if output.request_id not in unfinished:  # it ran on a little past its stop string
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
        self._asked_pause = pause
        self._apply_pause()
        await self._until_still()

    def resume(self) -> None:
        self._asked_pause = None
        self._apply_pause()

    @asynccontextmanager
    async def steps_paused(self) -> AsyncIterator[None]:
        """No step runs within the block, and one block at a time. Requests keep their places."""
        try:
            async with self._steps_paused:
                self._apply_pause()
                await self._until_still()
                with suppress(ChannelError):  # a lost rank stops the worker
                    await all_of(handle.rank.until_still() for handle in self._executor.handles)
                if self.stopped.done():
                    raise RequestError(self.stopped.result(), status=503)
                yield
        finally:
            self._apply_pause()

    async def flush_cache(self, timeout_s: float, tiers: Sequence[str] = ("device", "host")) -> None:
        """For the pool, which is the "device" tier, wait up to `timeout_s` for a moment with no request."""
        deadline = time.monotonic() + timeout_s
        for loop in self.loops:
            while "device" in tiers and not loop.core.flush_cache():
                # The step that runs on past an answer's end holds pages too, and the client cannot know of it.
                if self.stopped.done() or (loop.request_ids and time.monotonic() >= deadline):
                    raise RequestError("the cache was not flushed, because requests are running or waiting")
                await asyncio.sleep(_POLL_S)
            if loop.cache_controller:
                await loop.cache_controller.clear(tiers)

    def tier_stats(self) -> dict[str, dict[str, int]]:
        """By tier, over all replicas."""
        return add_up_tiers(loop.cache_controller.stats for loop in self.loops if loop.cache_controller)

    def refuse(self, bootstrap_info: BootstrapInfo, replica: int | None, error: RequestError) -> None:
        """Tell the other worker of a split request why this one will not serve it, or it would wait."""
        loop = self.loops[bootstrap_info.replica_among(len(self.loops), replica)]
        if bootstrap_info.side == "prefill":
            loop.core.refuse_prefill(bootstrap_info.room, error.message, error.status, time.monotonic())
            loop.advance_soon()
        else:
            loop.peers.tasks.spawn(_refuse_remotely(loop, bootstrap_info, error))

    def _check_gate(self, bootstrap_infos: Sequence[BootstrapInfo], replica: int | None) -> None:
        try:
            self.gate.check(is_split=bool(bootstrap_infos))
        except RequestError as error:
            if bootstrap_infos:
                self.refuse(bootstrap_infos[0], replica, error)
            raise

    async def _submit_split(
        self, choice: Choice, bootstrap_info: BootstrapInfo, replica: int | None, listener: Listener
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

    async def _until_still(self) -> None:
        await asyncio.sleep(0)
        while any(stats.steps_in_flight and stats.is_paused for stats in self.stats()) and not self.stopped.done():
            await asyncio.sleep(_POLL_S)

    def _apply_pause(self) -> None:
        self.gate.is_paused = self._asked_pause is not None
        pause = self._asked_pause or ("in_place" if self._steps_paused.locked() else None)
        for loop in self.loops:
            loop.core.set_pause(pause)
            loop.advance_soon()

    def _on_weights(self, weights_id: str) -> None:
        self.hello = replace(self.hello, fingerprint=self.model.fingerprint(weights_id))
        for handle in self._executor.handles:
            handle.kv_transfer.change_hello(self.hello)

    def _on_link(self, link: Link) -> None:
        if 0 <= link.purpose.replica < len(self.loops):
            self.loops[link.purpose.replica].peers.adopt(link)
        else:
            link.channel.close("there is no such replica")


async def _refuse_remotely(loop: EngineLoop, bootstrap_info: BootstrapInfo, error: RequestError) -> None:
    with suppress(RequestError):  # a prefill worker that cannot be reached is not waiting
        link = await loop.peers.link_to(bootstrap_info)
        loop.core.refuse_decode(link.name, bootstrap_info.room, error.message, error.status)
        loop.advance_soon()
