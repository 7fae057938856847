"""What every store promises."""

from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from baton.storage.protocol import StoreError
from baton.storage.selection import open_store
from tests.servers import together
from tests.storage.values import SIZE_BYTES, content, held, in_pieces, key, keys, read, write
from tests.stores import mooncake_store, redis_server, stores_under_test
from tests.system.loopback import library_under_test

CAP_BYTES = 1_090_000  # ten values, and a store's own records


@pytest.fixture(params=stores_under_test())
def backend(request):
    return request.param


@pytest.fixture
def connect(backend, tmp_path):
    """Opens one and the same store, as often as asked."""
    with ExitStack() as stack:
        servers = {"redis": redis_server, "mooncake": mooncake_store}
        path = stack.enter_context(servers[backend]()).url if backend in servers else str(tmp_path)
        yield lambda size_bytes=None: stack.enter_context(closing(open_store(backend, path, size_bytes, "127.0.0.1")))


@pytest.fixture
def store(connect):
    return connect()


def test_it_gives_back_what_it_was_given_and_misses_the_rest(store):
    write(store, [1, 3])
    assert held(store, range(5)) == read(store, range(5)) == [1, 3]
    store.touch(keys(range(5)))
    assert held(store, range(5)) == [1, 3]


def test_empty_repeated_and_long_batches(store):
    write(store, [])
    store.touch([])
    assert store.has([]) == store.read([], []) == []
    write(store, [1, 1])
    assert read(store, [1, 1]) == [1, 1]
    write(store, range(1200), 10_000)
    assert held(store, range(1300)) == read(store, range(1300), 10_000) == list(range(1200))


def test_sizes_around_blocks_and_larger_than_a_batch(store):
    for size_bytes in (81, 4095, 4096, 4097, 1 << 20, (1 << 20) + 1, 20_000_003):
        write(store, [size_bytes], size_bytes)
        assert read(store, [size_bytes], size_bytes) == [size_bytes]


def test_pieces_may_be_cut_anywhere_and_have_any_type(store):
    data = np.frombuffer(content(1), np.float32).reshape(100, -1)
    store.write([key(1)], [[memoryview(data[:7]), memoryview(b""), memoryview(data[7:])]])
    assert read(store, [1]) == [1]
    target = np.zeros_like(data)
    assert store.read([key(1)], [[memoryview(row) for row in target]]) == [True]
    assert target.tobytes() == content(1)


def test_a_write_replaces(store):
    for old in (content(2), content(2, 500)):
        store.write([key(1)], [in_pieces(old)])
        write(store, [1])
        assert read(store, [1]) == [1]


@pytest.mark.parametrize("stored_bytes", [SIZE_BYTES - 1, SIZE_BYTES + 1, 3 * SIZE_BYTES])
def test_a_value_of_another_size_misses_and_makes_way(store, stored_bytes):
    write(store, [0, 2])
    write(store, [1], stored_bytes)
    assert read(store, range(3)) == held(store, range(3)) == [0, 2]


def test_values_are_shared_and_outlive_their_writer(connect):
    writer, reader = connect(), connect()
    write(writer, [1])
    writer.close()
    assert read(reader, [1]) == read(connect(), [1]) == [1]


def test_clear(store):
    write(store, range(100), 10_000)
    assert len(read(store, range(100), 10_000)) == 100
    store.clear()
    assert held(store, range(100)) == []
    assert store.used_bytes() in (0, None)
    write(store, [1])
    assert read(store, [1]) == [1]


def test_threads(store):
    def work(first):
        for start in range(first, first + 20, 4):
            numbers = list(range(start, start + 4))
            write(store, [*numbers, 1000])
            store.touch(keys(numbers))
            assert read(store, [*numbers, 1000])[:4] == numbers

    together(work, range(0, 80, 20))


def test_descriptors_stay_flat(store):
    write(store, [0])
    before = psutil.Process().num_fds()
    for number in range(50):
        write(store, [number], 10_000)
        read(store, [number, -1], 10_000)
    assert psutil.Process().num_fds() <= before


class TestCap:
    __test__ = library_under_test() != "mooncake"  # its master evicts, within the memory that is lent

    def test_the_least_recently_used_go_first_whoever_wrote_them(self, connect):
        first, second = connect(CAP_BYTES), connect(CAP_BYTES)
        write(first, range(10))
        first.touch(keys([2, 1, 0]))
        write(second, range(10, 18))
        assert read(first, range(18)) == [0, 1, *range(10, 18)]
        assert 10 * SIZE_BYTES <= first.used_bytes() == second.used_bytes() <= CAP_BYTES

    def test_a_rewrite_counts_once(self, connect):
        store = connect(CAP_BYTES)
        write(store, range(10))
        for _ in range(3):
            write(store, [5, 6])
        assert read(store, range(10)) == list(range(10))

    def test_a_batch_beyond_the_cap_leaves_its_end(self, connect):
        store = connect(CAP_BYTES)
        write(store, range(25))
        assert read(store, range(25)) == list(range(15, 25))

    def test_a_value_beyond_the_cap_evicts_nothing(self, connect):
        store = connect(CAP_BYTES)
        write(store, [1])
        with pytest.raises(StoreError, match="raise --hicache-storage-size"):
            write(store, [2], CAP_BYTES + 1)
        assert held(store, [1, 2]) == [1]

    def test_a_smaller_cap_applies_at_once(self, connect):
        write(connect(), range(100))
        store = connect(CAP_BYTES)
        assert held(store, range(100)) == list(range(90, 100))
        assert store.used_bytes() <= CAP_BYTES
