"""A worker that `baton up` runs, from both ends.

The child inherits its bound socket, so no other process can take its port meanwhile. Its standard input is a
pipe that nothing writes to: it ends when the parent does, however that happens. Its standard output carries
only the reason for a failed start.
"""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Sequence

from baton import net
from baton.config import Role

_STOP_TIMEOUT_S = 5.0


class WorkerProcess:
    def __init__(self, role: Role, url: str, process: asyncio.subprocess.Process) -> None:
        self.role = role
        self.url = url
        self._process = process

    @classmethod
    async def start(cls, role: Role, flags: Sequence[str]) -> "WorkerProcess":
        with net.bind("127.0.0.1", 0) as sock:
            process = await asyncio.create_subprocess_exec(
                *(
                    sys.executable,
                    "-P",
                    "-m",
                    "baton",
                    "serve",
                    *flags,
                    f"--supervised-socket={sock.fileno()}",
                ),
                f"--disaggregation-mode={'null' if role == 'unified' else role}",
                "--disaggregation-bootstrap-port=0",
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=[sock.fileno()],
                start_new_session=True,  # Ctrl-C goes to the parent alone, which stops everything in order
            )
            return cls(role, net.local_url(sock), process)

    async def ended(self) -> str:
        """Wait for the process to end, and say why it did."""
        assert self._process.stdout is not None
        last_words = (await self._process.stdout.read()).decode(errors="replace").strip()
        code = await self._process.wait()
        how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return last_words or f"the {self.role} worker {how}"

    async def stop(self) -> None:
        if self._process.returncode is None:
            self._process.terminate()
            try:
                await asyncio.wait_for(self._process.wait(), _STOP_TIMEOUT_S)
            except TimeoutError:
                self._process.kill()
                await self._process.wait()


def exit_with_parent() -> None:
    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()
