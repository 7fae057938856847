"""The KV pool's memory: private, or in a file that other workers on this host can be given to read."""

import fcntl
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from baton.backends.memory import HUGE_PAGE_BYTES, collapse, map_file, reserve
from baton.backends.runner import RunnerOptions
from baton.core.step import StepPlan


class PoolMemory:
    def __init__(self, options: RunnerOptions, slack_bytes: int = 0) -> None:
        self._stride_bytes = options.layout.page_stride_bytes
        size_bytes = options.page_count * self._stride_bytes + slack_bytes
        self.descriptor: int | None = None
        self._collapsed_bytes = 0
        self._collapser = ThreadPoolExecutor(1, "huge pages")
        if options.shares_pool and sys.platform == "linux":
            self.descriptor = sealed_file(size_bytes)
            self.memory = map_file(self.descriptor, size_bytes)
        else:
            self.memory = reserve(size_bytes, "the KV pool")

    def prepare_for(self, plan: StepPlan) -> None:
        """A file gets huge pages only on request. Asking as the pool fills keeps its unused end free of cost."""
        if self.descriptor is None:
            return
        last_page = max((max(segment.pages) for segment in plan.segments), default=-1)
        while self._collapsed_bytes < (last_page + 1) * self._stride_bytes:
            self._collapser.submit(collapse, self.memory[self._collapsed_bytes :][:HUGE_PAGE_BYTES])
            self._collapsed_bytes += HUGE_PAGE_BYTES

    def close(self) -> None:
        self._collapser.shutdown(cancel_futures=True)
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor, self.memory = None, self.memory[:0].copy()


def sealed_file(size_bytes: int) -> int:
    """A file with no name, which goes with its last holder. It cannot shrink, which would crash its readers."""
    descriptor = os.memfd_create("baton-kv", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size_bytes)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return descriptor
