"""Goodput of three layouts and llama.cpp on equal cores, beside what `baton plan` estimates for each.

Usage: python -m benchmarks.layouts TRACE [--llama-server PATH --gguf PATH] [--layouts NAME ...] [--chunks N ...]

The defaults suit two cores and the Azure conversation trace, and take two minutes a row. Step costs are measured again
just before each replay, since a shared host's speed drifts.
"""

import argparse
import asyncio
import json
import subprocess
import sys
from pathlib import Path

from baton.bench.goodput import Slo, summarise
from baton.bench.replay import Replay
from baton.cli.trace_flags import read_trace
from baton.client import Client
from tests.servers import BATON, REAL_MODEL, Server

LLAMA = "llama.cpp"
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


def model_flags(arguments, chunk):
    return "--model-path", arguments.model_path, "--backend=cpu", "--chunked-prefill-size", chunk


def start(arguments, layout, chunk):
    if layout == LLAMA:
        return Server("-m", arguments.gguf, *LLAMA_FLAGS, "-b", chunk, "-ub", chunk, command=[arguments.llama_server])
    return Server("up", *model_flags(arguments, chunk), *(f"--{role}={n}" for role, n in WORKERS[layout].items()))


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


def print_row(layout, chunk, summaries, estimated):
    first = summaries[0]
    goodputs = [f"{each.goodput_requests_per_s:.2f} ({each.within_slo_share:.0%})" for each in summaries]
    rate, first_token = f"{first.output_tokens_per_s:.1f}", f"{first.first_token_ms['p50']:.0f}"
    if estimated:
        rate += f" (estimate {estimated['output_tokens_per_s'] / first.output_tokens_per_s - 1:+.0%})"
        first_token += f" (estimate {estimated['first_token_ms']['p50'] / first.first_token_ms['p50'] - 1:+.0%})"
    cells = layout, str(chunk), *goodputs, rate, first_token, f"{first.token_gap_ms['p99']:.0f}"
    failures = first.requests - first.completed
    print("|", " | ".join(cells), "|", f"{failures} failed: {first.misses}" if failures else "", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model-path", default=REAL_MODEL)
    parser.add_argument("--layouts", nargs="+", choices=[*WORKERS, LLAMA])
    parser.add_argument("--chunks", nargs="+", type=int, default=[8, 32, 192])
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--gguf", metavar="PATH")
    parser.add_argument("--num-prompts", type=int, default=81)
    parser.add_argument("--scale-lengths", type=float, default=0.25)
    parser.add_argument("--request-rate", type=float, default=1.0)
    parser.add_argument("--slos", nargs="+", type=Slo.parse, default=list(map(Slo.parse, SLOS)))
    parser.add_argument("--measure-seconds", type=float, default=5, help="of step costs, for each worker")
    arguments = parser.parse_args()
    layouts = arguments.layouts or [*WORKERS, *[LLAMA] * bool(arguments.llama_server or arguments.gguf)]
    if LLAMA in layouts and not (arguments.llama_server and arguments.gguf):
        parser.error("llama.cpp needs both --llama-server and --gguf")

    print(*(f"{name}={getattr(arguments, name)}" for name in TRACE_FLAGS))
    headings = "layout", "chunk", *map(str, arguments.slos), "tokens/s", "median first token, ms", "p99 gap, ms"
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|", flush=True)
    for size in arguments.chunks:  # layouts take turns, so that drift favours none
        for layout in layouts:
            chunk = max(size, LLAMA_SLOTS) if layout == LLAMA else size
            with start(arguments, layout, chunk) as server:
                estimated = None if layout == LLAMA else estimate(arguments, layout, chunk)
                print_row(layout, chunk, measure(arguments, server.url), estimated)


if __name__ == "__main__":
    main()
