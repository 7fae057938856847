"""Run a router and its workers on this host."""

import argparse
import json
import os
import shlex
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton import net
from baton.cli.flags import (
    add_config_flags,
    add_router_flags,
    read_config,
    read_router_settings,
    to_environment,
    to_flags,
)
from baton.cli.service import run_until_signalled, start_logging
from baton.config import EngineConfig, Role, Size, TransferConfig
from baton.errors import SetupError

_WorkerCount = Annotated[int, Meta(ge=0, le=256)]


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


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, "model", EngineConfig)
    add_config_flags(parser, "workers", WorkerCounts)
    add_config_flags(parser, "sizes by role", RoleSizes)
    add_config_flags(parser, "transfer", TransferConfig)
    add_router_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from baton.cluster.local import run_deployment
    from baton.cluster.process import WorkerProcess
    from baton.engine.sizing import work_out_sizes
    from baton.models.checkpoint import open_checkpoint

    config, settings = read_config(arguments, EngineConfig), read_router_settings(arguments)
    roles = read_config(arguments, WorkerCounts).roles()
    if not roles or ("prefill" in roles) != ("decode" in roles):
        raise SetupError("these workers cannot serve; give both --prefill and --decode workers, or --unified")
    if settings.routing.handoff == "always" and "decode" not in roles:
        raise SetupError("--handoff always has no workers to split between; give --prefill and --decode workers")
    role_sizes = read_config(arguments, RoleSizes)
    if "decode" not in roles and role_sizes != RoleSizes():
        raise SetupError("sizes by role do nothing for unified workers; pass --tp-size and --pp-size")
    if config.nnodes > 1 or config.node_rank or config.dist_init_addr:
        raise SetupError("`baton up` places the ranks itself; for --nnodes, run `baton serve` on each node")
    start_logging(arguments.log_level, "router")
    sock = net.bind(arguments.host, arguments.port)
    os.environ |= to_environment(settings.access)
    common_flags = to_flags(read_config(arguments, TransferConfig))
    common_flags += [f"--log-level={arguments.log_level}", f"--drain-timeout={settings.drain_timeout_s}"]
    # Here and not in each worker, so that there is one download and memory is shared out once.
    checkpoint = open_checkpoint(config.model_path)
    configs = {role: msgspec.structs.replace(config, **role_sizes.of(role)) for role in roles}
    sizes = {role: work_out_sizes(each, checkpoint, len(roles)) for role, each in configs.items()}
    pool_tokens = min(each.pool_tokens for each in sizes.values())  # so that what one role takes, the other does

    def worker(role: Role) -> WorkerProcess:
        shared_out = msgspec.structs.replace(configs[role], threads=sizes[role].threads, max_total_tokens=pool_tokens)
        return WorkerProcess(role, [*to_flags(shared_out), *common_flags])

    def announce() -> None:
        print(_ready_line(net.local_url(sock), bool(settings.access.api_key)), flush=True)

    run_until_signalled(partial(run_deployment, list(map(worker, roles)), settings, sock, announce))


def _ready_line(url: str, needs_key: bool) -> str:
    example = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    command = shlex.join(["curl", f"{url}/v1/chat/completions", "-d", example])
    return f"Baton is ready at {url} - try: {command}" + ' -H "Authorization: Bearer $BATON_API_KEY"' * needs_key
