"""Processes for work whose cost depends on user input. Unlike a thread, a process can be killed, and has its own GIL.

A fork server loads what the work needs, once, and then forks a child for each socket that it is sent. A child ends
when its socket closes, or when it exceeds its CPU time or memory limit.
"""

import asyncio
import mmap
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from baton.errors import RequestError

_HEADER_BYTES = 4
_BUFFER_BYTES = 2**20
_RETRY_S = 0.1
# llguidance recurses along a chain of rules, and the longest that a request may hold must not overflow this.
_STACK_BYTES = 512 * 2**20


class ProcessEnded(Exception):
    """The process at the other end of a connection has exited."""


class ChildConnection:
    """The worker's connection to a child: length-prefixed messages over a socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @property
    def has_ended(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, message: bytes) -> None:
        if not self._writer.is_closing():  # otherwise `receive` reports the failure
            self._writer.write(_framed(message))

    async def receive(self) -> bytes:
        try:
            return await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(_HEADER_BYTES)))
        except (asyncio.IncompleteReadError, OSError):
            raise ProcessEnded from None

    def close(self) -> None:
        self._writer.transport.abort()


class ForkServer:
    """Runs `module` from its first use until `close`, and starts it again if it is lost."""

    def __init__(self, module: str, make_setup: Callable[[], bytes] = bytes) -> None:
        self._module = module
        self._make_setup = make_setup
        self._is_closed = False
        self._task: asyncio.Task[None] | None = None
        self._started: asyncio.Future[tuple[socket.socket, bytes]]

    async def setup_reply(self) -> bytes:
        """The module's reply to its setup message."""
        return (await self._start())[1]

    @asynccontextmanager
    async def fork(self) -> AsyncIterator[ChildConnection]:
        """A new child, which ends with the block."""
        for _attempt in range(2):  # the server may have been killed just now
            control, _ = await self._start()
            ours, theirs = socket.socketpair()
            with theirs, suppress(OSError):  # if it is gone, no child answers below
                socket.send_fds(control, [b"f"], [theirs.fileno()])
            with closing(await _connect(ours)) as child:
                try:
                    await child.receive()
                except ProcessEnded:
                    await asyncio.sleep(_RETRY_S)
                    continue
                yield child
                return
        raise self._not_started()

    def close(self) -> None:
        self._is_closed = True
        if self._task:
            self._task.cancel()

    async def _start(self) -> tuple[socket.socket, bytes]:
        if self._is_closed:
            raise RequestError("the worker is shutting down", status=503)
        if self._task is None or self._task.done():
            self._started = started = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._run())
            self._task.add_done_callback(partial(self._on_ended, started))
        return await asyncio.shield(self._started)

    async def _run(self) -> None:
        process = None
        try:
            control, theirs = socket.socketpair()
            with control, theirs, closing(await _connect(control.dup())) as server:
                # In a session of its own, since Ctrl-C is for the worker alone.
                command = [sys.executable, "-P", "-m", self._module]
                process = subprocess.Popen(
                    command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
                )
                theirs.close()
                server.send(await asyncio.to_thread(self._make_setup))
                self._started.set_result((control, await server.receive()))
                await server.receive()  # until it ends
        except (ProcessEnded, OSError):
            pass
        finally:
            if process:
                process.kill()
                process.wait()

    def _on_ended(self, started: asyncio.Future[Any], task: asyncio.Task[None]) -> None:
        if not started.done():
            started.set_exception(self._not_started())
            started.exception()  # marks it as retrieved, or asyncio would log it if nobody waits

    def _not_started(self) -> RequestError:
        return RequestError(f"a process for {self._module} could not be started", status=503)


async def _connect(sock: socket.socket) -> ChildConnection:
    return ChildConnection(*await asyncio.open_unix_connection(sock=sock, limit=_BUFFER_BYTES))


def _framed(message: bytes) -> bytes:
    return len(message).to_bytes(_HEADER_BYTES) + message


class ParentConnection:
    """The other end of a `ChildConnection`, in the fork server or a child."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)  # it is non-blocking if the parent has set a default socket timeout

    def send(self, message: bytes) -> None:
        try:
            self.socket.sendall(_framed(message))
        except OSError:
            os._exit(0)

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(_HEADER_BYTES)))

    def _read(self, size_bytes: int) -> bytes:
        chunks = []
        while size_bytes:
            try:
                chunks.append(self.socket.recv(size_bytes, socket.MSG_WAITALL))
            except OSError:
                os._exit(0)
            if not chunks[-1]:
                os._exit(0)
            size_bytes -= len(chunks[-1])
        return b"".join(chunks)


def limit_cpu_time(seconds: float) -> None:
    """The kernel ends this process once it has computed for this much longer. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def serve_forks(load: Callable[[bytes], tuple[bytes, Callable[[ParentConnection], None]]], memory_bytes: int) -> None:
    """A fork server's `main`. From the setup, `load` makes the reply and the function that each child runs."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all processes, and the worker has yet to drain
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = ParentConnection(sys.stdin.fileno())
    setup_reply, work = load(control.receive())
    control.send(setup_reply)
    while descriptors := socket.recv_fds(control.socket, 1, 1)[1]:
        if os.fork() == 0:
            control.socket.close()
            _run_child(ParentConnection(descriptors[0]), work, memory_bytes)
        os.close(descriptors[0])


def _run_child(parent: ParentConnection, work: Callable[[ParentConnection], None], memory_bytes: int) -> NoReturn:
    def run() -> None:
        try:
            _limit_memory(memory_bytes)
            parent.send(b"")
            work(parent)
        finally:
            os._exit(0)

    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # libraries print about bad input
        threading.stack_size(_STACK_BYTES)
        threading.Thread(target=run).start()
        hang_up = select.poll()
        hang_up.register(parent.socket, select.POLLHUP)
        hang_up.poll()
    finally:
        os._exit(0)


def _limit_memory(more_bytes: int) -> None:
    if sys.platform == "linux":  # macOS does not enforce it
        limit_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + more_bytes
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or limit_bytes < soft:
            resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, hard))
