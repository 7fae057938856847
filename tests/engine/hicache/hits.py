"""Helpers that evict a prefix from the KV pool, and check that it comes back from a cache tier."""

from tests.engine.answers import ask, bits
from tests.servers import serve

POLICIES = ["write_through", "write_through_selective", "write_back"]
CASE = (list(range(1000, 1200)), {"temperature": 0.9, "sampling_seed": 1})
STORED_TOKENS = 192
# The tiny models compute so fast that no other prefetch policy would be sure to wait for a load.
TIERS = ("--enable-hierarchical-cache", "--max-total-tokens=512", "--hicache-storage-prefetch-policy=wait_complete")


def cached_tokens(answer):
    return answer["meta_info"]["cached_tokens"]


def hit_pages(server, tier):
    return server.ok("/server_info")["tiers"][tier]["hit_pages"]


def crowd_out(server):
    for first in range(5000, 5004):
        server.generate([first] * 250, max_new_tokens=1)
    server.wait_until_idle()


def store_and_load(server, tier, expected, case=CASE):
    for _ in range(3):  # the selective policy waits for two hits
        assert bits([ask(server, case)]) == expected
    crowd_out(server)
    assert hit_pages(server, tier) == 0
    assert_hit(server, tier, expected, case)


def assert_hit(server, tier, expected, case=CASE):
    answer = ask(server, case)
    assert cached_tokens(answer) == STORED_TOKENS and hit_pages(server, tier) > 0
    assert bits([answer]) == expected


def check_store(model, flags, expected):
    """A real hit, and another after a restart."""
    with serve(model, *flags) as server:
        store_and_load(server, "storage", expected)
    with serve(model, *flags) as server:
        assert_hit(server, "storage", expected)
