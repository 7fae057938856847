"""Mooncake Store's own faults. tests/system/test_stores.py runs these in a network namespace."""

from contextlib import closing

import psutil
import pytest

from baton.errors import SetupError
from baton.storage.protocol import StoreError
from baton.storage.selection import open_store
from tests.servers import wait_until
from tests.storage.values import SIZE_BYTES, held, in_pieces, key, read, works, write
from tests.stores import mooncake_store
from tests.system.loopback import library_under_test

__test__ = library_under_test() == "mooncake"  # it listens on every interface, so a system test runs these apart


def connect(cluster, lent_bytes=None):
    return closing(open_store("mooncake", cluster.url, lent_bytes, "127.0.0.1"))


def clients():
    return [child for child in psutil.Process().children() if "baton.storage.mooncake_client" in child.cmdline()]


@pytest.fixture
def cluster():
    with mooncake_store() as cluster:
        yield cluster


def test_a_frozen_lender_times_out_and_writes_nothing_later(cluster):
    target = bytearray(SIZE_BYTES)
    with connect(cluster) as store:
        write(store, [1])
        with cluster.lender.frozen(), pytest.raises(StoreError, match="no answer in time"):
            store.read([key(1)], [in_pieces(target)])
        assert read(store, [1]) == [1]
    assert not any(target)


def test_a_dead_lender_is_a_miss(cluster):
    with connect(cluster) as store:
        write(store, range(20))
        cluster.lender.kill()
        assert read(store, range(20)) == []
        cluster.lender.start()
        wait_until(lambda: works(store, 1), timeout_s=30)


def test_a_master_that_freezes_dies_and_comes_back(cluster):
    with connect(cluster) as store:
        with cluster.master.frozen(), pytest.raises(StoreError, match=cluster.url):
            held(store, [1])
        assert works(store)
        cluster.master.kill()
        for call in (held, read, write):
            with pytest.raises(StoreError, match=cluster.url):
                call(store, [1])
        cluster.master.start()
        wait_until(lambda: works(store), timeout_s=30)


def test_a_worker_that_starts_before_the_master_lends_once_it_is_up(cluster):
    cluster.lender.kill()
    cluster.master.kill()
    with connect(cluster, lent_bytes=32 << 20) as store:
        assert not works(store)
        cluster.master.start()
        assert works(store)
        for client in clients():
            client.kill()
        wait_until(lambda: works(store, 1), timeout_s=30)
    assert clients() == []


def test_with_no_lender_the_error_says_how_to_lend(cluster):
    cluster.lender.kill()
    cluster.master.kill()
    cluster.master.start()
    with connect(cluster) as store, pytest.raises(StoreError, match="--hicache-storage-size"):
        write(store, [1])


def test_a_full_store_evicts():
    with mooncake_store(lent_bytes=16 << 20, lease_ms=200) as cluster, connect(cluster) as store:
        for number in range(300):
            wait_until(lambda number=number: works(store, number))
        assert held(store, [0, 299]) == [299]  # a read also misses if it outlasts so short a lease


def test_a_library_that_does_not_load_stops_the_start(cluster, tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ImportError('no libnuma.so.1')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"no libnuma\.so\.1.*it needs"):
        connect(cluster)
