"""PyTorch's profiler, as Chrome trace events."""

import threading
import time

from torch.profiler import ProfilerActivity, profile

from baton.runtime.tracing import MAX_EVENTS, Event, complete_event, now_us

_MOST_STEPS = 256  # the profiler keeps every event in memory, and a step has thousands

_in_use = threading.Lock()  # a process can run one profiler, but may have a second runner for images


class TorchProfile:
    """All of its methods belong on the thread that launches the steps."""

    def __init__(self, with_gpu: bool) -> None:
        self._steps = 0
        self._events: list[Event] = []
        self._profiler = None
        if _in_use.acquire(blocking=False):
            self._profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * with_gpu])
            self._profiler.start()

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            self.stop()

    def stop(self) -> list[Event]:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return self._events
        try:
            profiler.stop()
        finally:
            _in_use.release()
        offset_us = now_us() - time.time_ns() / 1000
        assert profiler.profiler and profiler.profiler.kineto_results
        for event in profiler.profiler.kineto_results.events()[:MAX_EVENTS]:
            track = "ops" if event.device_type().name == "CPU" else "GPU"
            start_us = event.start_ns() / 1000 + offset_us
            self._events.append(complete_event(track, event.name(), start_us, start_us + event.duration_ns() / 1000))
        return self._events
