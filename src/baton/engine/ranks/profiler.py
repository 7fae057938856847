"""Profiles one rank, and counts the tokens that are routed to each of its MoE experts."""

import asyncio
import gzip
import mmap
import os
import re
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from baton.backends import Runner
from baton.backends.runner import Profile, ProfileOptions
from baton.config import EngineConfig
from baton.errors import RequestError
from baton.layout.parallel import Shard
from baton.runtime.tasks import Tasks
from baton.runtime.tracing import Event, Tracer, to_trace_process

_SAMPLE_EVERY_S = 0.02
_EVENTS_PER_WRITE = 2000  # the encoder holds the GIL
_TRACE, _MEMORY_SNAPSHOT = "trace", "memory"


class RankProfiler:
    """Call the `start_` and `stop_` methods only while no step is in flight."""

    def __init__(self, shard: Shard, config: EngineConfig, tracer: Tracer, runner: Callable[[], Runner]) -> None:
        self._rank = shard.sizes.shards().index(shard)
        self._config = config
        self._tracer = tracer
        self._runner = runner
        self._sampling = Tasks()
        self._options: ProfileOptions | None = None  # of the running profile
        self._stopped = Profile([])

    async def check_profile(self, options: ProfileOptions, folder: str, name: str) -> None:
        """Raise now if the profile could not be taken or written."""
        if options.with_stack and self._config.backend == "cpu":
            raise RequestError("with_stack needs --backend torch: the cpu backend's ops run outside Python")
        for kind in (_TRACE, _MEMORY_SNAPSHOT):
            if os.path.lexists(path := await asyncio.to_thread(self._path, folder, name, kind)):
                raise RequestError(f"{path.name} exists already; choose another profile_id")

    async def start_profile(self, options: ProfileOptions) -> None:
        try:
            await asyncio.to_thread(self._runner().start_profile, options)
        except RuntimeError as error:
            raise RequestError(f"the backend's profiler cannot start: {error}") from error
        self._options, self._tracer.events = options, []
        self._sampling.spawn(self._sample_memory())

    async def stop_profile(self) -> None:
        options, self._options = self._options, None
        if options is None:
            return
        self._sampling.cancel()
        own, self._tracer.events = self._tracer.events or [], None
        events, snapshot = await asyncio.to_thread(self._runner().stop_profile)
        if "MEM" in options.activities and snapshot is None:
            snapshot = await asyncio.to_thread(_host_snapshot)
        # The engine's spans are CPU activity, and its counters are of memory too.
        kept = {"X": {"CPU"}, "C": {"CPU", "MEM"}}
        own = [event for event in own if kept[event["ph"]].intersection(options.activities)]
        self._stopped = Profile(own + events, snapshot)

    async def write_files(self, folder: str, name: str) -> list[str]:
        """Write the last stopped profile. Returns the files' paths."""
        (events, snapshot), self._stopped = self._stopped, Profile([])

        def write() -> list[str]:
            laid_out = to_trace_process(events, f"{name} rank {self._rank}", os.getpid())
            paths = [_write(self._path(folder, name, _TRACE), _encode_trace(laid_out))]
            if snapshot is not None:
                paths.append(_write(self._path(folder, name, _MEMORY_SNAPSHOT), [msgspec.json.encode(snapshot)]))
            return paths

        return await asyncio.to_thread(write)

    async def start_counting_experts(self) -> None:
        await asyncio.to_thread(self._runner().start_counting_experts)

    async def stop_counting_experts(self) -> list[list[int]]:
        """The tokens routed to each expert, for each of this rank's MoE layers."""
        return [counts.tolist() for counts in await asyncio.to_thread(self._runner().stop_counting_experts)]

    async def _sample_memory(self) -> None:
        while True:
            self._tracer.count("memory", resident_bytes=_resident_bytes())
            await asyncio.sleep(_SAMPLE_EVERY_S)

    def _path(self, folder: str, name: str, kind: str) -> Path:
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
        return inner / f"{name}-rank{self._rank}.{kind}.json.gz"


def _encode_trace(events: Iterator[Event]) -> Iterator[bytes]:
    yield b'{"traceEvents":[' + msgspec.json.encode(next(events))
    while some := list(islice(events, _EVENTS_PER_WRITE)):
        yield b"," + msgspec.json.encode(some)[1:-1]
    yield b"]}"


def _write(path: Path, chunks: Iterable[bytes]) -> str:
    try:
        with gzip.open(path, "xb", compresslevel=3) as file:  # exclusive creation follows no symlink
            file.writelines(chunks)
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from error
    return str(path)


def _host_snapshot() -> dict[str, Any]:
    """The process's mappings, in place of a GPU allocator's segments. Only Linux lists them."""
    text = Path("/proc/self/smaps").read_text(errors="replace") if sys.platform == "linux" else ""
    mappings = re.findall(r"^([0-9a-f]+)-([0-9a-f]+)(?: \S+){4} *([^\n]*).*?^Rss: +(\d+)", text, re.M | re.S)
    segments = [
        {
            "address": int(start, 16),
            "total_size": int(end, 16) - int(start, 16),
            "active_size": 1024 * int(kib),
            "name": name,
        }
        for start, end, name, kib in mappings
    ]
    return {"segments": segments, "resident_bytes": _resident_bytes()}


def _resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS tells only the peak
