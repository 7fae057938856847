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
from baton.config import EngineConfig, Role, TransferConfig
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


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, "model", EngineConfig)
    add_config_flags(parser, "workers", WorkerCounts)
    add_config_flags(parser, "transfer", TransferConfig)
    add_router_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from baton.cluster.local import run_deployment
    from baton.engine.sizing import work_out_sizes
    from baton.models.checkpoint import open_checkpoint

    config, settings = read_config(arguments, EngineConfig), read_router_settings(arguments)
    roles = read_config(arguments, WorkerCounts).roles()
    if not roles or ("prefill" in roles) != ("decode" in roles):
        raise SetupError("these workers cannot serve; give both --prefill and --decode workers, or --unified")
    if settings.routing.handoff == "always" and "decode" not in roles:
        raise SetupError("--handoff always has no workers to split between; give --prefill and --decode workers")
    start_logging(arguments.log_level, "router")
    sock = net.bind(arguments.host, arguments.port)
    # Here and not in each worker, so that there is one download and memory is shared out once.
    sizes = work_out_sizes(config, open_checkpoint(config.model_path), len(roles))
    shared_out = msgspec.structs.replace(config, threads=sizes.threads, max_total_tokens=sizes.pool_tokens)
    os.environ |= to_environment(settings.access)
    flags = [*to_flags(shared_out), *to_flags(read_config(arguments, TransferConfig))]
    flags += [f"--log-level={arguments.log_level}", f"--drain-timeout={settings.drain_timeout_s}"]

    def announce() -> None:
        print(_ready_line(net.local_url(sock), bool(settings.access.api_key)), flush=True)

    run_until_signalled(partial(run_deployment, roles, flags, settings, sock, announce))


def _ready_line(url: str, needs_key: bool) -> str:
    example = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    command = shlex.join(["curl", f"{url}/v1/chat/completions", "-d", example])
    return f"Baton is ready at {url} - try: {command}" + ' -H "Authorization: Bearer $BATON_API_KEY"' * needs_key
