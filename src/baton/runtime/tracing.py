"""Events in Chrome's trace format, which are kept only while a profile is being taken."""

import time
from collections.abc import Iterable, Iterator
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

    def count(self, name: str, **values: float) -> None:
        """Add a sample to a counter track."""
        if self.events is not None and len(self.events) < MAX_EVENTS:
            self.events.append({"ph": "C", "name": name, "ts": now_us(), "args": values})


@contextmanager
def _recording(events: list[Event], track: str, name: str, details: dict[str, object]) -> Iterator[None]:
    start_us = now_us()
    try:
        yield
    finally:
        if len(events) < MAX_EVENTS:
            events.append(complete_event(track, name, start_us, now_us(), **details))


def to_trace_process(events: Iterable[Event], process: str, pid: int) -> Iterator[Event]:
    """Format events as one process with named tracks.

    Trace viewers need a thread's spans to nest, so a track whose spans overlap gets a thread for each lane.
    """
    yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": process}}
    open_ends: dict[tuple[str, object], list[list[float]]] = {}  # for each track and lane, innermost last
    threads: dict[tuple[str, object, int], int] = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event.get("dur", 0))):
        if event["ph"] != "X":
            yield event | {"pid": pid, "tid": 0}
            continue
        track, source = event["cat"], event.get("tid")
        lane = _take_lane(open_ends.setdefault((track, source), []), event["ts"], event["ts"] + event["dur"])
        if (key := (track, source, lane)) not in threads:
            earlier = sum(other[0] == track for other in threads)
            threads[key] = len(threads) + 1
            name = f"{track} {earlier + 1}" if earlier else track
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": threads[key], "args": {"name": name}}
        yield event | {"pid": pid, "tid": threads[key]}


def _take_lane(lanes: list[list[float]], start_us: float, end_us: float) -> int:
    for number, ends in enumerate(lanes):
        while ends and ends[-1] <= start_us:
            ends.pop()
        if not ends or end_us <= ends[-1]:
            ends.append(end_us)
            return number
    lanes.append([end_us])
    return len(lanes) - 1
