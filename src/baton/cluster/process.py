"""A worker as a child process of `baton up`.

The child inherits its bound socket, so no other process can take its port meanwhile. Its standard input is a
pipe that nothing writes to: it closes when the parent exits, however that happens. Its standard output carries
only the reason for a failed start.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from baton.config import LAST_SAVES_S, Role, flag_name
from baton.errors import SetupError
from baton.runtime import net
from baton.runtime.subprocesses import send_signal

_STOP_TIMEOUT_S = 5.0


class WorkerProcess:
    def __init__(self, role: Role, environment: Mapping[str, str], host: str = "127.0.0.1") -> None:
        self.role = role
        self.url = ""
        self._flags: Sequence[str] = ()
        self._environment = environment
        self._host = host
        self._port = 0
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, flags: Sequence[str]) -> None:
        """Start or restart the worker, on its previous port if that is still free."""
        self._flags = flags
        try:
            sock = net.bind(self._host, self._port)
        except SetupError:
            sock = net.bind(self._host, 0)
        if self._process and self._process.stdin:
            self._process.stdin.close()
        with sock:
            self._port, self.url = sock.getsockname()[1], net.local_url(sock)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "baton", "serve", *self._flags, "--supervised"),
                f"--inherited-socket={sock.fileno()}",
                f"--disaggregation-mode={'null' if self.role == 'unified' else self.role}",
                "--disaggregation-bootstrap-port=0",
                env={**os.environ, **self._environment},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=[sock.fileno()],
                start_new_session=True,  # Ctrl-C goes to the parent alone, which stops everything in order
            )

    async def ended(self) -> str:
        """Wait for the process to end, and say why it did."""
        assert self._process is not None and self._process.stdout is not None
        failure = (await self._process.stdout.read()).decode(errors="replace").strip()
        code = await self._process.wait()
        how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return failure or f"the {self.role} worker {how}"

    async def stop(self) -> None:
        """Stop the worker without draining it, since the router has already waited for its requests."""
        if self._process is not None and self._process.returncode is None:
            send_signal(self._process, signal.SIGINT)
            flush_s = LAST_SAVES_S if flag_name("enable_hierarchical_cache") in self._flags else 0
            try:
                await asyncio.wait_for(self._process.wait(), _STOP_TIMEOUT_S + flush_s)
            except TimeoutError:
                send_signal(self._process, signal.SIGKILL)
                await self._process.wait()
