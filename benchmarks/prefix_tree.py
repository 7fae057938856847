"""Replays a Mooncake-style trace through the page pool, with no model: `python -m benchmarks.prefix_tree TRACE.jsonl`.

Each of a request's `hash_ids` is one page, and requests are taken one at a time.
"""

import json
import sys
import time
from array import array
from pathlib import Path

from baton.core.pages import Headroom, PagePool

CAPACITIES = (1_000, 10_000, 30_000, 100_000, 1_000_000)


def serve(pool, blocks):
    """How many of the blocks hit."""
    prefix = pool.match(None, blocks, len(blocks), None)
    hits, lease = len(prefix.path), pool.lease(prefix, len(blocks), None, Headroom())
    pool.publish(lease, None, blocks, len(blocks))
    pool.release(lease)
    return hits


def main(trace):
    requests = [array("i", json.loads(line)["hash_ids"]) for line in Path(trace).read_text().splitlines()]
    print("pages, share of blocks that hit, and microseconds for a request once the pool is full")
    for capacity in CAPACITIES:
        pool = PagePool(capacity, 1)
        for first in range(-capacity, 0, 50):  # other prefixes, which are the first to go
            serve(pool, array("i", range(first, first + 50)))
        started_s = time.perf_counter()
        hits = sum(serve(pool, blocks) for blocks in requests)
        request_us = 1e6 * (time.perf_counter() - started_s) / len(requests)
        print(f"{capacity:>9,} {hits / sum(map(len, requests)):6.1%} {request_us:5.0f}")


if __name__ == "__main__":
    main(sys.argv[1])
