"""Measure one OpenAI-compatible server, or compare several."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from baton.bench.measure import measure
from baton.bench.timed_request import TimedClient
from baton.bench.workloads import WORKLOADS
from baton.cli.flags import add_client_flags, read_client_tls
from baton.cli.trace_flags import add_trace_flags
from baton.errors import RequestError, SetupError
from baton.http.client import Client

EXAMPLE = "baton bench --url http://127.0.0.1:8000 --workloads single,batch"
_USUAL_WORKLOADS = "single,prefill,batch,chat,interference"
_WORKLOAD_FLAGS = ("workloads", "rounds")
_TRACE_FLAGS = ("num_prompts", "scale_lengths", "request_rate", "slo", "report")
_FLATTERED = (
    "uses speculative decoding, which random prompts flatter, since their answers repeat themselves. "
    "To time the kernels, start it with --speculative-algorithm NONE."
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", action="append", help="a server; repeat it to compare (default: http://127.0.0.1:8000)"
    )
    parser.add_argument(
        "--workloads", metavar="NAMES", help=f"without --trace, the traffic to send (default: {_USUAL_WORKLOADS})"
    )
    parser.add_argument("--rounds", type=int, metavar="N", help="figures are medians of this many (default: 3)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    add_client_flags(parser)
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="with --trace, also write a page with plots")
    add_trace_flags(parser)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "workloads:\n" + "\n".join(f"  {name:14}{workload.__doc__}" for name, workload in WORKLOADS.items())


def run(arguments: argparse.Namespace) -> None:
    for name in _WORKLOAD_FLAGS if arguments.trace else _TRACE_FLAGS:
        if getattr(arguments, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise SetupError(f"{flag} does nothing {'with' if arguments.trace else 'without'} --trace; leave it out")
    urls, tls = dict.fromkeys(arguments.url or ["http://127.0.0.1:8000"]), read_client_tls(arguments)
    clients = [Client(url, arguments.api_key, tls) for url in urls]
    for client in filter(_speculates, clients):
        print(f"{client.url} {_FLATTERED}", file=sys.stderr)
    if arguments.trace:
        from baton.cli import bench_trace

        bench_trace.run(arguments, clients)
    else:
        _run_workloads(arguments, clients)


def _speculates(client: Client) -> bool:
    """Other servers may have no such route, and one that is down is reported by the first request."""
    try:
        info = client.get("/server_info")
        return bool(info.get("speculates", info.get("speculative_algorithm")))
    except (SetupError, RequestError, ValueError, AttributeError):
        return False


def _run_workloads(arguments: argparse.Namespace, clients: list[Client]) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from baton.bench.report import tables

    names = _USUAL_WORKLOADS if arguments.workloads is None else arguments.workloads
    rounds = 3 if arguments.rounds is None else arguments.rounds
    workloads = list(dict.fromkeys(name.strip() for name in names.split(",")))
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise SetupError(f"there is no workload {unknown[0]!r}; give --workloads from {', '.join(WORKLOADS)}")
    if rounds < 1:
        raise SetupError("there is nothing to measure; give --rounds of 1 or more")
    probes = [TimedClient(client) for client in clients]

    # Redrawn only between rounds, so that it takes no time from a server on this machine.
    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        bar = progress.add_task(workloads[0], total=len(workloads) * rounds * len(probes))
        measurements = measure(
            probes,
            workloads,
            rounds,
            lambda name: progress.update(bar, advance=1, description=name, refresh=True),
        )
    if arguments.json:
        print(json.dumps({"rounds": rounds, "results": list(map(asdict, measurements))}, indent=2))
    else:
        Console().print(tables(measurements))
