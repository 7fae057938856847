"""Real servers for the shared stores."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.servers import free_port, wait_until
from tests.system.loopback import library_under_test, require_loopback_only

_LEND = """
import os, sys
os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[2]), 0, "tcp", "", sys.argv[1]) == 0
open(sys.argv[3], "w").close()
sys.stdin.read()
"""


def stores_under_test():
    """Parameters for a test of every store. Mooncake's turn comes in a run of `pytest_with("mooncake", ...)`."""
    if library := library_under_test():
        return [library]
    return ["file", pytest.param("redis", marks=pytest.mark.system)]


class Daemon:
    """A process that a test may freeze, kill and start again."""

    def __init__(self, command, is_ready, url=None):
        self.url = url
        self._command = [str(word) for word in command]
        self._is_ready = is_ready

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        try:
            wait_until(lambda: self.process.poll() is not None or self._is_ready(), timeout_s=30)
            assert self.process.poll() is None, f"{self._command[0]} ended at once"
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@dataclass(frozen=True)
class MooncakeCluster:
    url: str
    master: Daemon
    lender: Daemon


@contextmanager
def redis_server(*flags):
    """Gives a `Daemon` with a `url`. It saves nothing, so it restarts empty."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", "", *flags]
        with Daemon(command, lambda: _listens(port), f"redis://127.0.0.1:{port}") as server:
            yield server


@contextmanager
def mooncake_store(lent_bytes=256 << 20, lease_ms=10_000):
    """A master, and a lender of its own so that values outlive a worker."""
    require_loopback_only("mooncake")
    port = free_port()
    address = f"127.0.0.1:{port}"
    master_command = [
        Path(find_spec("mooncake").origin).with_name("mooncake_master"),
        *("--rpc_address=127.0.0.1", f"--rpc_port={port}", "--rpc_thread_num=2"),
        *("--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"),
        *(f"--default_kv_lease_ttl={lease_ms}", "--minloglevel=2"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        sign = Path(folder, "lending")
        with (
            Daemon(master_command, lambda: _listens(port)) as master,
            Daemon([sys.executable, "-c", _LEND, address, lent_bytes, sign], lambda: _take(sign)) as lender,
        ):
            yield MooncakeCluster(f"mooncake://{address}", master, lender)


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def _take(sign):
    with suppress(FileNotFoundError):
        sign.unlink()
        return True
    return False
