"""Non-blocking logging: a server never stalls because nothing reads its stdout or stderr.

`sys.stdout` and `sys.stderr` are replaced, so prints, warnings and tracebacks take the same path as log records.
"""

import atexit
import io
import json
import logging
import math
import os
import select
import stat
import sys
import threading
import time
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TextIO

if TYPE_CHECKING:
    from prometheus_client.core import Metric

logger = logging.getLogger(__name__)

LogFormat = Literal["text", "json"]

_MAX_BACKLOG_BYTES = 2**20
_EXIT_WAIT_S = 2.0
_EXIT_POLL_S = 0.002
_REPEAT_INTERVAL_S = 10.0


class _QueuedOutput(io.RawIOBase):
    """A thread writes the lines out. While the backlog is full, new lines are dropped.

    Each count is changed by one side only, since the buffer above calls `write` from one thread at a time. So there is
    no lock for a signal handler or an exiting interpreter to wait on.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self._descriptor = descriptor
        self._queue = SimpleQueue[bytes]()
        self._queued_bytes = self._dropped_lines = 0  # the callers' side
        self._done_bytes = self._failed_lines = self._reported_lines = 0  # the thread's side
        threading.Thread(target=self._write_out, name=f"baton-{name}", daemon=True).start()

    @property
    def _backlog_bytes(self) -> int:
        return self._queued_bytes - self._done_bytes

    @property
    def is_drained(self) -> bool:
        return self._reported_lines == self._dropped_lines and not self._backlog_bytes

    @property
    def lost_lines(self) -> int:
        return self._dropped_lines + self._failed_lines

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        lines = bytes(data)
        if self._backlog_bytes < _MAX_BACKLOG_BYTES:
            self._queued_bytes += len(lines)
            self._queue.put(lines)
        else:
            self._dropped_lines += lines.count(b"\n")
        return len(lines)

    def _write_out(self) -> NoReturn:
        while True:
            lines = b"".join(self._queue.get() for _ in range(max(self._queue.qsize(), 1)))
            self._write_all(lines)
            self._done_bytes += len(lines)
            count = self._dropped_lines - self._reported_lines
            if count and self._backlog_bytes < _MAX_BACKLOG_BYTES // 2:  # or the report would be dropped too
                logger.error("dropped %d lines, since %s was not being read", count, self.name)
                self._reported_lines += count

    def _write_all(self, lines: bytes) -> None:
        start = 0
        while start < len(lines):
            # Processes share the pipe. It keeps a write whole up to PIPE_BUF, so their lines do not mix.
            end = lines.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or start + select.PIPE_BUF
            try:
                start += os.write(self._descriptor, lines[start:end])
            except BlockingIOError:  # another process has made the shared pipe non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # the reader has gone
                self._failed_lines += lines.count(b"\n", start)
                return


_outputs: list[_QueuedOutput] = []


def start_logging(level: str | int, process_name: str, log_format: str = "text") -> None:
    sys.stdout, sys.stderr = _non_blocking(sys.stdout, "stdout"), _non_blocking(sys.stderr, "stderr")
    atexit.register(_finish_writing)
    logging.basicConfig(handlers=[_handler(process_name, log_format)])
    logging.captureWarnings(log_format == "json")
    logging.getLogger("baton").setLevel(level.upper() if isinstance(level, str) else level)


def log_within_program(level: str | None, log_format: str) -> None:
    """For `baton.Engine`, whose program keeps its own streams, and its own handlers if it has any."""
    own = logging.getLogger("baton")
    if level:
        own.setLevel(level.upper())
    if not own.hasHandlers():
        own.addHandler(_handler("baton", log_format))


def current_log_format() -> LogFormat:
    handlers = [*logging.getLogger("baton").handlers, *logging.getLogger().handlers]
    return "json" if any(isinstance(handler.formatter, _JsonFormatter) for handler in handlers) else "text"


def _handler(process_name: str, log_format: str) -> logging.Handler:
    handler = logging.StreamHandler()
    text = logging.Formatter(f"%(asctime)s {process_name} %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter(process_name) if log_format == "json" else text)
    return handler


class _JsonFormatter(logging.Formatter):
    """A record may bring further keys, as `extra={"fields": {...}}`."""

    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": self._process_name,
            "message": super().format(record),  # with its traceback, if it has one
        }
        return json.dumps(entry | getattr(record, "fields", {}))


def exit_now(status: int) -> NoReturn:
    """End the process without waiting for its threads, once its last lines are out."""
    _finish_writing()
    os._exit(status)


def dropped_lines_metric() -> "Metric":
    from prometheus_client.core import CounterMetricFamily  # which a rank's process never needs

    count = sum(output.lost_lines for output in _outputs)
    return CounterMetricFamily("baton:dropped_log_lines_total", "Log lines that nobody was reading.", count)


class RateLimitedLog:
    """For warnings that clients can cause at any rate. Each message is logged at most once in an interval."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged_s: dict[str, float] = {}

    def warning(self, message: str, *arguments: object) -> None:
        if (now_s := time.monotonic()) - self._logged_s.get(message, -math.inf) >= _REPEAT_INTERVAL_S:
            self._logged_s[message] = now_s
            self._log.warning(message, *arguments)


def _non_blocking(stream: TextIO, name: str) -> TextIO:
    # A file has no reader to wait for, and writing it directly keeps the last lines before a kill.
    if stream is None or stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
        return stream
    stream.flush()
    _outputs.append(output := _QueuedOutput(stream.fileno(), name))
    return io.TextIOWrapper(io.BufferedWriter(output), stream.encoding, "backslashreplace", line_buffering=True)


def _finish_writing() -> None:
    """This polls, because the writer threads share no lock with it (see `_QueuedOutput`)."""
    deadline_s = time.monotonic() + _EXIT_WAIT_S
    while not all(output.is_drained for output in _outputs) and time.monotonic() < deadline_s:
        time.sleep(_EXIT_POLL_S)
