"""Starts and watches the follower processes of one node.

A follower reads its spec from standard input, which keeps the key off its command line. That pipe then stays open, so
the follower exits when its parent does, however that happens. Its standard output carries only its reason for exiting.
"""

import asyncio
import logging
import signal
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.util import find_spec

import msgspec

from baton.config import EngineConfig, LoadFormat
from baton.engine.disagg.peer_settings import PeerSettings
from baton.errors import SetupError, install_hint
from baton.layout.parallel import Parallelism
from baton.runtime import net
from baton.runtime.logs import current_log_format
from baton.runtime.numa import NumaBinding
from baton.runtime.subprocesses import send_signal

RENDEZVOUS_TIMEOUT_S = 600.0  # for all nodes to be started
_MISSED_BEATS_WHILE_STARTING = 120  # importing a large library stalls a process
_EXIT_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class FollowerSpec:
    """The same for all followers of a node. What must agree between nodes comes from the leader."""

    leader_host: str
    leader_port: int
    key: str | None  # to prove to the leader
    cluster_key: str | None
    sizes: Parallelism
    node: int
    model_path: str
    load_format: LoadFormat
    threads: int | None
    base_gpu_id: int
    context_tokens: int | None
    numa_bindings: list[NumaBinding]  # for each rank of the node, or none


def rendezvous_address(config: EngineConfig, cluster_key: str | None) -> tuple[str, int]:
    """Parse --dist-init-addr, and check that a multi-node worker may start there."""
    host, port = net.split_address(config.dist_init_addr or "", "--dist-init-addr")
    if cluster_key is None and not net.is_loopback(host) and host != "localhost":
        raise SetupError(f"nodes that connect to {host} are open to other hosts; give every node a --cluster-key")
    if find_spec("torch") is None:
        raise SetupError(f"--nnodes needs torch.distributed; {install_hint('torch')}")
    return host, port


def missed_beats_while_starting(settings: PeerSettings) -> int:
    return max(_MISSED_BEATS_WHILE_STARTING, settings.missed_beats_allowed)


def ranks_of_node(sizes: Parallelism, node: int, node_count: int) -> range:
    per_node = sizes.rank_count // node_count
    return range(node * per_node, (node + 1) * per_node)


@asynccontextmanager
async def followers(spec: FollowerSpec, ranks: Iterable[int]) -> AsyncIterator[dict[asyncio.Task[str], Process]]:
    """Yields the processes, each keyed by a task that returns its reason for exiting, or "" after a clean exit."""
    level = logging.getLogger("baton").getEffectiveLevel()
    processes: list[Process] = []
    endings: list[asyncio.Task[str]] = []
    try:
        for rank in ranks:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "baton.engine.ranks.follower", str(rank), str(level)),
                current_log_format(),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,  # Ctrl-C goes to the parent alone
            )
            processes.append(process)
            assert process.stdin is not None
            process.stdin.write(msgspec.json.encode(spec) + b"\n")
            endings.append(asyncio.create_task(_exit_reason(process, rank)))
        yield dict(zip(endings, processes, strict=True))
    finally:
        for process in processes:
            send_signal(process, signal.SIGKILL)
        if endings:
            await asyncio.wait(endings, timeout=_EXIT_TIMEOUT_S)


async def run_node(spec: FollowerSpec, ranks: Iterable[int], drain_timeout_s: float, terminated: asyncio.Event) -> None:
    """Run a node other than node 0. After `terminated`, ranks that have joined stay up while node 0 drains."""

    async def wait_out_drain(processes: Iterable[Process]) -> str:
        await terminated.wait()
        for process in processes:
            send_signal(process, signal.SIGTERM)
        return await asyncio.sleep(drain_timeout_s, "")

    async with followers(spec, ranks) as endings:
        leaving = asyncio.create_task(wait_out_drain(endings.values()))
        ended, _ = await asyncio.wait([*endings, leaving], return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if reason := max(ending.result() for ending in ended):
            raise SetupError(reason)


async def _exit_reason(process: Process, rank: int) -> str:
    assert process.stdout is not None
    reason = (await process.stdout.read()).decode(errors="replace").strip()
    if (code := await process.wait()) == 0:
        return ""
    how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    return reason or f"rank {rank} {how}"
