"""Goodput of three layouts and llama.cpp on equal cores, beside what `baton plan` estimates for each.

Usage: python -m benchmarks.layouts TRACE [--llama-server PATH --gguf PATH] [--layouts NAME ...] [--chunks N ...]

The defaults suit two cores and the Azure conversation trace, and take under three minutes a row. Step costs are
measured again just before each replay, since a shared host's speed drifts. It drifts even between the two, so judge the
planner by the medians of several rounds, which --rounds adds as last rows.
"""

import argparse
import asyncio
import json
import subprocess
import sys
from collections import defaultdict
from itertools import product, zip_longest
from pathlib import Path
from statistics import median
from typing import NamedTuple

from baton.bench.goodput import summarise
from baton.bench.replay import Replay
from baton.cli.trace_flags import read_trace
from baton.core.slo import Slo
from baton.http.client import Client
from tests.servers import BATON, REAL_MODEL, Server

LLAMA = "llama.cpp"
SELF_TUNED = "self-tuned"  # `baton up` as it starts, with a replay for each SLO
WORKERS = {
    "unified": {"prefill": 0, "decode": 0, "unified": 1},
    "two-unified": {"prefill": 0, "decode": 0, "unified": 2},
    "split": {"prefill": 1, "decode": 1, "unified": 0},
}
LLAMA_SLOTS = 16  # it cannot start with a smaller chunk
LLAMA_FLAGS = ("--host", "127.0.0.1", "-t", 2, "-np", LLAMA_SLOTS, "-c", 36864, "-fa", "on")
TRACE_FLAGS = ("trace", "num_prompts", "scale_lengths", "request_rate")
TIMEOUT_S = 600
SLOS = ("ttft=1s,itl=500ms", "ttft=2s,itl=100ms", "ttft=5s,itl=25ms")


class Figure(NamedTuple):
    measured: float
    estimated: float | None = None


def model_flags(arguments, chunk):
    """`chunk` is a size, or an SLO."""
    size = ("--chunked-prefill-size", chunk) if isinstance(chunk, int) else ()
    return "--model-path", arguments.model_path, "--backend=cpu", "--speculative-algorithm=NONE", *size


def start(arguments, layout, chunk):
    if layout == LLAMA:
        return Server("-m", arguments.gguf, *LLAMA_FLAGS, "-b", chunk, "-ub", chunk, command=[arguments.llama_server])
    if layout == SELF_TUNED:
        return Server("up", *model_flags(arguments, chunk), "--slo", chunk)
    counts = (f"--{role}={count}" for role, count in WORKERS[layout].items())
    return Server("up", *model_flags(arguments, chunk), *counts, *["--handoff-threshold=32"] * (layout == "split"))


def estimate(arguments, layout, chunk):
    counts = WORKERS[layout]
    workers = sum(counts.values())
    # Two workers are timed at two thread counts.
    flags = f"--workers={workers}", f"--measure-seconds={arguments.measure_seconds * workers}"
    trace_flags = [f"--{name.replace('_', '-')}={getattr(arguments, name)}" for name in TRACE_FLAGS]
    words = [*BATON, "plan", "--json", *trace_flags, *map(str, model_flags(arguments, chunk)), *flags]
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    plan = json.loads(done.stdout)
    return next(each["estimate"] for each in plan["layouts"] if counts.items() <= each.items())


def measure(arguments, url):
    """What `baton bench --trace` does, but one replay is judged by every SLO."""
    replay = Replay(Client(url), read_trace(arguments))
    replay.warm_up()
    asyncio.run(replay.run(lambda: None))
    return [summarise(replay.outcomes, slo) for slo in arguments.slos]


def figures_of(summaries, estimated):
    first = summaries[0]
    return [
        *(Figure(each.goodput_requests_per_s) for each in summaries),
        Figure(first.output_tokens_per_s, estimated and estimated["output_tokens_per_s"]),
        Figure(first.first_token_ms["p50"], estimated and estimated["first_token_ms"]["p50"]),
        Figure(first.token_gap_ms["p99"]),
    ]


def median_figure(figures):
    measured, estimated = zip(*figures, strict=True)
    return Figure(median(measured), None if None in estimated else median(estimated))


def print_row(name, chunk, figures):
    cells = [
        f"{measured:.2f}" + ("" if estimated is None else f" (estimate {estimated / measured - 1:+.0%})")
        for measured, estimated in figures
    ]
    print("|", " | ".join([name, str(chunk), *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model-path", default=REAL_MODEL)
    parser.add_argument("--layouts", nargs="+", choices=[*WORKERS, LLAMA, SELF_TUNED])
    parser.add_argument("--chunks", nargs="+", type=int, default=[8, 32, 192])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--gguf", metavar="PATH")
    parser.add_argument("--num-prompts", type=int, default=121)
    parser.add_argument("--scale-lengths", type=float, default=0.25)
    parser.add_argument("--request-rate", type=float, default=1.0)
    parser.add_argument("--slos", nargs="+", type=Slo.parse, default=list(map(Slo.parse, SLOS)))
    parser.add_argument("--measure-seconds", type=float, default=5, help="of step costs, for each worker; 0 for none")
    arguments = parser.parse_args()
    layouts = arguments.layouts or [*WORKERS, SELF_TUNED, *[LLAMA] * bool(arguments.llama_server or arguments.gguf)]
    if LLAMA in layouts and not (arguments.llama_server and arguments.gguf):
        parser.error("llama.cpp needs both --llama-server and --gguf")

    print(*(f"{name}={getattr(arguments, name)}" for name in TRACE_FLAGS))
    columns = *map(str, arguments.slos), "tokens/s", "median first token, ms", "p99 gap, ms"
    print("| layout | chunk |", " | ".join(columns), "|\n" + "|---" * (2 + len(columns)) + "|", flush=True)
    rounds = defaultdict(list)
    # Layouts take turns, so that drift favours none.
    settings = zip_longest(arguments.chunks, sorted(arguments.slos, key=lambda slo: slo.gap_s))
    for _, (size, slo), layout in product(range(arguments.rounds), settings, layouts):
        if (chunk := slo if layout == SELF_TUNED else size) is None:
            continue
        chunk = max(chunk, LLAMA_SLOTS) if layout == LLAMA else chunk
        with start(arguments, layout, chunk) as server:
            is_planned = layout in WORKERS and arguments.measure_seconds
            estimated = estimate(arguments, layout, chunk) if is_planned else None
            summaries = measure(arguments, server.url)
        figures = figures_of(summaries, estimated)
        print_row(layout, chunk, figures)
        if failures := summaries[0].requests - summaries[0].completed:
            print(f"{failures} failed: {summaries[0].misses}")
        rounds[layout, chunk].append(figures)
    if arguments.rounds > 1:
        for (layout, chunk), rows in rounds.items():
            print_row(f"{layout}, median", chunk, map(median_figure, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
