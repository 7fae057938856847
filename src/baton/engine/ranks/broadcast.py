"""One rank's part in the groups over which trainers broadcast weights.

A process of its own is the member of each group. PyTorch's waits cannot be interrupted, gloo ends a process that is
sent more than it expects, and the cpu backend should not have to keep PyTorch in memory.
"""

import asyncio
import socket
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import NamedTuple

import msgspec

from baton.checkpoint.pushed import TensorSpec
from baton.errors import RequestError, install_hint

_START_S = 60.0  # beyond the timeout that PyTorch keeps itself, for importing it
_EXIT_S = 10.0


class GroupSpec(NamedTuple):
    group_name: str
    host: str
    port: int
    rank: int  # of the first rank that is invited
    world_size: int
    backend: str | None
    timeout_s: float  # of each wait for the trainer


class BroadcastSpec(NamedTuple):
    specs: list[TensorSpec]
    descriptor: int | None  # of the file to which their bytes are appended; only for the leader's own rank


class _GroupProcess(NamedTuple):
    process: Process
    descriptors: socket.socket  # passes the process a file that has no name
    timeout_s: float

    async def order(self, order: GroupSpec | BroadcastSpec, answer_count: int, failure: str) -> None:
        """Each answer is an empty line, or the reason for a failure."""
        assert self.process.stdin is not None and self.process.stdout is not None
        with suppress(RuntimeError):  # it has ended, which the answer shows
            self.process.stdin.write(msgspec.json.encode(order) + b"\n")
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
        self._handles: dict[str, _GroupProcess] = {}

    async def join(self, group_spec: GroupSpec) -> None:
        """Returns when every member has joined. `leave` is to follow, even if this fails."""
        if find_spec("torch") is None:
            raise RequestError(f"a group needs PyTorch on the worker; {install_hint('torch')}")
        if group_spec.backend == "nccl" and self._device == "cpu":
            raise RequestError("backend is nccl, and this worker has no GPU; use gloo")
        device = "cpu" if group_spec.backend == "gloo" else self._device
        try:
            process, descriptors = await _start_receiver(device)
        except OSError as error:
            raise RequestError(f"cannot start a process for the group: {error}") from None
        handle = self._handles[group_spec.group_name] = _GroupProcess(process, descriptors, group_spec.timeout_s)
        place = f"master_address {group_spec.host!r} and master_port {group_spec.port}"
        await handle.order(group_spec, 1, f"cannot join the group at {place}")

    async def receive(self, name: str, broadcast_spec: BroadcastSpec) -> None:
        failure = "the broadcast failed, and the worker has left the group"
        handle = self._handles[name]
        if broadcast_spec.descriptor is not None:
            with suppress(OSError):  # it has ended, which the answer shows
                socket.send_fds(handle.descriptors, [b"\0"], [broadcast_spec.descriptor])
        await handle.order(broadcast_spec, len(broadcast_spec.specs), failure)

    async def leave(self, name: str) -> None:
        if handle := self._handles.pop(name, None):
            handle.descriptors.close()
            with suppress(ProcessLookupError):
                handle.process.kill()
            with suppress(TimeoutError):
                await asyncio.wait_for(handle.process.communicate(), _EXIT_S)

    async def close(self) -> None:
        for name in list(self._handles):
            await self.leave(name)
