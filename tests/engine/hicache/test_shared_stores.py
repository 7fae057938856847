"""Real workers on Redis and on Mooncake Store, and a store that is slow or gone."""

from contextlib import contextmanager

import pytest

from tests.engine.answers import ask, bits
from tests.engine.hicache.hits import CASE, POLICIES, STORED_TOKENS, TIERS, cached_tokens, check_store
from tests.servers import PLAIN_FLAGS, serve, wait_until
from tests.stores import mooncake_store, redis_server
from tests.system.loopback import library_under_test

pytestmark = pytest.mark.system

BACKEND = library_under_test() or "redis"


@contextmanager
def shared_store(*redis_flags):
    """The flags that name it, and its main process."""
    with mooncake_store() if BACKEND == "mooncake" else redis_server(*redis_flags) as store:
        flags = [*TIERS, f"--hicache-storage-backend={BACKEND}", f"--hicache-storage-path={store.url}"]
        yield flags, store.master if BACKEND == "mooncake" else store


@pytest.fixture(scope="module")
def expected(tiny_model):
    with serve(tiny_model, *PLAIN_FLAGS) as server:
        return bits([ask(server, CASE)])


@pytest.mark.parametrize("policy", POLICIES)
def test_a_hit_and_another_after_a_restart(tiny_model, expected, policy):
    with shared_store() as (flags, _):
        check_store(tiny_model, [*flags, f"--hicache-write-policy={policy}"], expected)


@pytest.mark.parametrize("policy", ["timeout", "best_effort", "wait_complete"])
def test_a_store_that_freezes_or_dies_fails_no_request(tiny_model, expected, policy):
    with (
        shared_store() as (flags, store),
        serve(tiny_model, *flags, f"--hicache-storage-prefetch-policy={policy}") as server,
    ):
        ask(server, CASE)
        server.ok("/flush_cache")
        with store.frozen():
            answer = ask(server, CASE)
            assert bits([answer]) == expected and cached_tokens(answer) == 0
            assert policy != "best_effort" or server.stats()["tier_copies"] > 0  # it did not wait for the answer
            server.wait_until_idle(30)
        store.kill()
        server.ok("/flush_cache")
        assert bits([ask(server, CASE)]) == expected
        server.wait_until_idle(30)
        assert server.ok("/server_info")["tiers"]["storage"]["faults"] > 0


if BACKEND == "redis":

    def test_a_store_that_comes_back_is_used_again_and_its_password_is_never_shown(tiny_model):
        with shared_store("--requirepass", "hunter2") as (flags, store):
            flags[-1] = flags[-1].replace("//", "//:hunter2@")
            store.kill()
            with serve(tiny_model, *flags) as server:
                ask(server, CASE)
                store.start()
                wait_until(lambda: server.ok("/flush_cache") and cached_tokens(ask(server, CASE)) == STORED_TOKENS, 20)
                assert "storage tier" in server.log and "hunter2" not in server.log + str(server.ok("/server_info"))
