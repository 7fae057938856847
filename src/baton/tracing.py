"""Events in Chrome's trace format, which are kept only while a profile is being taken."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Event = dict[str, Any]

MAX_EVENTS = 500_000  # from one source; later ones are dropped
_NOTHING = nullcontext()


def now_us() -> float:
    """The system's monotonic clock, which a host's processes and the native kernels share."""
    return time.monotonic_ns() / 1000


def complete_event(track: str, name: str, start_us: float, end_us: float, **details: object) -> Event:
    return {"ph": "X", "cat": track, "name": name, "ts": start_us, "dur": end_us - start_us, "args": details}


class Tracer:
    def __init__(self) -> None:
        self.events: list[Event] | None = None

    def span(self, track: str, name: str, **details: object) -> AbstractContextManager[None]:
        return _NOTHING if self.events is None else _recording(self.events, track, name, details)


@contextmanager
def _recording(events: list[Event], track: str, name: str, details: dict[str, object]) -> Iterator[None]:
    start_us = now_us()
    try:
        yield
    finally:
        if len(events) < MAX_EVENTS:
            events.append(complete_event(track, name, start_us, now_us(), **details))
