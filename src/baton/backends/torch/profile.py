"""PyTorch's profiler, as Chrome trace events, and its allocator's snapshot."""

import threading
import time
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from baton.backends.runner import Profile, ProfileOptions
from baton.runtime.tracing import MAX_EVENTS, Event, complete_event, now_us

_MOST_STEPS = 256  # the profiler keeps every event in memory, and a step has thousands
_MOST_ALLOCATIONS = 10_000  # the latest are kept; each has a stack, and encoding them holds the GIL

_in_use = threading.Lock()  # a process can run one profiler, but may have a second runner for images


class TorchProfile:
    """All of its methods belong on the thread that launches the steps."""

    def __init__(self, options: ProfileOptions, is_gpu: bool) -> None:
        self._steps = 0
        self._events: list[Event] = []
        self._profiler: profile | None = None
        self._records_shapes, self._records_memory = options.record_shapes, is_gpu and "MEM" in options.activities
        self._is_running = _in_use.acquire(blocking=False)
        if not self._is_running:
            return
        if self._records_memory:
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=_MOST_ALLOCATIONS)
        if options.has_ops:
            kinds = {"CPU": ProfilerActivity.CPU, "GPU": ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU}
            activities = {kinds[name] for name in options.activities if name in kinds}
            if options.with_stack or options.record_shapes:  # which belong to the host's side of an op
                activities.add(ProfilerActivity.CPU)
            self._profiler = profile(
                activities=activities, with_stack=options.with_stack, record_shapes=options.record_shapes
            )
            self._profiler.start()

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            self._events += self._stop_profiler()

    def stop(self) -> Profile:
        if not self._is_running:
            return Profile([])
        self._is_running = False
        try:
            return Profile(self._events + self._stop_profiler(), self._stop_recording_memory())
        finally:
            _in_use.release()

    def _stop_profiler(self) -> list[Event]:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return []
        profiler.stop()
        assert profiler.profiler and profiler.profiler.kineto_results
        events, offset_us = [], now_us() - time.time_ns() / 1000
        for event in profiler.profiler.kineto_results.events()[:MAX_EVENTS]:
            track = "GPU" if event.device_type().name != "CPU" else "Python" if event.is_python_function() else "ops"
            start_us = event.start_ns() / 1000 + offset_us
            details = {"shapes": event.shapes()} if self._records_shapes and track == "ops" else {}
            span = complete_event(track, event.name(), start_us, start_us + event.duration_ns() / 1000, **details)
            events.append(span | {"tid": event.start_thread_id()} if track == "Python" else span)
        return events

    def _stop_recording_memory(self) -> dict[str, Any] | None:
        if not self._records_memory:
            return None
        snapshot: dict[str, Any] = torch.cuda.memory._snapshot()
        torch.cuda.memory._record_memory_history(None)
        return snapshot
