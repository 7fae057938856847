"""Loads and unloads a worker's LoRA adapters."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import count

from baton.checkpoint.hub import find_adapter, parse_lora_path
from baton.engine.admin.rank_errors import as_request_errors
from baton.engine.model import LoadedAdapter, LoadedModel
from baton.engine.ranks.executor import Executor
from baton.errors import RequestError, SetupError
from baton.limits import MAX_NAME_CHARS
from baton.runtime.serial_queue import SerialQueue
from baton.runtime.tasks import Tasks, all_of

logger = logging.getLogger(__name__)

MAX_ADAPTERS = 64
_READ_TIMEOUT_S = 600.0
_UNLOAD_WAIT_S = 600.0


class LoraManager:
    def __init__(
        self, model: LoadedModel, executor: Executor, steps_paused: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        self._model = model
        self._rank_loras = [handle.loras for handle in executor.handles]
        self._steps_paused = steps_paused
        self._serial_queue = SerialQueue()
        self._unloads = Tasks()
        self._numbers = count(1)
        self._installed_count = 0  # on the ranks, including those that are being unloaded

    @property
    def paths(self) -> dict[str, str]:
        """The path of each adapter, by name."""
        return {name: adapter.path for name, adapter in self._model.adapters.items()}

    async def load_initial(self) -> None:
        """Load the adapters of --lora-paths."""
        for given in self._model.config.lora_paths:
            try:
                await self.load(*parse_lora_path(given))
            except RequestError as error:
                raise SetupError(f"--lora-paths: {error}") from error

    async def load(self, name: str, path: str, revision: str | None = None) -> str | None:
        """Load on every rank or on none, while requests keep running. Returns the hub commit, or None for a folder."""
        served_name = self._model.config.model_name
        if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
            raise RequestError(f"lora_name must be 1 to {MAX_NAME_CHARS} printable characters", field="lora_name")
        if f"{name}:".startswith(f"{served_name}:"):
            raise RequestError(f"lora_name {name!r} clashes with the model's name; choose another", field="lora_name")
        with as_request_errors():
            return await self._serial_queue.run(partial(self._load, name, path, revision))

    async def unload(self, name: str) -> None:
        """New requests cannot name it from now on, and those under way keep it to their end."""
        if (adapter := self._model.adapters.pop(name, None)) is None:
            raise RequestError(f"lora_name {name[:MAX_NAME_CHARS]!r} is not loaded", field="lora_name")
        _, unfinished = await asyncio.wait(
            [self._unloads.spawn(self._remove_when_unused(adapter))], timeout=_UNLOAD_WAIT_S
        )
        if unfinished:
            raise RequestError(
                f"requests still use {name!r} after {_UNLOAD_WAIT_S:.0f} s; "
                "no new one can name it, and it will be freed when they have ended"
            )

    async def _load(self, name: str, path: str, revision: str | None) -> str | None:
        number, present = next(self._numbers), self._model.adapters.get(name)
        if not present and self._installed_count >= MAX_ADAPTERS:
            raise RequestError(f"the limit of {MAX_ADAPTERS} loaded adapters is reached; unload one first")
        try:
            digest, commit = await self._read(number, path, revision)
            if present and present.digest != digest:
                message = f"lora_name {name!r} is loaded with other content; unload it first, or choose another name"
                raise RequestError(message, field="lora_name")
            if name not in self._model.adapters:
                await self._install(number)
                self._model.adapters[name] = LoadedAdapter(name, path, number, digest)
                logger.info("loaded the adapter %r from %r", name, path)
            return commit
        finally:
            for loras in self._rank_loras:
                loras.discard_staged()

    async def _read(self, number: int, path: str, revision: str | None) -> tuple[bytes, str | None]:
        try:
            async with asyncio.timeout(_READ_TIMEOUT_S):
                # Once, so that all ranks read one commit.
                _, commit = await asyncio.to_thread(find_adapter, path, revision, self._model.config.download_dir)
                digests = await all_of(loras.read(number, path, commit) for loras in self._rank_loras)
        except TimeoutError:
            raise RequestError(f"{path!r} was not read in {_READ_TIMEOUT_S:.0f} s; download it first") from None
        if len(set(digests)) > 1:
            raise RequestError(f"the ranks found different adapters at {path!r}; give every node the same files")
        return digests[0], commit

    async def _install(self, number: int) -> None:
        async with self._steps_paused():
            try:
                await all_of(loras.install(number) for loras in self._rank_loras)
            except Exception:
                await all_of(loras.remove(number) for loras in self._rank_loras)
                raise
        self._installed_count += 1

    async def _remove_when_unused(self, adapter: LoadedAdapter) -> None:
        await adapter.until_unused()
        await asyncio.wait([self._serial_queue.start(partial(self._remove, adapter))])  # it fails only with the worker

    async def _remove(self, adapter: LoadedAdapter) -> None:
        async with self._steps_paused():
            await all_of(loras.remove(adapter.number) for loras in self._rank_loras)
        self._installed_count -= 1
        logger.info("unloaded the adapter %r", adapter.name)
