"""Wraps CUDA streams, events, pinned memory and graphs. Each has a CPU fallback, so the GPU path runs without a GPU."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Result = TypeVar("Result")


class StreamEvent:
    """A CUDA event: a point in a stream's work."""

    def __init__(self, event: torch.cuda.Event | None) -> None:
        self._event = event

    def wait(self) -> None:
        """Block this thread until the device has got there."""
        if self._event is not None:
            self._event.synchronize()

    def block_stream(self) -> None:
        """Makes the current stream's later work wait until then, while the host goes on."""
        if self._event is not None:
            self._event.wait()

    @property
    def is_complete(self) -> bool:
        return self._event is None or bool(self._event.query())  # type: ignore[no-untyped-call]


class LazyEvent(StreamEvent):
    """The CPU's stand-in for queued work. It runs only when it is waited for, so that a missing wait shows."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()

    def wait(self) -> None:
        with self._lock:
            if self._work is not None:
                self._work()
            self._work = None

    block_stream = wait

    @property
    def is_complete(self) -> bool:
        return self._work is None


class Stream:
    """A queue of work on the device. Within `with stream:`, this thread's work joins it."""

    def __init__(self, device: torch.device, priority: int = 0) -> None:
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority)  # type: ignore[no-untyped-call]
        self._entered = threading.local()

    def __enter__(self) -> None:
        if self._stream is not None:
            self._entered.context = torch.cuda.stream(self._stream)
            self._entered.context.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._stream is not None:
            self._entered.context.__exit__(*error)

    def mark(self) -> StreamEvent:
        if self._stream is None:
            return StreamEvent(None)
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # its waiter sleeps, and frees a core
        event.record(self._stream)
        return StreamEvent(event)


class Device:
    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)
        self.is_gpu = self.torch.type == "cuda"
        self._graph_memory: Any = None
        self._capture_stream: torch.cuda.Stream | None = None

    @property
    def kind(self) -> str:
        """Devices of one kind run the same machine code."""
        return "sm_{}{}".format(*torch.cuda.get_device_capability(self.torch)) if self.is_gpu else "cpu"

    def make_current(self) -> None:
        """For this thread. Triton launches on the current device, wherever its arguments lie."""
        if self.is_gpu:
            torch.cuda.set_device(self.torch)

    def new_stream(self) -> Stream:
        """A copy stream. PyTorch pools streams by priority, so another priority never aliases the compute stream."""
        return Stream(self.torch, priority=-1)

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        """Host memory that the device copies to and from while the host goes on."""
        return torch.empty(count, dtype=dtype, pin_memory=self.is_gpu)

    def upload(self, values: NDArray[Any], target: Tensor | None = None) -> Tensor:
        """PyTorch keeps the pinned buffer from reuse until the copy has run."""
        source = torch.from_numpy(values)
        staged = self.pinned(source.numel(), source.dtype).view(source.shape).copy_(source)
        if target is None:
            target = torch.empty_like(staged, device=self.torch)
        return target.copy_(staged, non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        """An asynchronous copy to the host. Read the result only after waiting for a later `Stream.mark`."""
        return self.pinned(values.numel(), values.dtype).view(values.shape).copy_(values, non_blocking=True)

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Captures `work` as a CUDA graph, and returns a function that replays it.

        All of a device's graphs share one memory pool, so a result is valid only until the next replay of any graph.
        """
        if not self.is_gpu:
            return work
        # Freeing a pinned buffer records an event on the stream that used it. Another thread may do so at any time,
        # so the capture has a stream that copies nothing.
        stream = self._capture_stream = self._capture_stream or torch.cuda.Stream(self.torch)  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # kernels cannot be compiled while a graph is captured
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        self._graph_memory = self._graph_memory or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._graph_memory, stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def empty_cache(self) -> None:
        """Releases the allocator's cached memory to the system."""
        if self.is_gpu:
            self._graph_memory = None
            torch.cuda.empty_cache()
        elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
            trim(0)
