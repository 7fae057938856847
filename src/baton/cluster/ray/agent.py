"""The Ray actor that runs `baton serve` on a node.

The child process dies with the actor, and the actor with its placement group, its node or the driver.
"""

import asyncio
import os
from collections.abc import Mapping, Sequence

from baton.checkpoint.checkpoint import open_checkpoint
from baton.cluster.process import WorkerProcess
from baton.config import EngineConfig, Role
from baton.errors import SetupError
from baton.runtime import net
from baton.sizing.devices import gpu_support_for, resolve
from baton.sizing.sizes import compute_sizes

_PARENT_POLL_S = 0.5


class Agent:
    def __init__(self, ip: str, gpu_ids: Sequence[str]) -> None:
        if gpu_ids:  # those of all its ranks' bundles; Ray would expose only the actor's own bundle's
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
        self._ip = ip
        self._raylet_pid = os.getppid()
        self._process: WorkerProcess | None = None
        self._ending: asyncio.Task[str] | None = None

    async def free_address(self) -> str:
        with net.bind(self._ip, 0) as sock:
            return net.host_and_port(*sock.getsockname()[:2])

    async def pool_tokens(self, config: EngineConfig, process_count: int) -> int:
        """The KV pool size if this many processes share the node. This downloads the model if necessary."""
        try:
            checkpoint = await asyncio.to_thread(
                open_checkpoint,
                config.model_path,
                config.load_format,
                config.revision,
                download_dir=config.download_dir,
            )
        except SetupError as error:
            raise SetupError(f"{error} Every node must be able to open --model-path.") from None
        config = resolve(config, checkpoint.stored_dtype, gpu_support_for(config))
        return compute_sizes(config, checkpoint, process_count).pool_tokens

    async def start(self, role: Role, flags: Sequence[str], environment: Mapping[str, str]) -> str:
        self._process = WorkerProcess(role, environment, self._ip)
        await self._process.start(flags)
        self._ending = asyncio.create_task(self._watch(self._process))
        return self._process.url

    async def ended(self) -> str:
        """Ray does not cancel a call whose caller gave up, so several calls may share this wait."""
        assert self._ending is not None
        return await self._ending

    async def stop(self) -> None:
        if self._process is not None:
            await self._process.stop()

    async def _watch(self, process: WorkerProcess) -> str:
        """Stop the worker if the raylet dies. Ray writes that node off, but an actor with open calls lives on."""
        ending = asyncio.create_task(process.ended())
        while not ending.done():
            if os.getppid() != self._raylet_pid:
                await process.stop()
                return f"Ray has ended on the node at {self._ip}, and so has its {process.role} worker"
            await asyncio.wait([ending], timeout=_PARENT_POLL_S)
        return ending.result()
