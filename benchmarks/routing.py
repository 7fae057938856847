"""What the router's choices are worth: `python -m benchmarks.routing policies|threshold`."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

from baton.bench.timed_request import TimedClient
from baton.http.client import Client
from benchmarks.prompts import prompt
from tests.servers import REAL_MODEL, Endpoint, Server, serve, wait_until

PREFIXES, PREFIX_TOKENS, POOL_TOKENS = 8, 512, 2816  # one pool holds five prefixes beside its requests
CLIENTS, REQUESTS, ROUNDS = 4, 48, 3


def shared_prefix_throughput(client: TimedClient) -> float:
    prefixes = [prompt(PREFIX_TOKENS) for _ in range(PREFIXES)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda prefix: client.complete(prefix, 1), prefixes))
        timings = list(
            pool.map(lambda prefix: client.complete(prefix + prompt(16), 16), random.choices(prefixes, k=REQUESTS))
        )
    return 16 * REQUESTS / (max(timing.arrivals_s[-1] for timing in timings) - timings[0].sent_s)


def policies() -> None:
    with ExitStack() as stack:
        urls = [
            stack.enter_context(
                serve(REAL_MODEL, "--max-total-tokens", POOL_TOKENS, "--speculative-algorithm=NONE")
            ).url
            for _ in range(2)
        ]
        names = ("cache_aware", "round_robin")
        routers = [stack.enter_context(Server("route", "--worker-urls", *urls, "--policy", name)) for name in names]
        rounds = [
            [shared_prefix_throughput(TimedClient(Client(router.url))) for router in routers] for _ in range(ROUNDS)
        ]
    aware, blind = map(median, zip(*rounds, strict=True))
    print(f"output tokens a second: cache_aware {aware:.0f}, round_robin {blind:.0f}, ratio {aware / blind:.2f}")


def arrival_beside_a_stream(router: Endpoint, tokens: int) -> tuple[float, float]:
    """A prompt's time to its first token, and the longest pause in another stream meanwhile, both in ms."""
    client = TimedClient(Client(router.url))
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(client.complete, prompt(4), 40)
        time.sleep(0.08)
        first_token_s = client.complete(prompt(tokens), 1).first_token_s
    return 1000 * first_token_s, 1000 * max(later - earlier for earlier, later in pairwise(stream.result().arrivals_s))


def threshold() -> None:
    with Server("up", "--model", REAL_MODEL, "--handoff", "always") as split:
        workers = [f"--{role}={split.worker(role).url}" for role in ("prefill", "decode")]
        with Server("route", *workers, "--handoff-threshold", 9999) as local:
            wait_until(lambda: all(worker["healthy"] for worker in local.ok("/workers")["workers"]))
            print("tokens: first token and longest pause in ms, on decode and then split")
            for tokens in (8, 16, 32, 64, 128):
                rounds = [
                    [ms for each in (local, split) for ms in arrival_beside_a_stream(each, tokens)] for _ in range(7)
                ]
                print(tokens, *(f"{median(column):.0f}" for column in zip(*rounds, strict=True)))


if __name__ == "__main__":
    {"policies": policies, "threshold": threshold}[sys.argv[1]]()
