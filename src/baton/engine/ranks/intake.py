"""One rank's part in the groups over which trainers broadcast weights."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from baton.errors import RequestError
from baton.models.pushed import TensorSpec, bytes_of

if TYPE_CHECKING:
    from baton.backends.trainer_group import TrainerGroup

Result = TypeVar("Result")

_GRACE_S = 30.0  # beyond the timeout that PyTorch keeps itself, for importing it


class Invitation(NamedTuple):
    group_name: str
    host: str
    port: int
    first_rank: int  # of this worker's
    world_size: int
    backend: str | None
    timeout_s: float  # of each wait for the trainer


class Intake:
    def __init__(self, device: str) -> None:
        self._device = device
        self._groups: dict[str, TrainerGroup] = {}
        self._timeouts_s: dict[str, float] = {}

    async def join(self, invitation: Invitation, number: int) -> None:
        """As the worker's rank of this number. Returns when every member has joined."""
        name, host, port, first_rank, size, backend, timeout_s = invitation
        if find_spec("torch") is None:
            raise RequestError('a group needs PyTorch on the worker; in a clone of Baton, run: pip install ".[torch]"')
        if backend == "nccl" and self._device == "cpu":
            raise RequestError("backend is nccl, and this worker has no GPU; use gloo")
        device = "cpu" if backend == "gloo" else self._device

        def connect() -> "TrainerGroup":
            from baton.backends.trainer_group import TrainerGroup

            return TrainerGroup(host, port, name, first_rank + number, size, device, timeout_s)

        failure = f"cannot join the group at master_address {host!r} and master_port {port}"
        self._groups[name], self._timeouts_s[name] = await _wait_for(connect, timeout_s, failure), timeout_s

    async def receive(self, name: str, specs: list[TensorSpec], path: str | None) -> None:
        """Take a broadcast for each, and append its bytes to the file if one is named."""
        group, failure = self._groups[name], "the broadcast failed, and the worker has left the group"

        def receive_all() -> None:
            with ExitStack() as stack:
                file = path and stack.enter_context(Path(path).open("r+b"))
                for spec in specs:
                    tensor = group.receive(spec.dtype, spec.shape)
                    if file:
                        file.seek(0, 2)
                        file.write(bytes_of(tensor))

        await _wait_for(receive_all, self._timeouts_s[name] * len(specs), failure)

    async def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            await _wait_for(group.close, self._timeouts_s.pop(name), "cannot leave the group")


async def _wait_for(work: Callable[[], Result], timeout_s: float, failure: str) -> Result:
    """On a thread that the process does not wait for as it exits, since nothing can interrupt PyTorch's waits."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(RequestError(f"{failure}: {str(error).partition(chr(10))[0]}"))

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="baton-trainer", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), timeout_s + _GRACE_S)
    except TimeoutError:
        raise RequestError(f"{failure}: the trainer did not answer within the timeout") from None
