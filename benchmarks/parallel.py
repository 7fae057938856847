"""What ranks cost, on two cores: `python -m benchmarks.parallel tensor|pipeline [ROUNDS]`."""

import sys

import psutil

from baton.bench.measure import measure
from baton.bench.timed_request import TimedClient
from baton.http.client import Client
from tests.servers import Server, serve

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
POOL_TOKENS = 8192  # room for the whole of `batch`
COMPARISONS = {"tensor": ("--tp-size=2", "single"), "pipeline": ("--pp-size=2", "batch")}


def resident_mib(server: Server) -> list[int]:
    """Of each rank's process."""
    leader = psutil.Process(server.process.pid)
    return [process.memory_info().rss >> 20 for process in (leader, *leader.children(recursive=True))]


def compare(name: str, rounds: str = "3") -> None:
    flag, workload = COMPARISONS[name]
    flags = f"--max-total-tokens={POOL_TOKENS}", "--speculative-algorithm=NONE"
    with serve(MODEL, *flags, "--threads=2") as whole, serve(MODEL, *flags, flag, "--threads=1") as ranks:
        print(f"resident MiB once loaded: one worker {resident_mib(whole)}, {flag} {resident_mib(ranks)}")
        clients = [TimedClient(Client(server.url)) for server in (whole, ranks)]
        one, two = measure(clients, [workload], int(rounds), lambda workload: None)
    for figure, value in one.figures.items():
        shared = two.figures[figure]
        print(f"{workload} {figure}: one worker {value:.1f}, {flag} {shared:.1f}, ratio {shared / value:.2f}")


if __name__ == "__main__":
    compare(*sys.argv[1:])
