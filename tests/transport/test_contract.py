"""What every transport promises, between two real processes."""

import random
import signal
import time

import psutil
import pytest

from tests.servers import wait_until
from tests.system.loopback import transports_under_test
from tests.transport.end import MEMORY_BYTES, End

pytestmark = pytest.mark.slow

SOURCE = random.Random(0).randbytes(MEMORY_BYTES)
EVERYTHING = [(0, MEMORY_BYTES)]
ALL_OF_IT = [(0, (0, 0, MEMORY_BYTES))]
LONG_WRITE = ALL_OF_IT * 20  # still under way when the test next acts


class Ends:
    """Processes are slow to start, so they serve from test to test until one is killed."""

    def __init__(self, backend, is_on_device):
        self.backend = backend
        self._new_end = lambda: End(backend, is_on_device)
        self.sender, self.receiver = self._new_end(), self._new_end()
        self._port = None

    def link(self):
        if self.receiver.process.poll() is not None:
            self.receiver = self._new_end()
        if self.sender.process.poll() is not None:
            self.sender, self._port = self._new_end(), None
        self.sender.memory[:], self.receiver.memory[:] = SOURCE, bytes(MEMORY_BYTES)
        self._port = self._port or self.sender.do("listen")
        assert self.receiver.do("call", self._port) == self.backend
        self.sender.do("answer")

    def open(self, region, extents):
        self.receiver.do("open", region, extents)
        self.sender.do("hear")

    def write(self, region, pieces):
        assert self.sender.do("write", region, pieces) is None
        self.receiver.do("hear")

    def start_long_write(self):
        self.open(1, EVERYTHING)
        self.sender.start("write", 1, LONG_WRITE)
        deadline = time.monotonic() + 30
        while self.receiver.memory[:64] != SOURCE[:64]:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def close_and_wipe(self, region):
        assert self.receiver.do("close", region) is None
        self.receiver.memory[:] = bytes(MEMORY_BYTES)

    def nothing_lands(self):
        time.sleep(0.3)
        return is_same(self.receiver.memory, bytes(MEMORY_BYTES))


def is_same(memory, expected):
    """A function, so that a failure does not print both."""
    return memory[:] == expected


@pytest.fixture(
    scope="module",
    params=[(backend, place) for backend in transports_under_test() for place in ("host", "device")],
    ids="-".join,
)
def processes(request):
    backend, place = request.param
    ends = Ends(backend, is_on_device=place == "device")
    yield ends
    ends.sender.kill(), ends.receiver.kill()


@pytest.fixture
def ends(processes):
    processes.link()
    return processes


def test_scattered_pieces_land_in_their_places_and_nowhere_else(ends):
    draw = random.Random(1)
    extents = [(slot * 8192, 6144) for slot in draw.sample(range(MEMORY_BYTES // 8192), 5000)]
    pieces = [(draw.randrange(2**25), (index, draw.randrange(99), draw.randrange(1, 6000))) for index in range(5000)]
    expected = bytearray(MEMORY_BYTES)
    for source, (index, offset, size) in pieces:
        start = extents[index][0] + offset
        expected[start : start + size] = SOURCE[source : source + size]
    ends.open(1, extents)
    ends.write(1, pieces)
    assert is_same(ends.receiver.memory, expected)


def test_a_large_write_lands_whole_and_an_empty_one_completes(ends):
    ends.open(1, EVERYTHING)
    ends.write(1, [])
    ends.write(1, ALL_OF_IT)
    assert is_same(ends.receiver.memory, SOURCE)


def test_a_write_to_a_closed_region_is_dropped(ends):
    ends.open(1, EVERYTHING)
    ends.close_and_wipe(1)
    ends.write(1, ALL_OF_IT)
    assert ends.nothing_lands()


@pytest.mark.parametrize("place", [(1, 0, 1), (0, 5, 6)])
def test_a_write_outside_the_region_ends_the_link(ends, place):
    ends.open(1, [(10, 10)])
    ends.sender.do("write", 1, [(0, place)])
    assert "tried to write outside" in ends.sender.do("why_lost") + ends.receiver.do("why_lost")
    assert ends.nothing_lands()


def test_nothing_lands_after_a_close_during_a_write(ends):
    ends.start_long_write()
    ends.close_and_wipe(1)
    assert ends.sender.result() is None
    ends.receiver.do("hear")
    assert ends.nothing_lands()
    ends.open(2, EVERYTHING)
    ends.write(2, ALL_OF_IT)
    assert is_same(ends.receiver.memory, SOURCE)


def test_nothing_lands_after_a_close_on_a_broken_link(ends):
    ends.start_long_write()
    ends.receiver.do("hang_up")
    ends.close_and_wipe(1)
    ends.sender.result()
    assert ends.nothing_lands()


def test_a_frozen_sender_cannot_write_after_the_close(ends):
    ends.start_long_write()
    ends.sender.process.send_signal(signal.SIGSTOP)
    ends.receiver.start("why_lost")
    assert "silent for 3 s" in ends.receiver.result()
    if ends.backend in ("tcp", "shm"):
        ends.close_and_wipe(1)
        ends.sender.process.send_signal(signal.SIGCONT)
    else:  # the sender does the writing, so only its word will do
        ends.receiver.start("close", 1)
        with pytest.raises(TimeoutError):
            ends.receiver.result(timeout_s=2)
        ends.sender.process.send_signal(signal.SIGCONT)
        ends.receiver.result()
        ends.receiver.memory[:] = bytes(MEMORY_BYTES)
    ends.sender.result()
    assert ends.nothing_lands()


def test_a_frozen_receiver_does_not_hold_the_sender(ends):
    ends.start_long_write()
    ends.receiver.process.send_signal(signal.SIGSTOP)
    assert "silent for 3 s" in ends.sender.result()
    ends.receiver.process.send_signal(signal.SIGCONT)
    ends.receiver.do("why_lost")
    ends.close_and_wipe(1)
    assert ends.nothing_lands()


def test_an_idle_link_uses_no_processor(ends):
    ends.open(1, EVERYTHING)
    ends.write(1, ALL_OF_IT)
    ends.close_and_wipe(1)
    both = [psutil.Process(end.process.pid) for end in (ends.sender, ends.receiver)]
    wait_until(lambda: all(process.cpu_percent(0.3) < 5 for process in both))


def test_a_killed_sender_frees_the_region(ends):
    ends.start_long_write()
    ends.sender.kill()
    ends.receiver.do("why_lost")
    ends.close_and_wipe(1)
    assert ends.nothing_lands()


def test_a_killed_receiver_fails_the_write_and_a_new_one_is_served(ends):
    ends.start_long_write()
    ends.receiver.kill()
    failure = ends.sender.result()
    assert failure.startswith("failed") and "silent" not in failure  # it did not have to wait for the heartbeats
    ends.link()
    ends.open(1, EVERYTHING)
    ends.write(1, ALL_OF_IT)
    assert is_same(ends.receiver.memory, SOURCE)
