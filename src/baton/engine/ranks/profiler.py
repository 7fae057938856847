"""Profiles one rank, and counts the tokens that are routed to each of its MoE experts."""

import asyncio
import mmap
import os
import resource
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import msgspec

from baton.backends import Runner
from baton.config import EngineConfig
from baton.errors import RequestError
from baton.layout.parallel import Shard
from baton.runtime.tasks import Tasks
from baton.runtime.tracing import Event, Tracer, to_trace_process

_SAMPLE_EVERY_S = 0.02
_EVENTS_PER_WRITE = 2000  # the encoder holds the GIL


class RankProfiler:
    """Call the `start_` and `stop_` methods only while no step is in flight."""

    def __init__(self, shard: Shard, config: EngineConfig, tracer: Tracer, runner: Callable[[], Runner]) -> None:
        self._rank = shard.sizes.shards().index(shard)
        self._config = config
        self._tracer = tracer
        self._runner = runner
        self._sampling = Tasks()
        self._stopped_events: list[Event] = []

    async def check_trace(self, folder: str, name: str) -> None:
        """Raise now if `write_trace` would refuse this path."""
        path = await asyncio.to_thread(self._trace_path, folder, name)
        if os.path.lexists(path):
            raise RequestError(f"{path.name} exists already; choose another profile_id")

    async def start_profile(self) -> None:
        try:
            await asyncio.to_thread(self._runner().start_profile)
        except RuntimeError as error:
            raise RequestError(f"the backend's profiler cannot start: {error}") from error
        self._tracer.events = []
        self._sampling.spawn(self._sample_memory())

    async def stop_profile(self) -> None:
        if self._tracer.events is not None:
            self._sampling.cancel()
            own, self._tracer.events = self._tracer.events, None
            self._stopped_events = own + await asyncio.to_thread(self._runner().stop_profile)

    async def write_trace(self, folder: str, name: str) -> str:
        """Write the trace of the last stopped profile. Returns the file's path."""
        events, self._stopped_events = self._stopped_events, []
        return await asyncio.to_thread(self._write, events, folder, name)

    async def start_counting_experts(self) -> None:
        await asyncio.to_thread(self._runner().start_counting_experts)

    async def stop_counting_experts(self) -> list[list[int]]:
        """The tokens routed to each expert, for each of this rank's MoE layers."""
        return [counts.tolist() for counts in await asyncio.to_thread(self._runner().stop_counting_experts)]

    async def _sample_memory(self) -> None:
        while True:
            self._tracer.count("memory", resident_bytes=_resident_bytes())
            await asyncio.sleep(_SAMPLE_EVERY_S)

    def _trace_path(self, folder: str, name: str) -> Path:
        if not self._config.profile_dir:
            raise RequestError("profiles are off; launch with --profile-dir")
        try:
            root = Path(self._config.profile_dir).expanduser().resolve()
            if not (inner := (root / folder).resolve()).is_relative_to(root):
                raise RequestError("output_dir must be a folder under --profile-dir")
            inner.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise RequestError(f"output_dir cannot be made under --profile-dir: {error}") from error
        if not os.access(inner, os.W_OK):
            raise RequestError("output_dir cannot be written to; check the permissions of --profile-dir")
        return inner / f"{name}-rank{self._rank}.trace.json"

    def _write(self, events: list[Event], folder: str, name: str) -> str:
        path, laid_out = (
            self._trace_path(folder, name),
            to_trace_process(events, f"{name} rank {self._rank}", os.getpid()),
        )
        try:
            with path.open("xb") as file:  # exclusive creation follows no symlink
                file.write(b'{"traceEvents":[' + msgspec.json.encode(next(laid_out)))
                while some := list(islice(laid_out, _EVENTS_PER_WRITE)):
                    file.write(b"," + msgspec.json.encode(some)[1:-1])
                file.write(b"]}")
        except OSError as error:
            raise RequestError(f"cannot write {path}: {error.strerror}") from error
        return str(path)


def _resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS tells only the peak
