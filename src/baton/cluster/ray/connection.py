"""Joins a running Ray cluster. Baton never starts one, so it never turns on Ray's usage reporting."""

import atexit
import logging
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext

import ray

from baton.errors import SetupError
from baton.runtime import net

logger = logging.getLogger(__name__)

_RETRY_S = 0.2
_MIN_JOIN_TIMEOUT_S = 15.0  # a healthy cluster takes seconds


def connect(address: str, timeout_s: float) -> None:
    if address != "auto":
        _wait_for_listener(address, timeout_s)
    joined: Future[None] = Future()

    def join() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    try:
        with nullcontext() if logger.isEnabledFor(logging.DEBUG) else _silence():
            # In a thread, because `ray.init` takes no deadline, and from the main one it would take over SIGTERM.
            threading.Thread(target=join, name="ray.init", daemon=True).start()
            joined.result(max(timeout_s, _MIN_JOIN_TIMEOUT_S))
    except Exception as error:
        raise SetupError(
            f"cannot join the Ray cluster at {address} ({first_sentence(error)}); "
            "run `baton up` on one of its nodes, with its RAY_AUTH_TOKEN"
        ) from None
    finally:
        if not joined.done():
            atexit.unregister(ray.shutdown)  # it would wait for `ray.init`


def first_sentence(error: Exception) -> str:
    """Ray's errors run to paragraphs."""
    return re.split(r"\.(?:\s|$)|\n", net.describe(error).strip())[0]


@contextmanager
def _silence() -> Iterator[None]:
    """Discard stdout and stderr. Ray's native code prints each failed attempt, before any setting applies."""
    originals = {stream.fileno(): os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    devnull = os.open(os.devnull, os.O_WRONLY)
    try:
        for descriptor in originals:
            os.dup2(devnull, descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        os.close(devnull)


def _wait_for_listener(address: str, timeout_s: float) -> None:
    """Retry until the head node listens, since it may be starting at the same time."""
    host_and_port, deadline = net.split_address(address, "--ray-address"), time.monotonic() + timeout_s
    while True:
        try:
            socket.create_connection(host_and_port, max(deadline - time.monotonic(), _RETRY_S)).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"cannot reach a Ray cluster at {address}: {net.describe(error)}; "
                    "give the address that `ray start --head` printed"
                ) from None
        time.sleep(_RETRY_S)
