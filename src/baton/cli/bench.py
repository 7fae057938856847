"""Measure one OpenAI-compatible server, or compare several."""

import argparse
import json
from dataclasses import asdict

from baton.bench.measure import measure
from baton.bench.probe import Probe
from baton.bench.workloads import WORKLOADS
from baton.cli.flags import add_client_key_flag
from baton.client import Client
from baton.errors import SetupError

_USUAL_WORKLOADS = "single,prefill,batch,chat,interference"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", action="append", help="a server; repeat it to compare (default: http://127.0.0.1:8000)"
    )
    parser.add_argument("--workloads", default=_USUAL_WORKLOADS, metavar="NAMES", help="(default: %(default)s)")
    parser.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="figures are medians of this many (default: 3)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    add_client_key_flag(parser)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "workloads:\n" + "\n".join(f"  {name:14}{workload.__doc__}" for name, workload in WORKLOADS.items())


def run(arguments: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from baton.bench.report import tables

    workloads = list(dict.fromkeys(name.strip() for name in arguments.workloads.split(",")))
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise SetupError(f"there is no workload {unknown[0]!r}; give --workloads from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1:
        raise SetupError("there is nothing to measure; give --rounds of 1 or more")
    probes = [
        Probe(Client(url, arguments.api_key)) for url in dict.fromkeys(arguments.url or ["http://127.0.0.1:8000"])
    ]

    # Redrawn only between rounds, so that it takes no time from a server on this machine.
    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        bar = progress.add_task(workloads[0], total=len(workloads) * arguments.rounds * len(probes))
        measurements = measure(
            probes,
            workloads,
            arguments.rounds,
            lambda name: progress.update(bar, advance=1, description=name, refresh=True),
        )
    if arguments.json:
        print(json.dumps({"rounds": arguments.rounds, "results": list(map(asdict, measurements))}, indent=2))
    else:
        Console().print(tables(measurements))
