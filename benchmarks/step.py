"""Where a decode step's time goes on the cpu backend, beside the time that reading its weights takes.

Usage: python -m benchmarks.step [--model-path M] [--quantization int8] [--rows N] [--tokens N] [--adapters N]

With adapters, rows take them in turn, and the same step is also timed without them. All take turns, since the
machine's speed drifts. No server runs, so none of its Python is counted.
"""

import argparse
import statistics
from collections import defaultdict

from baton.backends.cpu.packing import packed_bytes
from baton.backends.cpu.quantization import quantizing
from baton.backends.runner import ProfileOptions
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import SampleRow, Segment, StepPlan
from baton.ops.trace import weights_of
from baton.runtime.machine import usable_cores
from benchmarks.limits import Limits
from tests.backends.driving import GREEDY, open_runner, run
from tests.backends.random_adapters import RandomAdapter
from tests.checkpoints import REAL_MODEL

CONTEXT_TOKENS, PAGE_TOKENS = 96, 16  # the middle of a `single` answer
ROUNDS, STEPS = 15, 32
ADAPTER_RANKS = {"_proj": 16}


def make_plan(rows, tokens, adapters):
    pages = -(-(CONTEXT_TOKENS + tokens) // PAGE_TOKENS)
    segments = [
        Segment(
            CONTEXT_TOKENS,
            [1000] * tokens,
            range(row * pages, (row + 1) * pages),
            adapter=adapters and 1 + row % adapters,
        )
        for row in range(rows)
    ]
    return StepPlan(tuple(segments), tuple(SampleRow((row + 1) * tokens - 1, GREEDY) for row in range(rows)))


def op_seconds(runner, plan, steps):
    """The mean time of a step and of each kind of op in it."""
    runner.start_profile(ProfileOptions())
    run(runner, *[plan] * steps)
    totals_s = defaultdict(float)
    for event in runner.stop_profile().events:
        totals_s["the whole step" if event["name"] == "step" else event["name"]] += event["dur"] / 1e6 / steps
    return totals_s


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path", default=REAL_MODEL)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rows", type=int, default=1, help="sequences in the step")
    parser.add_argument("--tokens", type=int, default=1, help="of each; more than one makes it a prompt's step")
    parser.add_argument("--adapters", type=int, default=0, help="of rank 16, on all of a layer's projections")
    arguments = parser.parse_args()
    checkpoint, limits = open_checkpoint(arguments.model_path), Limits()
    reader = quantizing(checkpoint.reader(), arguments.quantization)
    weight_bytes = sum(packed_bytes(reader, weight) for weight in weights_of(checkpoint.model))
    plan, base_plan = (make_plan(arguments.rows, arguments.tokens, count) for count in (arguments.adapters, 0))
    steps = max(1, STEPS // arguments.tokens)
    options = {"threads": usable_cores(), "quantization": arguments.quantization}
    options |= {
        "pool_tokens": PAGE_TOKENS * plan.segments[-1].pages.stop,
        "max_rows": max(512, arguments.rows * arguments.tokens),
    }
    samples_s, shares = defaultdict(list), []
    with open_runner("cpu", checkpoint, **options) as runner:
        for number in range(1, arguments.adapters + 1):
            runner.add_adapter(number, RandomAdapter(number, ADAPTER_RANKS))
        for _ in range(ROUNDS):
            found_s = {"reading the weights, at best": weight_bytes / limits.read_bytes_per_s()}
            found_s |= op_seconds(runner, plan, steps)
            if arguments.adapters:
                base_s = found_s["the step without adapters"] = op_seconds(runner, base_plan, steps)["the whole step"]
                shares.append(base_s / found_s["the whole step"])
            for name, seconds in found_s.items():
                samples_s[name].append(seconds)
    for name, seconds in sorted(samples_s.items(), key=lambda item: -statistics.median(item[1])):
        print(f"{1000 * statistics.median(seconds):7.3f} ms  {name}")
    if shares:
        print(f"adapters keep {statistics.median(shares):.2f} of the throughput")


if __name__ == "__main__":
    main()
