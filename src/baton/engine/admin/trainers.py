"""The torch.distributed groups that a worker has joined to receive weights from trainers."""

import asyncio
from collections.abc import Sequence
from typing import IO

from baton.checkpoint.pushed import TensorSpec, header_for
from baton.engine.ranks.broadcast import BroadcastSpec, GroupSpec
from baton.engine.ranks.executor import Executor
from baton.errors import RequestError
from baton.runtime.tasks import all_of

_MAX_GROUPS = 16


class TrainerGroups:
    def __init__(self, executor: Executor) -> None:
        self._receivers = [handle.broadcast for handle in executor.handles]
        self._locks: dict[str, asyncio.Lock] = {}  # by the group's name

    async def join(self, group_spec: GroupSpec) -> None:
        name, end_rank = group_spec.group_name, group_spec.rank + len(self._receivers)
        if name in self._locks:
            raise RequestError(f"group_name {name!r} is in use; end it with /destroy_weights_update_group")
        if len(self._locks) >= _MAX_GROUPS:
            raise RequestError(f"the limit of {_MAX_GROUPS} groups is reached; see /destroy_weights_update_group")
        if end_rank > group_spec.world_size:
            ranks = f"{group_spec.rank} to {end_rank - 1}"
            raise RequestError(f"world_size is {group_spec.world_size}, and this worker takes ranks {ranks}")
        async with self._locks.setdefault(name, asyncio.Lock()):
            try:
                await all_of(
                    receiver.join(group_spec._replace(rank=rank))
                    for rank, receiver in enumerate(self._receivers, group_spec.rank)
                )
            except RequestError:
                await self._forget(name)
                raise

    async def receive(self, name: str, specs: Sequence[TensorSpec], file: IO[bytes]) -> None:
        """Write the broadcast tensors to the file, as safetensors."""
        await asyncio.to_thread(lambda: file.write(header_for(specs)))
        file.flush()
        async with self._idle_lock(name):
            try:
                await all_of(
                    receiver.receive(name, BroadcastSpec(list(specs), None if number else file.fileno()))
                    for number, receiver in enumerate(self._receivers)
                )
            except RequestError:  # the group's ranks no longer agree on which broadcast is next
                await self._forget(name)
                raise

    async def leave(self, name: str) -> None:
        async with self._idle_lock(name):
            await self._forget(name)

    def _idle_lock(self, name: str) -> asyncio.Lock:
        if name not in self._locks:
            raise RequestError(f"group_name {name!r} is unknown; make it with /init_weights_update_group")
        if self._locks[name].locked():
            raise RequestError(f"group_name {name!r} is waiting for its trainer; wait for that call's reply")
        return self._locks[name]

    async def _forget(self, name: str) -> None:
        try:
            await all_of(receiver.leave(name) for receiver in self._receivers)
        finally:
            del self._locks[name]
