"""Reads LoRA adapters on one rank, and installs them in its runner."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from baton.backends import Runner
from baton.checkpoint.adapter import LoraAdapter, projection_weights, read_adapter
from baton.checkpoint.checkpoint import Checkpoint
from baton.errors import SetupError
from baton.layout.parallel import Shard


class RankLoras:
    def __init__(
        self, shard: Shard, checkpoint: Checkpoint, runner: Callable[[], Runner], download_dir: str | None
    ) -> None:
        self._shard = shard
        self._model = replace(checkpoint.model, draft_head=None)
        self._tensors = checkpoint.tensors
        self._download_dir = download_dir
        self._runner = runner
        self._staged: dict[int, LoraAdapter] = {}
        self._installed: set[int] = set()

    async def read(self, number: int, path: str, commit: str | None) -> bytes:
        """Read and validate an adapter while steps keep running. Returns its digest."""
        self._staged[number] = await asyncio.to_thread(self._prepare, path, commit)
        return self._staged[number].digest

    def discard_staged(self) -> None:
        self._staged.clear()

    async def install(self, number: int) -> None:
        """Call this and `remove` only while no step is in flight."""
        try:
            await asyncio.to_thread(self._runner().add_adapter, number, self._staged[number])
        except ValueError as error:
            raise SetupError(f"The backend refuses the adapter: {error}. Check its lora_alpha.") from error
        except (MemoryError, OSError, RuntimeError) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise SetupError(f"The backend cannot take the adapter ({cause}). Unload others to free memory.") from error
        self._installed.add(number)

    async def remove(self, number: int) -> None:
        if number in self._installed:
            self._installed.remove(number)
            await asyncio.to_thread(self._runner().remove_adapter, number)

    def _prepare(self, path: str, commit: str | None) -> LoraAdapter:
        try:
            adapter = read_adapter(path, self._model, self._tensors, commit, self._download_dir)
            # The first call of `factors` is slow, so it must not happen in `install`, which pauses steps.
            for weight in projection_weights(self._model.part(self._shard)):
                adapter.factors(weight)
        except MemoryError:
            raise SetupError(f"There is no memory left to read {path!r}. Unload other adapters.") from None
        return adapter
