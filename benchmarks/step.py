"""Where a decode step's time goes on the cpu backend, beside the time that reading its weights takes.

Usage: python -m benchmarks.step [--model-path M] [--quantization int8] [--rows N]

The two take turns, since the machine's read rate drifts. No server runs, so none of its Python is counted.
"""

import argparse
import statistics
import time
from collections import defaultdict

from baton.core.step import Readout, Segment, StepPlan
from baton.machine import usable_cores
from baton.models.checkpoint import open_checkpoint
from benchmarks.limits import Limits
from tests.backends.driving import GREEDY, open_runner, run
from tests.checkpoints import REAL_MODEL

CONTEXT_TOKENS, PAGES_PER_ROW = 96, 8  # the middle of a `single` answer
ROUNDS, STEPS = 15, 32
INT8_SHARE = 34 / 64


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path", default=REAL_MODEL)
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--rows", type=int, default=1)
    arguments = parser.parse_args()
    checkpoint, limits, rows = open_checkpoint(arguments.model_path), Limits(), range(arguments.rows)
    weight_bytes = checkpoint.weight_bytes * (INT8_SHARE if arguments.quantization else 1)
    plan = StepPlan(
        tuple(Segment(CONTEXT_TOKENS, [1000], range(row * PAGES_PER_ROW, (row + 1) * PAGES_PER_ROW)) for row in rows),
        tuple(Readout(row, GREEDY) for row in rows),
    )
    options = {"threads": usable_cores(), "quantization": arguments.quantization}
    samples_s = defaultdict(list)
    with open_runner("cpu", checkpoint, **options) as runner:
        for _ in range(ROUNDS):
            samples_s["reading the weights, at best"].append(weight_bytes / limits.read_bytes_per_s())
            runner.start_timing()
            started_s = time.perf_counter()
            run(runner, *[plan] * STEPS)
            samples_s["the whole step"].append((time.perf_counter() - started_s) / STEPS)
            for op, seconds in runner.op_seconds().items():
                samples_s[op].append(seconds / STEPS)
    for name, seconds in sorted(samples_s.items(), key=lambda item: -statistics.median(item[1])):
        print(f"{1000 * statistics.median(seconds):7.3f} ms  {name}")


if __name__ == "__main__":
    main()
