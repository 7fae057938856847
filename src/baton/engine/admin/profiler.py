"""Profiles a worker's ranks, and records which experts they use."""

import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypedDict

from baton.core.step import StepResult
from baton.engine.admin.serial_queue import SerialQueue
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.ranks.executor import Executor
from baton.errors import RequestError
from baton.models.blocks.moe import MoE
from baton.runtime.tasks import all_of

logger = logging.getLogger(__name__)

_PROFILE_ID = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


class LayerRecord(TypedDict):
    layer: int
    expert_tokens: list[int]


class ExpertRecord(TypedDict):
    layers: list[LayerRecord]


@dataclass
class _Profile:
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
        self._probes = [handle.profiler for handle in executor.handles]
        self._loops = loops
        self._steps_paused = steps_paused
        self._serial_queue = SerialQueue()
        self._profile: _Profile | None = None
        self._finished_traces: list[str] | None = None  # of a profile that has stopped by itself
        self._pass_results_on, executor.leader.on_results = executor.leader.on_results, self._on_results
        self._layer_count = len(layers := model.checkpoint.model.layers)
        self._expert_tokens = {
            number: [0] * len(layer.feed_forward.experts)
            for number, layer in enumerate(layers)
            if isinstance(layer.feed_forward, MoE)
        }
        # Tensor-parallel ranks all route the same rows.
        self._counters = [handle for handle in executor.handles if handle.shard.index == 0]
        self._is_counting = False

    async def start_profile(
        self,
        output_dir: str | None = None,
        profile_id: str | None = None,
        start_step: int | None = None,
        num_steps: int | None = None,
        *,
        worker_name: str | None = None,
    ) -> None:
        """It starts after `start_step` more steps, and stops by itself after `num_steps`."""
        if profile_id is not None and not _PROFILE_ID.fullmatch(profile_id):
            message = "profile_id must be up to 128 letters, digits and _.- that start with neither . nor -"
            raise RequestError(message, field="profile_id")
        if (start_step or 0) < 0 or (num_steps is not None and num_steps < 1):
            raise RequestError("start_step must be at least 0, and num_steps at least 1")
        profile_id = profile_id or str(time.time_ns() // 10**6)
        name = f"{profile_id}-{worker_name or f'engine-{secrets.token_hex(4)}'}"
        await self._serial_queue.run(
            partial(self._accept, _Profile(output_dir or "", name, start_step or 0, num_steps))
        )

    async def stop_profile(self) -> list[str]:
        """Returns the traces' paths, each on its rank's node."""
        return await self._serial_queue.run(self._stop_as_asked)

    async def start_expert_record(self) -> None:
        await self._serial_queue.run(partial(self._count_experts, True))

    async def stop_expert_record(self) -> None:
        await self._serial_queue.run(partial(self._count_experts, False))

    async def dump_expert_record(self) -> ExpertRecord:
        """What was counted since the last dump. A record that is running goes on."""
        return await self._serial_queue.run(self._dump)

    async def _accept(self, profile: _Profile) -> None:
        if self._profile:
            raise RequestError("a profile is being taken already; stop it first")
        await all_of(profiler.check_trace(profile.folder, profile.name) for profiler in self._probes)
        self._profile, self._finished_traces = profile, None
        if not profile.start_step:
            await self._start(profile)

    async def _start(self, profile: _Profile) -> None:
        if profile is not self._profile:
            return
        profile.phase = "starting"
        async with self._steps_paused():
            try:
                await all_of(profiler.start_profile() for profiler in self._probes)
            except RequestError as error:
                logger.warning("the profile did not start: %s", error)
                self._profile = None
                await all_of(profiler.stop_profile() for profiler in self._probes)
                raise
            profile.phase, profile.steps = "running", Counter()
            for replica in range(len(self._loops)):
                self._note_pages(replica)

    async def _stop_as_asked(self) -> list[str]:
        if self._profile:
            await self._stop(self._profile)
        traces, self._finished_traces = self._finished_traces, None
        if traces is None:
            raise RequestError("no profile is being taken; start one first")
        return traces

    async def _stop(self, profile: _Profile) -> None:
        if profile is not self._profile:
            return
        self._profile, self._finished_traces = None, []
        if profile.phase in ("waiting", "starting"):
            return
        async with self._steps_paused():
            await all_of(profiler.stop_profile() for profiler in self._probes)
        try:
            traces = await all_of(profiler.write_trace(profile.folder, profile.name) for profiler in self._probes)
        except RequestError as error:
            logger.warning("the profile is lost: %s", error)
            self._finished_traces = None
            raise
        self._finished_traces = traces
        logger.info("wrote the traces %s", traces)

    def _on_results(self, replica: int, results: list[StepResult]) -> None:
        self._pass_results_on(replica, results)
        if not (profile := self._profile):
            return
        self._note_pages(replica)
        profile.steps[replica] += len(results)
        if profile.phase == "waiting" and profile.steps[replica] >= profile.start_step:
            profile.phase = "starting"
            self._serial_queue.start(partial(self._start, profile))
        elif profile.phase == "running" and profile.num_steps and profile.steps[replica] >= profile.num_steps:
            profile.phase = "stopping"
            self._serial_queue.start(partial(self._stop, profile))

    def _note_pages(self, replica: int) -> None:
        stats = self._loops[replica].core.stats()
        self._executor.tracer.count(f"KV pages of replica {replica}", used=stats.used_pages, cached=stats.cached_pages)

    async def _count_experts(self, goes_on: bool) -> None:
        """Add up what the ranks have counted, and have them count on or not."""
        if not self._expert_tokens:
            raise RequestError("this model has no experts to record")
        if not (self._is_counting or goes_on):
            return
        async with self._steps_paused():
            if self._is_counting:
                await self._collect_counts()
            if goes_on:
                await all_of(handle.profiler.start_counting_experts() for handle in self._counters)
            self._is_counting = goes_on

    async def _collect_counts(self) -> None:
        counted = await all_of(handle.profiler.stop_counting_experts() for handle in self._counters)
        for handle, counts in zip(self._counters, counted, strict=True):
            layers = [layer for layer in handle.shard.layers(self._layer_count) if layer in self._expert_tokens]
            for layer, new in zip(layers, counts, strict=True):
                self._expert_tokens[layer] = [sum(pair) for pair in zip(self._expert_tokens[layer], new, strict=True)]

    async def _dump(self) -> ExpertRecord:
        await self._count_experts(self._is_counting)
        counted = self._expert_tokens
        self._expert_tokens = {layer: [0] * len(tokens) for layer, tokens in counted.items()}
        return {"layers": [{"layer": layer, "expert_tokens": tokens} for layer, tokens in counted.items()]}
