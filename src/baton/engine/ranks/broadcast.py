"""Receives weights on one rank, from trainers that broadcast them over torch.distributed groups.

A child process joins each group in the rank's place, because PyTorch's waits cannot be interrupted, gloo aborts a
process that is sent more than it expects, and the cpu backend should not have to keep PyTorch in memory.
"""

import asyncio
import signal
import socket
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import NamedTuple

import msgspec

from baton.checkpoint.pushed import TensorSpec
from baton.errors import RequestError, install_hint
from baton.runtime.subprocesses import send_signal

_START_S = 60.0  # added to PyTorch's own timeout, to allow for its import
_EXIT_S = 10.0


class GroupSpec(NamedTuple):
    group_name: str
    host: str
    port: int
    rank: int  # in the group; a worker's ranks take consecutive ones
    world_size: int
    backend: str | None
    timeout_s: float  # of each wait for the trainer


class BroadcastSpec(NamedTuple):
    specs: list[TensorSpec]
    descriptor: int | None  # of the file to which their bytes are appended; only for the leader's own rank


class _GroupProcess(NamedTuple):
    process: Process
    descriptors: socket.socket  # passes the process an unlinked file
    timeout_s: float

    async def run(self, command: GroupSpec | BroadcastSpec, answer_count: int, failure: str) -> None:
        """Send a command, and read its answers. Each is an empty line, or the reason for a failure."""
        assert self.process.stdin is not None and self.process.stdout is not None
        with suppress(RuntimeError):  # the process has exited, which reading its answer reports
            self.process.stdin.write(msgspec.json.encode(command) + b"\n")
        for _ in range(answer_count):
            try:
                answer = await asyncio.wait_for(self.process.stdout.readline(), self.timeout_s + _START_S)
            except TimeoutError:
                answer = b"the trainer did not answer within the timeout"
            if answer != b"\n":
                reason = answer.decode().strip() or "the receiver has ended, as it does if shapes or dtypes are wrong"
                raise RequestError(f"{failure}: {reason}")


async def _start_receiver(device: str) -> tuple[Process, socket.socket]:
    ours, theirs = socket.socketpair()
    command = sys.executable, "-P", "-m", "baton.engine.ranks.broadcast_process", device, str(theirs.fileno())
    with theirs, ExitStack() as on_failure:
        on_failure.callback(ours.close)
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, pass_fds=[theirs.fileno()], start_new_session=True
        )
        on_failure.pop_all()
    return process, ours


class BroadcastReceiver:
    def __init__(self, device: str) -> None:
        self._device = device
        self._groups: dict[str, _GroupProcess] = {}

    async def join(self, group_spec: GroupSpec) -> None:
        """Returns when the whole group has joined. Call `leave` afterwards, even if this fails."""
        if find_spec("torch") is None:
            raise RequestError(f"a group needs PyTorch on the worker; {install_hint('torch')}")
        if group_spec.backend == "nccl" and self._device == "cpu":
            raise RequestError("backend is nccl, and this worker has no GPU; use gloo")
        device = "cpu" if group_spec.backend == "gloo" else self._device
        try:
            process, descriptors = await _start_receiver(device)
        except OSError as error:
            raise RequestError(f"cannot start a process for the group: {error}") from None
        group = self._groups[group_spec.group_name] = _GroupProcess(process, descriptors, group_spec.timeout_s)
        place = f"master_address {group_spec.host!r} and master_port {group_spec.port}"
        await group.run(group_spec, 1, f"cannot join the group at {place}")

    async def receive(self, name: str, broadcast_spec: BroadcastSpec) -> None:
        failure = "the broadcast failed, and the worker has left the group"
        group = self._groups[name]
        if broadcast_spec.descriptor is not None:
            with suppress(OSError):  # the process has exited, which reading its answer reports
                socket.send_fds(group.descriptors, [b"\0"], [broadcast_spec.descriptor])
        await group.run(broadcast_spec, len(broadcast_spec.specs), failure)

    async def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.descriptors.close()
            send_signal(group.process, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(group.process.communicate(), _EXIT_S)

    async def close(self) -> None:
        for name in list(self._groups):
            await self.leave(name)
