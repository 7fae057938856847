"""Estimate which mix of workers and chunk size serves a trace best."""

import argparse
import json
import shlex
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from baton.bench.plan.options import PlanOptions
from baton.cli.flags import add_config_flags, read_config, to_flags
from baton.cli.trace_flags import add_trace_flags, read_slo, read_trace
from baton.config import EngineConfig, RouterConfig, make_config
from baton.errors import SetupError

EXAMPLE = "baton plan --model-path ibm-granite/granite-4.0-350m --workers 4 --trace trace.csv"
if TYPE_CHECKING:
    from baton.bench.plan.hosts import Hosts
    from baton.bench.plan.search import WorkerMix


def _part_of(kind: type[Struct], names: Collection[str]) -> type[Struct]:
    fields = [
        (field.name, field.type) if field.required else (field.name, field.type, field.default)
        for field in msgspec.structs.fields(kind)
        if field.name in names
    ]
    return msgspec.defstruct(kind.__name__, fields, kw_only=True, omit_defaults=True)


# The flags of `baton up` that the estimates take account of.
_EngineFlags = _part_of(
    EngineConfig,
    (
        *("model_path", "load_format", "backend", "device", "dtype", "attention_backend", "quantization", "threads"),
        *("mem_fraction_static", "disable_cuda_graph", "cuda_graph_max_bs", "context_length", "page_size"),
        *("kv_cache_dtype", "max_total_tokens", "max_running_requests", "schedule_policy", "disable_radix_cache"),
        "revision",
    ),
)
_RoutingFlags = _part_of(
    RouterConfig,
    (
        *("policy", "prefill_policy", "decode_policy", "handoff_threshold"),
        *("cache_threshold", "balance_abs_threshold", "balance_rel_threshold"),
    ),
)
_MOST_CHUNK_SIZES = 16


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, "plan", PlanOptions)
    parser.add_argument(
        "--chunked-prefill-size",
        type=int,
        nargs="+",
        default=[],
        metavar="N",
        help="the sizes to try (default: a quarter of a worker's default, a half, the default and twice it)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_trace_flags(parser, required=True)
    add_config_flags(parser, "model", _EngineFlags)
    add_config_flags(parser, "routing", _RoutingFlags)


def run(arguments: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    from baton.bench.plan.planner import make_plan
    from baton.bench.plan.report import as_json, table, verdict
    from baton.bench.plan.search import ranked

    options, chunk_sizes = read_config(arguments, PlanOptions), arguments.chunked_prefill_size
    if len(chunk_sizes) > _MOST_CHUNK_SIZES or any(size < 1 and size != -1 for size in chunk_sizes):
        raise SetupError(f"--chunked-prefill-size is not valid; give up to {_MOST_CHUNK_SIZES} sizes above 0, or -1")
    engine, routing = read_config(arguments, _EngineFlags), read_config(arguments, _RoutingFlags)
    configs = make_config(EngineConfig, _given(engine)), make_config(RouterConfig, _given(routing))
    trace, slo, console = read_trace(arguments), read_slo(arguments), Console(stderr=True)

    # Redrawn only between steps, so that it takes no time from them.
    columns = "{task.description}", BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")

        def show(doing: str, share: float) -> None:
            if not console.is_terminal and doing != bar.tasks[0].description:
                console.print(doing)
            bar.update(task, description=doing, completed=99 * share, refresh=True)

        plan = make_plan(*configs, options, chunk_sizes, trace, slo, show)
    best, (usual, self_tuned) = ranked(plan.estimates)[0], plan.self_tuned
    command = _up_command(best, plan.hosts, engine, routing, chunked_prefill_size=best.chunk_tokens)
    self_tuning_command = _up_command(usual, plan.hosts, engine, routing, slo=str(slo))
    if arguments.json:
        print(json.dumps(as_json(plan, slo, command, self_tuning_command), indent=2))
    else:
        Console().print(table(plan.estimates, slo))
        goodput = f"{self_tuned.goodput_requests_per_s:.3g} requests a second"
        print(*plan.notes, "", f"Left to tune itself, it has an estimated goodput of {goodput}:", sep="\n")
        print(self_tuning_command, "", verdict(plan.estimates), command, sep="\n")


def _given(flags: Struct) -> dict[str, object]:
    given: dict[str, object] = msgspec.to_builtins(flags)
    return given


def _up_command(layout: "WorkerMix", hosts: "Hosts", engine: Struct, routing: Struct, **more: object) -> str:
    values = _given(engine) | _given(routing) | {role: layout.roles.count(role) for role in layout.roles}
    values |= more | {"threads": hosts.threads}
    values |= {"ray_address": "auto" if hosts.count > 1 else None}
    return shlex.join(["baton", "up", *to_flags(msgspec.defstruct("Flags", list(values))(**values))])
