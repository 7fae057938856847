"""Run an OpenAI batch file, with no server. Run it again to go on after an interruption."""

import argparse
import asyncio
import os
import sys
import time
from contextlib import closing
from pathlib import Path

from baton.cli.flags import add_config_flags, add_model_flags, read_config
from baton.cli.parser import CommandParser
from baton.cli.service import defer_garbage_collection, run_until_signalled, start_logging
from baton.cli.sglang_flags import COMMON, WORKER
from baton.config import EngineConfig, LogConfig, SessionConfig
from baton.errors import SetupError

EXAMPLE = "baton batch requests.jsonl results.jsonl --model-path ibm-granite/granite-4.0-350m"
USAGE = "IN OUT --model-path MODEL [options]"

_SOME_ROWS_FAILED, _INTERRUPTED = 3, 130
_REPORT_INTERVAL_S = 10.0


def add_flags(parser: CommandParser) -> None:
    parser.take_launch_lines(COMMON | WORKER)
    add_model_flags(parser)
    parser.add_argument("input", type=Path, metavar="IN", help="JSONL with custom_id, url and body on each line")
    parser.add_argument("output", type=Path, metavar="OUT", help="gets a result for each of them, in their order")
    add_config_flags(parser, "logs", LogConfig, log_level="warning")


def run(arguments: argparse.Namespace) -> None:
    defer_garbage_collection()
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from baton.api.batch.input_file import BatchInput
    from baton.api.batch.output_file import BatchOutput
    from baton.api.batch.runner import BatchRunner
    from baton.api.service import Service
    from baton.engine.disagg.peer_settings import PeerSettings
    from baton.engine.worker import open_worker
    from baton.http.sessions import SessionStore
    from baton.runtime.tasks import cancelled_by
    from baton.sizing.model_files import open_served_checkpoint

    config = read_config(arguments, EngineConfig)
    if config.node_rank:
        raise SetupError("a batch runs on node 0; start the other nodes with `baton serve`")
    start_logging(arguments, "batch")
    source, console = BatchInput(arguments.input), Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
    reported_s, is_finished = -_REPORT_INTERVAL_S, False

    def summary() -> str:
        return f"{output.row_count} of {source.row_count} rows are in {output.path}, {output.failed_count} with errors"

    def show_progress() -> None:
        nonlocal reported_s
        if console.is_terminal:
            if not bar.task_ids:
                bar.add_task("Rows", total=source.row_count, completed=output.row_count)
                bar.start()
            bar.update(bar.task_ids[0], completed=output.row_count)
        elif time.monotonic() - reported_s >= _REPORT_INTERVAL_S:
            reported_s = time.monotonic()
            print(summary(), file=sys.stderr)

    async def run_rows(terminated: asyncio.Event) -> None:
        nonlocal is_finished
        peers = PeerSettings(cluster_key=os.environ.get("BATON_CLUSTER_KEY") or None)
        with cancelled_by(terminated):
            async with open_worker(config, checkpoint, peers) as worker:
                await BatchRunner(Service(worker, SessionStore(SessionConfig())), source, output).run(show_progress)
                is_finished = True

    with closing(BatchOutput(arguments.output, arguments.input)) as output:
        checkpoint = open_served_checkpoint(config, arguments.stored_quantization)
        try:
            run_until_signalled(run_rows)
        finally:
            if bar.task_ids:
                bar.stop()
    print(summary() + "; run the same command to go on" * (not is_finished), file=sys.stderr)
    sys.exit(_INTERRUPTED if not is_finished else _SOME_ROWS_FAILED if output.failed_count else 0)
