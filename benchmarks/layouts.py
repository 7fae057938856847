"""Goodput of three layouts and llama.cpp on equal cores, beside what `baton plan` estimates for each.

Usage: python -m benchmarks.layouts TRACE [--llama-server PATH --gguf PATH] [--layouts NAME ...] [--chunks N ...]

The defaults load two cores about half with the Azure conversation trace, and take about 40 s a row. Step costs are
measured again just before each replay, since a shared host's speed drifts.
"""

import argparse
import json
import subprocess

from tests.servers import BATON, REAL_MODEL, Server

LLAMA = "llama.cpp"
WORKERS = {
    "unified": {"prefill": 0, "decode": 0, "unified": 1},
    "two-unified": {"prefill": 0, "decode": 0, "unified": 2},
    "split": {"prefill": 1, "decode": 1, "unified": 0},
}
LLAMA_FLAGS = ("--host", "127.0.0.1", "-t", 2, "-np", 16, "-c", 36864, "-fa", "on")
TRACE_FLAGS = ("trace", "num_prompts", "scale_lengths", "request_rate", "slo")
TIMEOUT_S = 600
HEADINGS = ("layout", "chunk", "goodput/s", "within SLO", "tokens/s", "median first token, ms")


def baton_json(command, arguments, *flags):
    trace_flags = [f"--{name.replace('_', '-')}={getattr(arguments, name)}" for name in TRACE_FLAGS]
    words = [*BATON, command, "--json", *trace_flags, *map(str, flags)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    if done.returncode:
        raise RuntimeError(f"baton {command} failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout)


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
    plan = baton_json("plan", arguments, *model_flags(arguments, chunk), *flags)
    return next(each["estimate"] for each in plan["layouts"] if counts.items() <= each.items())


def figures(summary):
    return (
        *(summary["goodput_requests_per_s"], summary["within_slo_share"]),
        *(summary["output_tokens_per_s"], summary["first_token_ms"]["p50"]),
    )


def print_row(layout, chunk, measured, estimated):
    cells = [layout, str(chunk)]
    for place, (found, form) in enumerate(zip(figures(measured), (".2f", ".0%", ".1f", ".0f"), strict=True)):
        cells.append(f"{found:{form}}")
        if estimated:
            guess = figures(estimated)[place]
            cells[-1] += f" (estimate {guess:{form}}" + (f", {guess / found - 1:+.0%})" if found else ")")
    failures = measured["requests"] - measured["completed"]
    print("|", " | ".join(cells), "|", f"{failures} failed: {measured['misses']}" if failures else "", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--model-path", default=REAL_MODEL)
    parser.add_argument("--layouts", nargs="+", choices=[*WORKERS, LLAMA])
    parser.add_argument("--chunks", nargs="+", type=int, default=[32, 64, 192])
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--gguf", metavar="PATH")
    parser.add_argument("--num-prompts", type=int, default=32)
    parser.add_argument("--scale-lengths", type=float, default=0.15)
    parser.add_argument("--request-rate", type=float, default=1.2)
    parser.add_argument("--slo", default="ttft=1s,itl=100ms")
    parser.add_argument("--measure-seconds", type=float, default=3.5, help="of step costs, for each worker")
    arguments = parser.parse_args()
    layouts = arguments.layouts or [*WORKERS, *[LLAMA] * bool(arguments.llama_server or arguments.gguf)]
    if LLAMA in layouts and not (arguments.llama_server and arguments.gguf):
        parser.error("llama.cpp needs both --llama-server and --gguf")

    print(*(f"{name}={getattr(arguments, name)}" for name in TRACE_FLAGS))
    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|", flush=True)
    for chunk in arguments.chunks:  # layouts take turns, so that drift favours none
        for layout in layouts:
            with start(arguments, layout, chunk) as server:
                estimated = None if layout == LLAMA else estimate(arguments, layout, chunk)
                [measured] = baton_json("bench", arguments, "--url", server.url)["results"]
                print_row(layout, chunk, measured, estimated)


if __name__ == "__main__":
    main()
