"""Pages on their way between a pool on a device and a tier."""

import random

from baton.engine.hicache import staging
from baton.engine.hicache.staging import InPlace, Slot, Staged
from baton.engine.hicache.tier import Tier
from baton.storage.host import HostStore
from tests.transport.device import DevicePool

PAGE_BYTES = 4096
SOURCE = random.Random(0).randbytes(16 * PAGE_BYTES)
NUMBERS = [3, 4, 5, 9, 1, 15, 0, 7]


def slots(numbers):
    return [Slot(bytes([index]) * 32, number * PAGE_BYTES, PAGE_BYTES) for index, number in enumerate(numbers)]


def page(memory, number):
    return memory[number * PAGE_BYTES : (number + 1) * PAGE_BYTES]


def test_records_pass_between_host_and_device_pools_up_to_the_first_miss(monkeypatch):
    monkeypatch.setattr(staging, "_STAGE_BYTES", 3 * PAGE_BYTES + 1)
    tier, host = Tier("host", HostStore(2**20)), bytearray(len(SOURCE))

    def read(pages):
        return [*tier.read(pages, "test".__eq__), False].index(False)

    with DevicePool(len(SOURCE)) as source, DevicePool(len(SOURCE)) as target:
        source[:] = SOURCE
        stored = [slot for index, slot in enumerate(slots(NUMBERS)) if index != 4]
        Staged(source.memory, 1, PAGE_BYTES).lend(stored, lambda pages: tier.write(pages, "test"))
        expected = b"".join(page(SOURCE, number) for number in NUMBERS[:4])
        assert InPlace(memoryview(host)).fill(slots(range(8)), read) == 4 and host.startswith(expected)
        assert Staged(target.memory, 1, PAGE_BYTES).fill(slots(range(8)), read) == 4
        assert target[:] == expected.ljust(len(SOURCE), b"\0")
