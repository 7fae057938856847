"""Simulated goodput of `--slo` against the best fixed layout and chunk size that `baton plan` would find.

Usage: python -m benchmarks.self_tuning --azure TRACE --mooncake TRACE [--workers 2 8 64] [--costs FILE]

Step costs are those of two Zen 5 cores. If FILE does not exist, this host's are measured and saved there; then scale
--load to its speed. The rest is seeded. Two workers share the host, and more have a host each. As in `baton plan`, the
search for 64 workers runs on 16, but its winner and `--slo` are then simulated on all 64.
"""

import argparse
import gc
import json
import random
from dataclasses import asdict
from functools import cache
from itertools import product
from multiprocessing import Pool
from pathlib import Path

from msgspec.structs import replace

from baton.bench.goodput import summarise
from baton.bench.plan.costs import Costs, StepCost, fit
from baton.bench.plan.search import MOST_SIMULATED_WORKERS, WorkerMix, ranked, search
from baton.bench.plan.simulation import Arrival, Deployment, SimulatedCluster
from baton.bench.plan.timing import time_steps
from baton.bench.trace import load_trace, prompt_token_ids
from baton.checkpoint.checkpoint import open_checkpoint
from baton.config import EngineConfig, RouterConfig
from baton.core.slo import Slo
from baton.runtime import machine
from baton.sizing.sizes import compute_sizes
from benchmarks.layouts import SLOS
from tests.servers import REAL_MODEL

CONFIG = EngineConfig(model_path=REAL_MODEL, backend="cpu", device="cpu", max_total_tokens=65536)
CHUNK_SIZES = (8, 24, 48, 96, 192, 384)  # those of `baton plan`, and two for tight gaps
# Each traffic's scale of lengths, its requests a second for each host, and how many seconds of it are replayed.
# The rates give two cores about four fifths of the work that they can do.
TRAFFIC = {"azure": (0.25, 4.0, 45), "mooncake": (0.05, 1.4, 90), "swinging": (None, 2.4, 120)}
SWING_S = 30
LONG_PROMPT, LONG_ANSWER = (450, 16), (48, 300)


@cache
def sizes_for(chunk_tokens):
    return compute_sizes(replace(CONFIG, chunked_prefill_size=chunk_tokens), open_checkpoint(REAL_MODEL))


def load_costs(path):
    if not path.exists():
        sizes, cores = sizes_for(None), machine.usable_cores()
        timings = time_steps(CONFIG, open_checkpoint(REAL_MODEL), sizes, 400, [cores // 2, cores], cores, 15, bool)
        path.write_text(json.dumps({threads: asdict(fit(each)) for threads, each in timings.items()}))
    by_threads = {int(threads): StepCost(**each) for threads, each in json.loads(path.read_text()).items()}
    return Costs(by_threads, link_bytes_per_s=25e9 / 8)


def arrivals_of(arguments, traffic, hosts):
    scale, rate, seconds = TRAFFIC[traffic]
    count, rate = round(rate * hosts * seconds), rate * hosts * arguments.load
    if scale:
        trace = load_trace(getattr(arguments, traffic), count=count, scale_lengths=scale, request_rate=rate)
        return [Arrival(each.arrival_s, prompt_token_ids(each, seed=0), each.output_tokens) for each in trace]
    rng, time_s, arrivals = random.Random(0), 0.0, []
    for _ in range(count):
        time_s += rng.expovariate(rate)
        usual = LONG_ANSWER if time_s // SWING_S % 2 else LONG_PROMPT
        prompt_tokens, output_tokens = (round(each * rng.uniform(0.5, 1.5)) for each in usual)
        arrivals.append(Arrival(time_s, rng.choices(range(1000, 30000), k=prompt_tokens), output_tokens))
    return arrivals


def compare(arguments, traffic, workers):
    costs, shared_cores = load_costs(arguments.costs), machine.usable_cores() if workers == 2 else None
    traffic_for = cache(lambda count: arrivals_of(arguments, traffic, 1 if shared_cores else count))

    @cache
    def replay(layout, slo=None):
        config = replace(CONFIG, chunked_prefill_size=layout.chunk_tokens)
        routing = RouterConfig(slo=slo)
        deployment = Deployment(layout.roles, config, sizes_for(layout.chunk_tokens), routing, shared_cores)
        cluster = SimulatedCluster(deployment, costs)
        return cluster.replay(traffic_for(len(layout.roles))), len(cluster.role_changes)

    rows = []
    for text in SLOS:
        slo, simulated = Slo.parse(text), min(workers, MOST_SIMULATED_WORKERS)

        def estimate(layout, slo=slo):
            return summarise(replay(layout)[0], slo)

        found = search(simulated, CHUNK_SIZES, estimate)
        if shared_cores:
            found |= {layout: estimate(layout) for layout in (WorkerMix(0, 0, 1, size) for size in CHUNK_SIZES)}
        best = ranked(found)[0]
        best = best.scaled_to(workers) if workers > simulated else best
        outcomes, changes = replay(WorkerMix.usual(workers, None), text)
        fixed, tuned = estimate(best), summarise(outcomes, slo)
        ratio = tuned.goodput_requests_per_s / fixed.goodput_requests_per_s
        cells = [f"{each.goodput_requests_per_s:.2f} ({each.within_slo_share:.0%})" for each in (fixed, tuned)]
        rows.append((traffic, workers, text, "{}P {}D {}U, chunk {}".format(*best), *cells, f"{ratio:.2f}", changes))
    print("\n".join(f"| {' | '.join(map(str, row))} |" for row in rows), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--costs", type=Path, default=Path(__file__).with_name("step_costs.json"))
    for name in ("azure", "mooncake"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 8, 64])
    parser.add_argument("--traffic", nargs="+", choices=TRAFFIC, default=list(TRAFFIC))
    parser.add_argument("--load", type=float, default=1.0, help="a factor on every rate")
    arguments = parser.parse_args()
    gc.set_threshold(200_000)  # a replay keeps most of what it makes
    load_costs(arguments.costs)
    print(
        "| traffic | workers | SLO | best fixed | its goodput | with --slo | ratio | role changes |\n"
        + "|---" * 8
        + "|"
    )
    with Pool() as pool:
        cases = product([arguments], arguments.traffic, sorted(arguments.workers, reverse=True))
        pool.starmap(compare, sorted(cases, key=lambda case: -case[2]), chunksize=1)


if __name__ == "__main__":
    main()
