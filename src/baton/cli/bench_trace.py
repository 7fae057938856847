"""`baton bench --trace`: replay a trace on each server in turn, and report."""

import argparse
import asyncio
import json
import os
import signal
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from baton.bench.goodput import summarise
from baton.bench.page import page
from baton.bench.replay import Replay
from baton.bench.report import replay_tables
from baton.cli.service import run_until_signalled
from baton.cli.trace_flags import read_slo, read_trace
from baton.errors import SetupError
from baton.http.client import Client


def run(arguments: argparse.Namespace, clients: Sequence[Client]) -> None:
    if arguments.report:
        _check_report_path(arguments.report, arguments.trace)
    requests = read_trace(arguments)
    replays = [Replay(client, requests) for client in clients]
    for replay in replays:
        replay.warm_up()
    console = Console(stderr=True)
    span_s = requests[-1].arrival_s
    pace = f"over {span_s:,.1f} s" if span_s else "at once"
    traffic = f"{len(requests):,} requests arrive {pace}" if len(requests) > 1 else "One request is sent"
    console.print(f"{traffic}. Ctrl-C stops and reports.")

    async def replay_all(_terminated: asyncio.Event) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # there is nothing to drain
        for number, replay in enumerate(replays, 1):
            label = f"server {number} of {len(replays)}" if len(replays) > 1 else "replaying"
            bar = progress.add_task(label, total=len(requests))
            await replay.run(partial(progress.advance, bar))

    # Seldom redrawn, so that it takes little time from the measurement.
    columns = (*Progress.get_default_columns()[:3], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=1) as progress:
        run_until_signalled(replay_all)
    _report(arguments, replays, traffic)
    if any(replay.unfinished for replay in replays):
        raise KeyboardInterrupt
    for replay in replays:
        if all(outcome.failure for outcome in replay.outcomes):
            raise SetupError(f"no request was completed by {replay.url}; the causes are listed above")


def _report(arguments: argparse.Namespace, replays: Sequence[Replay], traffic: str) -> None:
    slo = read_slo(arguments)
    summaries = [summarise(replay.outcomes, slo) for replay in replays]
    if arguments.json:
        results = [
            {"url": replay.url, "model": replay.model, **asdict(summary)}
            | {"unfinished": replay.unfinished, "latest_send_ms": 1000 * replay.latest_send_s}
            for replay, summary in zip(replays, summaries, strict=True)
        ]
        print(json.dumps({"trace": str(arguments.trace), "slo": str(slo), "results": results}, indent=2))
    else:
        Console().print(replay_tables(replays, summaries, slo))
    if arguments.report:
        scale = f", with lengths scaled by {arguments.scale_lengths:g}" if arguments.scale_lengths else ""
        settings = f"Trace: {arguments.trace.name}{scale}. {traffic}. SLO: {slo}."
        try:
            arguments.report.write_text(page(replays, summaries, slo, settings), "utf-8", "replace")
        except OSError as error:
            raise SetupError(f"cannot write {arguments.report}: {error.strerror}; give another --report") from None


def _check_report_path(report: Path, trace: Path) -> None:
    """Checked before the run, since the run may take an hour."""
    if report.resolve() == trace.resolve():
        raise SetupError("the report would overwrite the trace; give another --report")
    if (
        report.is_dir()
        or not report.parent.is_dir()
        or not os.access(report if report.exists() else report.parent, os.W_OK)
    ):
        raise SetupError(f"cannot write {report}; give --report a file in a folder that you can write to")
