"""The groups that a worker has joined to receive weights from trainers."""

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
        self._intakes = [handle.broadcast for handle in executor.handles]
        self._turns: dict[str, asyncio.Lock] = {}  # by the group's name

    async def join(self, group_spec: GroupSpec) -> None:
        name, end_rank = group_spec.group_name, group_spec.rank + len(self._intakes)
        if name in self._turns:
            raise RequestError(f"group_name {name!r} is in use; end it with /destroy_weights_update_group")
        if len(self._turns) >= _MAX_GROUPS:
            raise RequestError(f"the limit of {_MAX_GROUPS} groups is reached; see /destroy_weights_update_group")
        if end_rank > group_spec.world_size:
            ranks = f"{group_spec.rank} to {end_rank - 1}"
            raise RequestError(f"world_size is {group_spec.world_size}, and this worker takes ranks {ranks}")
        async with self._turns.setdefault(name, asyncio.Lock()):
            try:
                await all_of(
                    broadcast.join(group_spec._replace(rank=rank))
                    for rank, broadcast in enumerate(self._intakes, group_spec.rank)
                )
            except RequestError:
                await self._forget(name)
                raise

    async def receive(self, name: str, specs: Sequence[TensorSpec], file: IO[bytes]) -> None:
        """Write the broadcast tensors to the file, as safetensors."""
        await asyncio.to_thread(lambda: file.write(header_for(specs)))
        file.flush()
        async with self._free_turn(name):
            try:
                await all_of(
                    broadcast.receive(name, BroadcastSpec(list(specs), None if number else file.fileno()))
                    for number, broadcast in enumerate(self._intakes)
                )
            except RequestError:  # the members no longer agree on which broadcast is next
                await self._forget(name)
                raise

    async def leave(self, name: str) -> None:
        async with self._free_turn(name):
            await self._forget(name)

    def _free_turn(self, name: str) -> asyncio.Lock:
        if name not in self._turns:
            raise RequestError(f"group_name {name!r} is unknown; make it with /init_weights_update_group")
        if self._turns[name].locked():
            raise RequestError(f"group_name {name!r} is waiting for its trainer; wait for that call's reply")
        return self._turns[name]

    async def _forget(self, name: str) -> None:
        try:
            await all_of(broadcast.leave(name) for broadcast in self._intakes)
        finally:
            del self._turns[name]
