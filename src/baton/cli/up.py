"""Run a router and its workers on this host, or on a Ray cluster."""

import argparse
import asyncio
import json
import secrets
import shlex
import socket
from contextlib import AsyncExitStack, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta, Struct

from baton.cli.flags import (
    add_config_flags,
    add_model_flags,
    add_router_flags,
    read_config,
    read_router_settings,
    to_environment,
    to_flags,
)
from baton.cli.parser import CommandParser
from baton.cli.service import defer_garbage_collection, run_until_signalled, start_logging
from baton.cli.sglang_flags import COMMON, ROUTER, SUPERVISED, WORKER
from baton.config import (
    ControlPlaneConfig,
    EngineConfig,
    LogConfig,
    Role,
    RouterSettings,
    Seconds,
    Size,
    TransferConfig,
)
from baton.errors import SetupError, install_hint
from baton.runtime import net

EXAMPLE = "baton up ibm-granite/granite-4.0-350m"
USAGE = "MODEL [options]"
if TYPE_CHECKING:
    from baton.checkpoint.checkpoint import Checkpoint
    from baton.cluster.launch import LaunchFlags

_EXAMPLES: dict[str, tuple[str, object]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "rerank": ("/v1/rerank", {"query": "Where is Oslo?", "documents": ["In Norway.", "At noon."]}),
    "classify": ("/v1/classify", {"input": "Hello"}),
}
_WorkerCount = Annotated[int, Meta(ge=0, le=256)]
_Workers = list[tuple[Role, EngineConfig]]


class WorkerCounts(Struct, frozen=True, kw_only=True):
    prefill: Annotated[
        _WorkerCount | None, Meta(description="prefill workers (default: 1, or 0 with --unified alone)")
    ] = None
    decode: Annotated[_WorkerCount | None, Meta(description="decode workers (default: as for --prefill)")] = None
    unified: Annotated[_WorkerCount, Meta(description="workers that serve both phases")] = 0

    def roles(self) -> list[Role]:
        usual = 0 if self.unified and not self.prefill and not self.decode else 1
        counts: dict[Role, int | None] = {
            "prefill": self.prefill,
            "decode": self.decode,
            "unified": self.unified,
        }
        return [role for role, count in counts.items() for _ in range(usual if count is None else count)]


class RoleSizes(Struct, frozen=True, kw_only=True):
    prefill_tp_size: Annotated[Size | None, Meta(description="--tp-size of the prefill workers")] = None
    prefill_pp_size: Annotated[Size | None, Meta(description="--pp-size of the prefill workers")] = None
    decode_tp_size: Annotated[Size | None, Meta(description="--tp-size of the decode workers")] = None
    decode_pp_size: Annotated[Size | None, Meta(description="--pp-size of the decode workers")] = None

    def of(self, role: Role) -> dict[str, int]:
        given = {name: size for name, size in msgspec.structs.asdict(self).items() if size}
        return {name.removeprefix(f"{role}_"): size for name, size in given.items() if name.startswith(role)}


class RayConfig(Struct, frozen=True, kw_only=True):
    ray_address: Annotated[
        str | None, Meta(description="put the workers on the Ray cluster at HOST:PORT, or `auto` for this node's")
    ] = None
    ray_timeout: Annotated[Seconds, Meta(description="seconds to wait for it to answer, or to find room")] = 60.0


def add_flags(parser: CommandParser) -> None:
    parser.take_launch_lines(COMMON | SUPERVISED | WORKER | ROUTER)
    add_model_flags(parser)
    add_config_flags(parser, "workers", WorkerCounts)
    add_config_flags(parser, "parallelism by role", RoleSizes)
    add_config_flags(parser, "Ray", RayConfig)
    add_config_flags(parser, "KV transfer", TransferConfig)
    add_router_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    defer_garbage_collection()
    config, settings = read_config(arguments, EngineConfig), read_router_settings(arguments)
    counts, cluster = read_config(arguments, WorkerCounts), read_config(arguments, RayConfig)
    roles = counts.roles()
    if not roles or ("prefill" in roles) != ("decode" in roles):
        raise SetupError("these workers cannot serve; give both --prefill and --decode workers, or --unified")
    if settings.routing.handoff == "always" and "decode" not in roles:
        raise SetupError("--handoff always has no workers to split between; give --prefill and --decode workers")
    role_sizes = read_config(arguments, RoleSizes)
    if "decode" not in roles and role_sizes != RoleSizes():
        raise SetupError("sizes by role do nothing for unified workers; pass --tp-size and --pp-size")
    if config.nnodes > 1 or config.node_rank or config.dist_init_addr:
        raise SetupError("`baton up` places the ranks itself; for --nnodes, run `baton serve` on each node")
    if cluster.ray_address is None and cluster != RayConfig():
        raise SetupError("--ray-timeout does nothing on one host; pass --ray-address too")
    if cluster.ray_address is not None and find_spec("ray") is None:
        raise SetupError(f"--ray-address needs the ray extra; {install_hint('ray')}")
    if settings.control_plane.has_principals and not settings.access.admin_api_key:
        # Otherwise the workers' own admin routes would be open to this host, or closed to the router.
        access = msgspec.structs.replace(settings.access, admin_api_key=secrets.token_hex())
        settings = msgspec.structs.replace(settings, access=access)
    start_logging(arguments, "router")
    sock = net.bind(arguments.host, arguments.port)
    common_flags = [*to_flags(read_config(arguments, TransferConfig)), *to_flags(read_config(arguments, LogConfig))]
    common_flags.append(f"--drain-timeout={settings.drain_timeout_s}")
    from baton.sizing.model_files import generates  # only now, so that a wrong flag is refused at once

    # The parent opens the checkpoint, so that it is downloaded once and memory is divided once.
    config, checkpoint = _pin_commits(config, arguments.stored_quantization, is_served_here=cluster.ray_address is None)
    if "decode" in roles and not generates(config, checkpoint):
        if (counts, role_sizes) != (WorkerCounts(), RoleSizes()) or settings.routing.handoff == "always":
            raise SetupError(
                "this model generates no tokens, so it has no phases to split; give only --unified workers"
            )
        roles = ["unified"]
    workers = [(role, msgspec.structs.replace(config, **role_sizes.of(role))) for role in roles]
    if cluster.ray_address is None:
        _run_here(workers, checkpoint, common_flags, settings, sock)
    else:
        _run_on_ray(workers, checkpoint, common_flags, settings, sock, cluster.ray_address, cluster.ray_timeout)


def _run_here(
    workers: _Workers, checkpoint: "Checkpoint", common_flags: list[str], settings: RouterSettings, sock: socket.socket
) -> None:
    from baton.cluster.process import WorkerProcess
    from baton.cluster.sharing import share_host
    from baton.cluster.supervisor import run_deployment

    # The empty config keeps the workers from inheriting the router's control-plane keys.
    processes = [
        WorkerProcess(role, to_environment(settings.access, config, ControlPlaneConfig())) for role, config in workers
    ]
    launches = _launches(share_host([config for _, config in workers], checkpoint), common_flags)
    announce = partial(_announce, sock, settings, workers[0][1], checkpoint)
    run_until_signalled(partial(run_deployment, processes, launches, settings, sock, announce))


def _run_on_ray(
    workers: _Workers,
    checkpoint: "Checkpoint",
    common_flags: list[str],
    settings: RouterSettings,
    sock: socket.socket,
    address: str,
    timeout_s: float,
) -> None:
    from baton.cluster.keys import keys_across_hosts
    from baton.cluster.ray.connection import connect
    from baton.cluster.ray.deployment import placed_workers
    from baton.cluster.ray.worker import WorkerSpec
    from baton.cluster.supervisor import run_deployment
    from baton.runtime.tasks import cancelled_by
    from baton.sizing.parallelism import resolve_parallelism

    def order(role: Role, config: EngineConfig) -> WorkerSpec:
        config = _with_absolute_paths(config, checkpoint)
        return WorkerSpec(role, config, resolve_parallelism(config, checkpoint).rank_count)

    orders = [order(*worker) for worker in workers]
    launches = _launches([each.config for each in orders], common_flags)
    router_access, worker_access = keys_across_hosts(settings.access)
    settings = msgspec.structs.replace(settings, access=router_access)
    connect(address, timeout_s)

    async def serve(terminated: asyncio.Event) -> None:
        async with AsyncExitStack() as stack:
            with cancelled_by(terminated):  # there is nothing to drain yet
                placed = await stack.enter_async_context(
                    placed_workers(orders, to_environment(worker_access, workers[0][1]), timeout_s)
                )
            announce = partial(_announce, sock, settings, workers[0][1], checkpoint)
            await run_deployment(placed, launches, settings, sock, announce, terminated, worker_access.admin_api_key)

    run_until_signalled(serve)


def _with_absolute_paths(config: EngineConfig, checkpoint: "Checkpoint") -> EngineConfig:
    """A Ray node has another working directory, and maybe another home."""
    from baton.text import fastchat

    if checkpoint.commit is None:
        path = str(checkpoint.path.absolute())
        config = msgspec.structs.replace(config, model_path=path, served_model_name=config.model_name)
    if config.tokenizer_path and (tokenizer := Path(config.tokenizer_path)).exists():
        config = msgspec.structs.replace(config, tokenizer_path=str(tokenizer.absolute()))
    if config.chat_template and config.chat_template not in fastchat.BUILT_IN:
        config = msgspec.structs.replace(config, chat_template=str(Path(config.chat_template).expanduser().absolute()))
    return config


def _pin_commits(
    config: EngineConfig, stored_quantization: str | None, *, is_served_here: bool
) -> tuple[EngineConfig, "Checkpoint"]:
    """The hub is asked once, so that every worker and every restart has the same commit."""
    from baton.sizing.model_files import open_served_checkpoint

    checkpoint = open_served_checkpoint(config, stored_quantization, is_served_here=is_served_here)
    lora_paths = tuple(_pin_adapter(given, config.download_dir) for given in config.lora_paths)
    return msgspec.structs.replace(config, revision=checkpoint.commit, lora_paths=lora_paths), checkpoint


def _pin_adapter(given: str, download_dir: str | None) -> str:
    from baton.checkpoint.hub import find_adapter, parse_lora_path

    name, path, revision = parse_lora_path(given)
    with suppress(SetupError):  # a folder may be on Ray's nodes alone; a worker reports one that is nowhere
        if commit := find_adapter(path, revision, download_dir).commit:
            return f"{name}={path}@{commit}"
    return given


def _launches(configs: list[EngineConfig], common_flags: list[str]) -> list["LaunchFlags"]:
    from baton.cluster.launch import LaunchFlags

    return [LaunchFlags(config, lambda each: [*to_flags(each), *common_flags]) for config in configs]


def _announce(sock: socket.socket, settings: RouterSettings, config: EngineConfig, checkpoint: "Checkpoint") -> None:
    from baton.sizing.model_files import generates

    path, example = _EXAMPLES["generate"]
    if not generates(config, checkpoint):
        model = checkpoint.pooling_model
        labels = model.classifier.labels if model and model.classifier else ()
        path, example = _EXAMPLES[
            "embed" if not labels else "rerank" if len(labels) == 1 or labels == ("no", "yes") else "classify"
        ]
    url = net.local_url(sock, bool(settings.tls))
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' * bool(settings.access.api_key)
    certificate = " --cert CLIENT.crt --key CLIENT.key" * bool(settings.tls and settings.tls.authority_path)
    command = shlex.join(["curl", url + path, "-d", json.dumps(example)])
    print(f"Baton is ready at {url} - try: {command}{key}{certificate}", flush=True)
