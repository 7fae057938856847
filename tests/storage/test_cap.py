"""Only a size that was given shrinks a store. Mooncake Store has no cap to shrink: its size is what a worker lends."""

import sqlite3
from contextlib import ExitStack, closing

import pytest
import redis

from baton.storage.protocol import StoreError
from baton.storage.selection import open_store
from tests.servers import together
from tests.storage.values import held, keys, write
from tests.stores import redis_server


def room_for(count):
    return 102_700 * count + 25_000  # the values, and a store's own records


class SharedStore:
    def __init__(self, backend, path, stack):
        self._backend, self._path, self._stack = backend, path, stack

    def open(self, size_bytes=None):
        return self._stack.enter_context(closing(open_store(self._backend, str(self._path), size_bytes, "127.0.0.1")))

    def forget_size(self):
        """It is then as a release that recorded no size would have written it."""
        if self._backend == "redis":
            with redis.Redis.from_url(self._path) as admin:
                assert admin.delete("baton:v1:cap")
        else:
            with closing(sqlite3.connect(self._path / "baton-v1/index.sqlite")) as index:
                index.execute("DROP TABLE cap")


@pytest.fixture(params=["file", pytest.param("redis", marks=pytest.mark.system)])
def shared(request, tmp_path, monkeypatch):
    """The default has room for 5 values."""
    monkeypatch.setattr(f"baton.storage.{request.param}.DEFAULT_CAP_BYTES", room_for(5))
    with ExitStack() as stack:
        path = stack.enter_context(redis_server()).url if request.param == "redis" else tmp_path
        yield SharedStore(request.param, path, stack)


def test_a_store_that_was_never_given_a_size_has_the_default(shared):
    write(store := shared.open(), range(10))
    assert held(store, range(10)) == list(range(5, 10))


def test_a_worker_without_a_size_follows_the_one_that_was_given(shared):
    write(shared.open(room_for(20)), range(15))
    store = shared.open()
    store.touch(keys([0]))
    write(store, range(15, 20))
    assert held(store, range(20)) == list(range(20))
    write(store, [20])
    assert held(store, range(21)) == [0, *range(2, 21)]


def test_it_follows_sizes_that_are_given_later_and_outlive_a_clear(shared):
    store = shared.open()
    shared.open(1000)
    with pytest.raises(StoreError, match="raise --hicache-storage-size"):
        write(store, [0])
    for count in (12, 2):
        shared.open(room_for(count)).clear()
        write(store, range(20))
        assert held(store, range(20)) == list(range(20 - count, 20))


def test_a_store_with_no_record_of_its_size_neither_shrinks_nor_grows(shared):
    write(shared.open(room_for(20)), range(15))
    shared.forget_size()
    store = shared.open()
    assert held(store, range(15)) == list(range(15))
    for number in range(15, 45):
        write(store, [number])
    assert held(store, range(45)) == list(range(30, 45))


def test_a_lost_record_is_made_again_by_the_next_write(shared):
    sized, store = shared.open(room_for(20)), shared.open()
    shared.forget_size()
    write(sized, [0])
    write(store, range(1, 20))
    assert held(store, range(20)) == list(range(20))


def test_workers_that_start_and_write_together_keep_the_size(shared):
    write(store := shared.open(room_for(25)), range(10))
    sizes = [None, room_for(25), None, None, None]
    together(lambda index: write(shared.open(sizes[index]), range(10 + 3 * index, 13 + 3 * index)), range(5))
    assert held(store, range(25)) == list(range(25))
