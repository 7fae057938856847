"""One rank: its shard of the model, and the steps that it runs."""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from baton.backends import Runner, RunnerOptions, load_runner
from baton.backends.groups import Group, Groups
from baton.backends.pool import sealed_file
from baton.backends.runner import TorchOptions
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.core.step import StepPlan
from baton.engine.disagg.kv_transfer import KVTransfer
from baton.engine.disagg.link import Link
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.hicache.rank_cache import RankCache
from baton.engine.ranks.broadcast import BroadcastReceiver
from baton.engine.ranks.leader import Leader
from baton.engine.ranks.loras import RankLoras
from baton.engine.ranks.profiler import RankProfiler
from baton.engine.ranks.weights import RankWeights
from baton.errors import RequestError, SetupError
from baton.layout import PoolLayout
from baton.layout.parallel import Shard
from baton.ops.weights import WeightReader, largest_weight
from baton.runtime.notifier import Notifier
from baton.runtime.tracing import Tracer
from baton.sizing.pool_plan import page_layout
from baton.sizing.sizes import Sizes
from baton.transport.fd_passing import FdReceiver, send_fd


class LoadedShard(NamedTuple):
    numerics_id: str
    digests: dict[str, str]  # of each tensor that it has read


@dataclass(frozen=True)
class Assignment:
    """What the leader tells a rank to load, and how large its buffers are."""

    shard: Shard
    config: EngineConfig
    page_count: int
    state_count: int
    max_rows: int
    threads: int
    graph_rows: int
    context_tokens: int
    max_sequences: int

    @classmethod
    def of(cls, shard: Shard, config: EngineConfig, sizes: Sizes) -> Self:
        return cls(
            shard,
            config,
            page_count=sizes.pool.page_count,
            state_count=sizes.pool.state_count,
            max_rows=sizes.max_rows,
            threads=sizes.threads,
            graph_rows=sizes.graph_rows,
            context_tokens=sizes.context_length,
            max_sequences=sizes.max_running_requests,
        )

    @property
    def largest_weight(self) -> float:
        is_float16 = self.config.backend == "torch" and self.config.compute_dtype == "float16"
        return largest_weight(is_float16, is_quantized=self.config.quantization is not None)

    def load(self, checkpoint: Checkpoint, reader: WeightReader, **options: Any) -> Runner:
        """Reads this shard's weights, which blocks. `options` are further `RunnerOptions`."""
        config, layout = self.config, self.shard.layout(page_layout(self.config, checkpoint))
        assert config.backend != "auto"  # the leader has resolved it
        sizes = layout, self.page_count, self.max_rows, self.threads, config.quantization
        all_options = RunnerOptions(*sizes, state_count=self.state_count, torch=self.torch_options, **options)
        return load_runner(config.backend, checkpoint.model.part(self.shard), reader, all_options)

    @property
    def torch_options(self) -> TorchOptions:
        config, sizes = self.config, self.shard.sizes
        place_on_node = sizes.shards().index(self.shard) % (sizes.rank_count // config.nnodes)
        return TorchOptions(
            device=f"cuda:{config.base_gpu_id + place_on_node}" if config.device == "cuda" else "cpu",
            dtype=config.compute_dtype,
            uses_triton=config.attention_backend == "triton",
            graph_rows=self.graph_rows,
            context_tokens=self.context_tokens,
            max_sequences=self.max_sequences,
        )


class Rank:
    def __init__(
        self,
        assignment: Assignment,
        checkpoint: Checkpoint,
        settings: PeerSettings,
        leader: Leader,
        ip: str,
        on_control_link: Callable[[Link], None],
    ) -> None:
        """`ip` is where the worker's other ranks reach this one."""
        self._assignment = assignment
        self._checkpoint = checkpoint
        self._settings = settings
        self._leader = leader
        self._ip = ip
        self._loop = asyncio.get_running_loop()
        self._runner: Runner | None = None
        self._steps_in_flight = 0
        self._steps_ended = Notifier()
        self._shard = assignment.shard
        whole = page_layout(assignment.config, checkpoint)
        self._pool = PoolLayout(self._shard.layout(whole), assignment.page_count, assignment.state_count)
        self.tracer = Tracer()
        self.kv_transfer = KVTransfer(self._pool, whole, self._shard, settings, self.tracer, on_control_link)
        self.rank_cache = RankCache(
            assignment.config, self._pool, whole, self._shard, settings.advertised_host, self.tracer
        )
        self.loras = RankLoras(self._shard, checkpoint, self._loaded_runner, assignment.config.download_dir)
        self.profiler = RankProfiler(self._shard, assignment.config, self.tracer, self._loaded_runner)
        self.rank_weights = RankWeights(
            checkpoint, self._run_blocking, assignment.largest_weight, assignment.config.download_dir
        )
        self.broadcast = BroadcastReceiver(assignment.torch_options.device)

    @property
    def parts(self) -> tuple[KVTransfer, RankCache, RankLoras, RankProfiler, RankWeights, BroadcastReceiver]:
        """What the leader calls, beside the rank itself."""
        return self.kv_transfer, self.rank_cache, self.loras, self.profiler, self.rank_weights, self.broadcast

    async def load(self) -> LoadedShard:
        with ExitStack() as descriptors:
            groups = Groups(
                *[place and await self._join_group(*place, descriptors) for place in _group_places(self._shard)]
            )
            reader = self._checkpoint.reader(self._assignment.largest_weight)
            self._runner = runner = await asyncio.to_thread(
                self._assignment.load, self._checkpoint, reader, shares_pool=self._settings.shares_pool, groups=groups
            )
        self.kv_transfer.attach(runner.pool, runner.pool_descriptor)
        self.rank_cache.attach(runner.pool)
        self._loop.add_reader(runner.fileno(), self._collect, runner)
        self.rank_weights.note_loaded(reader.digests)
        return LoadedShard(runner.numerics_id, reader.digests)

    def submit(self, plan: StepPlan) -> None:
        self._loaded_runner().submit(plan)
        self._steps_in_flight += 1

    def submit_masks(self, masks: list[bytes]) -> None:
        self._loaded_runner().submit_masks(masks)

    async def until_idle(self) -> None:
        """Wait for this rank's steps. Only one rank reports a step's end, and the others may lag behind it."""
        await self._steps_ended.wait_until(lambda: not self._steps_in_flight or self._runner is None)

    async def check_pool_release(self) -> None:
        runner = self._loaded_runner()
        if library := self.kv_transfer.pinning_library:
            raise RequestError(f"tags cannot have kv_cache: {library} has the pool registered; release weights")
        if runner.pool_descriptor is not None and not isinstance(runner.pool, memoryview):
            raise RequestError(
                "tags cannot have kv_cache: other workers may have the pool open over CUDA IPC; "
                "release weights, or start the workers with --disaggregation-transfer-backend tcp"
            )

    async def release_pool(self) -> None:
        if not isinstance(self._loaded_runner().pool, memoryview):  # a GPU's memory stays while anything refers to it
            self.kv_transfer.attach(memoryview(b""), None)
            await self.rank_cache.reattach(memoryview(b""))
        await self._run_blocking(lambda runner: runner.release_pool())

    async def restore_pool(self) -> None:
        await self._run_blocking(lambda runner: runner.restore_pool())
        runner = self._loaded_runner()
        self.kv_transfer.attach(runner.pool, runner.pool_descriptor)
        await self.rank_cache.reattach(runner.pool)

    def close(self) -> None:
        self.rank_weights.close()
        if self._runner is not None:
            self._loop.remove_reader(self._runner.fileno())
            self._runner.close()
            self._runner = None
            self._steps_ended.notify()

    def _loaded_runner(self) -> Runner:
        assert self._runner is not None
        return self._runner

    async def _run_blocking(self, change: Callable[[Runner], None]) -> None:
        """Run a blocking method of the runner on a thread. The runner's descriptor may change meanwhile."""
        runner = self._loaded_runner()
        self._loop.remove_reader(runner.fileno())
        changing = asyncio.ensure_future(asyncio.to_thread(change, runner))
        try:
            await asyncio.shield(changing)
        except (OSError, MemoryError, RuntimeError) as error:  # PyTorch's out-of-memory error is a RuntimeError
            raise SetupError(f"The backend failed ({error}). Free some memory, and try again.") from error
        finally:
            await asyncio.wait([changing])  # or a shutdown would close the runner under it
            self._loop.add_reader(runner.fileno(), self._collect, runner)

    def _collect(self, runner: Runner) -> None:
        try:
            results = runner.collect()
        except Exception as error:
            self._leader.fail(f"a step failed: {error}")
            raise
        self._steps_in_flight -= len(results)
        self._steps_ended.notify()
        # One rank reports for all: the last stage's ranks sample the same tokens, after every earlier stage has run.
        if results and self._shard.is_last_stage and self._shard.index == 0:
            self._leader.finish_steps(self._shard.replica, results)

    async def _join_group(self, name: str, group_rank: int, size: int, descriptors: ExitStack) -> Group:
        """Join a process group. Its rank 0 offers the others shared memory, which they use if it reaches them all."""
        leader = self._leader
        if group_rank == 0:
            names = [(await leader.wait_for(f"{name}/fd socket {other}")).decode() for other in range(1, size)]
            descriptor = sealed_file(0) if sys.platform == "linux" else None
            is_shared = descriptor is not None and all(send_fd(fd_socket, descriptor) for fd_socket in names)
            leader.put(f"{name}/is shared", bytes([is_shared]))
        else:
            with FdReceiver() as fd_socket:
                leader.put(f"{name}/fd socket {group_rank}", fd_socket.name.encode())
                is_shared = any(await leader.wait_for(f"{name}/is shared"))
                descriptor = fd_socket.collect() if is_shared else None
        if descriptor is not None:
            descriptors.callback(os.close, descriptor)
        return Group(
            group_rank, size, descriptor if is_shared else None, _GroupStore(name, leader, self._loop), self._ip
        )


def _group_places(shard: Shard) -> list[tuple[str, int, int] | None]:
    """For each of `Groups`, its name, this rank's index in it, and its size."""
    sizes, replica, stage, index = shard.sizes, shard.replica, shard.stage, shard.index
    return [
        (f"tensor {replica} {stage}", index, sizes.tensor) if sizes.tensor > 1 else None,
        (f"data {stage} {index}", replica, sizes.data) if sizes.shares_experts else None,
        None if shard.is_first_stage else (f"pipeline {replica} {stage - 1} {index}", 1, 2),
        None if shard.is_last_stage else (f"pipeline {replica} {stage} {index}", 0, 2),
        (f"expert {stage}", shard.expert_rank, sizes.expert_ranks)
        if sizes.shares_experts and sizes.tensor > 1
        else None,
    ]


class _GroupStore(NamedTuple):
    """A group's key-value store, kept by the leader. PyTorch's TCPStore would accept anyone on every interface."""

    group: str
    leader: Leader
    loop: asyncio.AbstractEventLoop

    def put(self, key: str, value: bytes) -> None:
        self.loop.call_soon_threadsafe(self.leader.put, f"{self.group}/store/{key}", value)

    def wait_for(self, key: str) -> bytes:
        async def fetch() -> bytes:
            return await self.leader.wait_for(f"{self.group}/store/{key}")

        return asyncio.run_coroutine_threadsafe(fetch(), self.loop).result()
