"""The KV pool's host memory: private, or a memfd that other workers on this host can map for KV transfer."""

import fcntl
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from baton.backends.runner import RunnerOptions
from baton.core.step import StepPlan
from baton.memory.allocation import HUGE_PAGE_BYTES, collapse, discard, map_file, memory_file, reserve

_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2  # which conda's builds of Python do not name


class PoolMemory:
    def __init__(self, options: RunnerOptions, slack_bytes: int = 0) -> None:
        self._layout = options.pool
        size_bytes = self._layout.size_bytes + slack_bytes
        self.descriptor: int | None = None
        self._collapsed_bytes = self._nothing_collapsed()
        self._collapser = ThreadPoolExecutor(1, "huge pages")
        if options.shares_pool and sys.platform == "linux":
            self.descriptor = sealed_file(size_bytes)
            self.memory = map_file(self.descriptor, size_bytes)
        else:
            self.memory = reserve(size_bytes, "the KV pool")

    def prepare_for(self, plan: StepPlan) -> None:
        """Requests huge pages, which a memfd does not get by default, only as far as the pool is in use."""
        if self.descriptor is None:
            return
        for segment in plan.segments:
            self._collapse_through(max(segment.pages), is_state=False)
            if segment.state_pages:
                self._collapse_through(max(segment.state_pages), is_state=True)

    def release(self) -> None:
        """The contents are lost. The addresses stay valid, and take memory again as they are touched."""
        self._collapser.submit(lambda: None).result()  # a collapse that is still queued would bring pages back
        discard(self.memory, is_file=self.descriptor is not None)
        self._collapsed_bytes = self._nothing_collapsed()

    def close(self) -> None:
        self._collapser.shutdown(cancel_futures=True)
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor, self.memory = None, self.memory[:0].copy()

    def _nothing_collapsed(self) -> dict[bool, int]:
        states_start_bytes = self._layout.start_bytes(0, is_state=True)
        return {False: 0, True: states_start_bytes - states_start_bytes % HUGE_PAGE_BYTES}

    def _collapse_through(self, page: int, is_state: bool) -> None:
        while (start_bytes := self._collapsed_bytes[is_state]) < self._layout.start_bytes(page + 1, is_state):
            self._collapser.submit(collapse, self.memory[start_bytes:][:HUGE_PAGE_BYTES])
            self._collapsed_bytes[is_state] += HUGE_PAGE_BYTES


def sealed_file(size_bytes: int) -> int:
    """A memfd that is sealed against shrinking, which would crash the processes that map it."""
    descriptor = memory_file("baton-kv", allows_sealing=True)
    os.ftruncate(descriptor, size_bytes)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
    return descriptor
