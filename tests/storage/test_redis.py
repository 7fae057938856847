"""The Redis store's own faults."""

from contextlib import closing

import pytest
import redis

from baton.storage.protocol import StoreError
from baton.storage.selection import open_store
from tests.storage.values import SIZE_BYTES, held, key, keys, read, works, write
from tests.stores import redis_server

pytestmark = pytest.mark.system


def connect(url):
    return closing(open_store("redis", url, 4 * SIZE_BYTES, "127.0.0.1"))


def name(number):
    return f"baton:v1:kv:{key(number).hex()}"


@pytest.fixture
def server():
    with redis_server() as server:
        yield server


@pytest.fixture
def admin(server):
    with redis.Redis.from_url(server.url) as admin:
        yield admin


@pytest.fixture
def store(server):
    with connect(server.url) as store:
        write(store, range(4))
        yield store


def test_a_server_that_is_down_at_the_start_or_later(server):
    server.kill()
    with connect(server.url) as store:
        for _ in range(2):
            for call in (held, read, write):
                with pytest.raises(StoreError, match=server.url):
                    call(store, [1])
            server.start()
            assert works(store)
            server.kill()


def test_the_late_reply_of_a_frozen_server_is_not_taken_for_another(server, store):
    with server.frozen(), pytest.raises(StoreError):
        read(store, [0])
    assert read(store, [1]) == [1]


def test_a_write_that_is_cut_off_changes_nothing(server):
    with closing(open_store("redis", f"{server.url}?socket_timeout=0.2", None, "127.0.0.1")) as store:
        with server.frozen(), pytest.raises(StoreError):
            write(store, range(200))  # more than the sockets hold
        assert held(store, range(200)) == []
        assert store.used_bytes() == 0


@pytest.mark.parametrize("lost", [name(1), "baton:v1:order", "baton:v1:sizes", "baton:v1:cap"])
def test_the_count_recovers_from_keys_that_the_server_evicts(store, admin, lost):
    admin.delete(lost)
    store.touch(keys(range(4)))
    assert store.used_bytes() == SIZE_BYTES * len(held(store, range(4)))
    write(store, range(4, 8))
    assert read(store, range(8)) == [4, 5, 6, 7]


def test_a_flush(store, admin):
    admin.flushall()
    assert (read(store, range(4)), store.used_bytes()) == ([], 0)
    assert works(store)


def test_a_key_of_another_type_misses_and_makes_way(store, admin):
    admin.delete(name(1))
    admin.lpush(name(1), "x")
    assert read(store, range(4)) == held(store, range(4)) == [0, 2, 3]


def test_clear_removes_all_of_batons_keys_and_no_other(store, admin):
    admin.mset({"theirs": 1, "baton:v2:kv:00": 1, name(9): "lost from the ledger"})
    store.clear()
    assert sorted(admin.keys()) == [b"baton:v1:cap", b"baton:v2:kv:00", b"theirs"]


def test_a_full_server_refuses_writes_and_serves_reads(store, admin):
    admin.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="maxmemory"):
        write(store, [5])
    assert read(store, range(6)) == [0, 1, 2, 3]
    store.clear()
    assert admin.keys() == [b"baton:v1:cap"]


def test_a_unix_socket_with_a_password(tmp_path_factory):
    path = tmp_path_factory.mktemp("redis") / "socket"
    with redis_server("--unixsocket", path, "--requirepass", "sesame"), connect(f"unix://:sesame@{path}") as store:
        assert works(store)


@pytest.mark.parametrize("flags", [("--requirepass", "other"), ("--rename-command", "AUTH", "")])
def test_errors_show_no_password(flags, caplog):
    with (
        redis_server(*flags) as server,
        connect(server.url.replace("//", "//:sesame@")) as store,
        pytest.raises(StoreError) as caught,
    ):
        held(store, [1])
    assert "sesame" not in str(caught.value) + caplog.text
