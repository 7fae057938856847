"""What the cache tiers are worth: `python -m benchmarks.tiers disk|turns|overhead FOLDER`, on the disk to be tried."""

import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from baton.bench.timed_request import TimedClient
from baton.http.client import Client
from benchmarks.prompts import prompt
from tests.servers import REAL_MODEL, serve

POOL_TOKENS, CLIENTS = 4096, 2
CONVERSATIONS, OPENING_TOKENS, TURNS, TURN_TOKENS, ANSWER_TOKENS = 12, 1216, 6, 16, 16  # they grow to 4.1 pools


@contextmanager
def off_and_on(parent):
    flags = (REAL_MODEL, "--max-total-tokens", POOL_TOKENS)
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        serve(*flags) as off,
        serve(*flags, "--enable-hierarchical-cache", "--hicache-storage-path", folder) as on,
    ):
        for server in (off, on):  # so that neither pays for touching its pool for the first time
            for _ in range(2):
                server.generate(prompt(POOL_TOKENS // 2), max_new_tokens=1)
        yield off, on, Path(folder)


def drop_from_page_cache(folder):
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk(parent):
    with off_and_on(parent) as (off, on, folder):
        rounds = []
        for _ in range(7):
            tokens = prompt(2048 + 1)
            on.generate(tokens, max_new_tokens=1)
            on.ok("/flush_cache")
            drop_from_page_cache(folder)
            rounds.append([TimedClient(Client(server.url)).complete(tokens, 1).first_token_s for server in (off, on)])
    cold_s, loaded_s = map(median, zip(*rounds, strict=True))
    print(f"first token: cold {1000 * cold_s:.0f} ms, from disk {1000 * loaded_s:.0f} ms, {cold_s / loaded_s:.1f}x")


def converse(server):
    """Output tokens a second. The conversations take turns, so each finds that the pool has dropped it."""
    histories = [prompt(OPENING_TOKENS) for _ in range(CONVERSATIONS)]

    def take_turn(history):
        history += prompt(TURN_TOKENS)
        history += server.generate(history, max_new_tokens=ANSWER_TOKENS, ignore_eos=True)["output_ids"]

    started_s = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(TURNS):
            list(pool.map(take_turn, histories))
    return CONVERSATIONS * TURNS * ANSWER_TOKENS / (time.perf_counter() - started_s)


def turns(parent):
    with off_and_on(parent) as (off, on, _):
        without, with_tiers = converse(off), converse(on)
    print(f"output tokens a second: tiers off {without:.1f}, on {with_tiers:.1f}, {with_tiers / without:.2f}x")


def overhead(parent):
    def seconds(server):
        started_s = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: server.generate(prompt(512), max_new_tokens=32, ignore_eos=True), range(4)))
        while not server.is_idle():  # the last writes count too
            time.sleep(0.002)
        return time.perf_counter() - started_s

    with off_and_on(parent) as (off, on, _):
        rounds = [{server: seconds(server) for server in random.sample([off, on], 2)} for _ in range(21)]
    print(f"with no reuse, tiers take {median(each[on] / each[off] for each in rounds) - 1:+.1%} more time")


if __name__ == "__main__":
    {"disk": disk, "turns": turns, "overhead": overhead}[sys.argv[1]](sys.argv[2])
