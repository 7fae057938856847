"""Profiles a worker's ranks, and records the MoE expert distribution."""

import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypedDict, TypeVar

from baton.backends.runner import ProfileOptions
from baton.engine.admin.rank_errors import as_request_errors
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.ranks.executor import Executor
from baton.errors import RequestError
from baton.runtime.serial_queue import SerialQueue
from baton.runtime.tasks import all_of

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_PROFILE_ID = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


class LayerRecord(TypedDict):
    layer: int
    expert_tokens: list[int]


class ExpertRecord(TypedDict):
    layers: list[LayerRecord]


@dataclass
class _ProfileRun:
    options: ProfileOptions
    folder: str
    name: str
    start_step: int
    num_steps: int | None
    phase: Literal["waiting", "starting", "running", "stopping"] = "waiting"
    steps: Counter[int] = field(default_factory=Counter)  # of each replica, in this phase


class Profiler:
    def __init__(
        self,
        model: LoadedModel,
        executor: Executor,
        loops: list[EngineLoop],
        steps_paused: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self._executor = executor
        self._rank_profilers = [handle.profiler for handle in executor.handles]
        self._loops = loops
        self._steps_paused = steps_paused
        self._serial_queue = SerialQueue()
        self._profile: _ProfileRun | None = None
        self._finished_traces: list[str] | None = None  # of a profile that has stopped by itself
        self._decoder = model.checkpoint.model
        self._expert_tokens = {
            number: [0] * len(moe.experts) for number, layer in enumerate(self._decoder.layers) if (moe := layer.moe)
        }
        # Tensor-parallel ranks all route the same rows.
        self._counting_ranks = [handle for handle in executor.handles if handle.shard.index == 0]
        self._is_counting = False

    async def start_profile(
        self,
        options: ProfileOptions,
        output_dir: str | None = None,
        profile_id: str | None = None,
        start_step: int | None = None,
        num_steps: int | None = None,
        *,
        worker_name: str | None = None,
    ) -> None:
        """The profile starts after `start_step` more steps, and stops by itself after `num_steps`."""
        if profile_id is not None and not _PROFILE_ID.fullmatch(profile_id):
            message = "profile_id must be up to 128 letters, digits and _.- that start with neither . nor -"
            raise RequestError(message, field="profile_id")
        if (start_step or 0) < 0 or (num_steps is not None and num_steps < 1):
            raise RequestError("start_step must be at least 0, and num_steps at least 1")
        profile_id = profile_id or str(time.time_ns() // 10**6)
        name = f"{profile_id}-{worker_name or f'engine-{secrets.token_hex(4)}'}"
        await self._run(partial(self._accept, _ProfileRun(options, output_dir or "", name, start_step or 0, num_steps)))

    async def stop_profile(self) -> list[str]:
        """Returns the paths of the traces and memory snapshots, each on its rank's node."""
        return await self._run(self._stop_as_asked)

    async def start_expert_record(self) -> None:
        await self._run(partial(self._count_experts, True))

    async def stop_expert_record(self) -> None:
        await self._run(partial(self._count_experts, False))

    async def dump_expert_record(self) -> ExpertRecord:
        """Return the counts since the last dump. A recording keeps running."""
        return await self._run(self._dump)

    def count_steps(self, replica: int, step_count: int) -> None:
        """Note a replica's finished steps, which may start or stop the profile."""
        if not (profile := self._profile):
            return
        self._trace_page_counts(replica)
        profile.steps[replica] += step_count
        if profile.phase == "waiting" and profile.steps[replica] >= profile.start_step:
            profile.phase = "starting"
            self._serial_queue.start(partial(self._start, profile))
        elif profile.phase == "running" and profile.num_steps and profile.steps[replica] >= profile.num_steps:
            profile.phase = "stopping"
            self._serial_queue.start(partial(self._stop, profile))

    async def _run(self, work: Callable[[], Awaitable[Result]]) -> Result:
        with as_request_errors():
            return await self._serial_queue.run(work)

    async def _accept(self, profile: _ProfileRun) -> None:
        if self._profile:
            raise RequestError("a profile is being taken already; stop it first")
        await all_of(
            profiler.check_profile(profile.options, profile.folder, profile.name) for profiler in self._rank_profilers
        )
        self._profile, self._finished_traces = profile, None
        if not profile.start_step:
            await self._start(profile)

    async def _start(self, profile: _ProfileRun) -> None:
        if profile is not self._profile:
            return
        profile.phase = "starting"
        async with self._steps_paused():
            try:
                await all_of(profiler.start_profile(profile.options) for profiler in self._rank_profilers)
            except RequestError as error:
                logger.warning("the profile did not start: %s", error)
                self._profile = None
                await all_of(profiler.stop_profile() for profiler in self._rank_profilers)
                raise
            profile.phase, profile.steps = "running", Counter()
            for replica in range(len(self._loops)):
                self._trace_page_counts(replica)

    async def _stop_as_asked(self) -> list[str]:
        if self._profile:
            await self._stop(self._profile)
        traces, self._finished_traces = self._finished_traces, None
        if traces is None:
            raise RequestError("no profile is being taken; start one first")
        return traces

    async def _stop(self, profile: _ProfileRun) -> None:
        if profile is not self._profile:
            return
        self._profile, self._finished_traces = None, []
        if profile.phase in ("waiting", "starting"):
            return
        async with self._steps_paused():
            await all_of(profiler.stop_profile() for profiler in self._rank_profilers)
        try:
            by_rank = await all_of(
                profiler.write_files(profile.folder, profile.name) for profiler in self._rank_profilers
            )
        except RequestError as error:
            logger.warning("the profile is lost: %s", error)
            self._finished_traces = None
            raise
        self._finished_traces = traces = [path for paths in by_rank for path in paths]
        logger.info("wrote the traces %s", traces)

    def _trace_page_counts(self, replica: int) -> None:
        stats = self._loops[replica].core.stats()
        self._executor.tracer.count(f"KV pages of replica {replica}", used=stats.used_pages, cached=stats.cached_pages)

    async def _count_experts(self, keeps_counting: bool) -> None:
        """Collect the ranks' counts so far, and then start or stop counting."""
        if not self._expert_tokens:
            raise RequestError("this model has no experts to record")
        if not (self._is_counting or keeps_counting):
            return
        async with self._steps_paused():
            if self._is_counting:
                await self._collect_counts()
            if keeps_counting:
                await all_of(handle.profiler.start_counting_experts() for handle in self._counting_ranks)
            self._is_counting = keeps_counting

    async def _collect_counts(self) -> None:
        counted = await all_of(handle.profiler.stop_counting_experts() for handle in self._counting_ranks)
        for handle, counts in zip(self._counting_ranks, counted, strict=True):
            layers = [layer for layer in self._decoder.stage_layers(handle.shard) if layer in self._expert_tokens]
            for layer, new in zip(layers, counts, strict=True):
                self._expert_tokens[layer] = [sum(pair) for pair in zip(self._expert_tokens[layer], new, strict=True)]

    async def _dump(self) -> ExpertRecord:
        await self._count_experts(self._is_counting)
        counted = self._expert_tokens
        self._expert_tokens = {layer: [0] * len(tokens) for layer, tokens in counted.items()}
        return {"layers": [{"layer": layer, "expert_tokens": tokens} for layer, tokens in counted.items()]}
