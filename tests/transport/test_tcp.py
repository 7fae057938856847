"""What the contract cannot reach from outside: the middle of a piece, and a sender that breaks the rules."""

import asyncio

import msgspec
import pytest

from baton.transport.channel import ChannelError
from baton.transport.receive_regions import Extent, RegionSlice
from baton.transport.tcp import TcpTransport, Write
from tests.transport.channels import channels

MB = 2**20
WRITES = msgspec.msgpack.Decoder(Write)


def test_nothing_lands_after_a_region_is_closed_in_the_middle_of_a_piece():
    target = bytearray(64 * MB)

    async def run():
        async with channels() as (near, far):
            receiver = TcpTransport(far, memoryview(target))
            receiver.open_region(1, [Extent(0, len(target))])
            near.send(Write(1, [RegionSlice(0, 0, len(target))]), [memoryview(b"x" * len(target))])
            near.send(Write(2, []))
            receiving = asyncio.create_task(receiver.on_message(await far.receive(WRITES)))
            while not target[0]:
                await asyncio.sleep(0)
            await receiver.close_region(1)
            landed = target.count(b"x")
            await receiving
            assert target.count(b"x") == landed < len(target)
            assert await far.receive(WRITES) == Write(2, [])

    asyncio.run(run())


@pytest.mark.parametrize("place", [RegionSlice(1, 0, 1), RegionSlice(0, 5, 6), RegionSlice(0, -1, 1)])
def test_a_write_outside_the_region_ends_the_link(place):
    async def run():
        async with channels() as (near, far):
            receiver = TcpTransport(far, memoryview(bytearray(100)))
            receiver.open_region(1, [Extent(10, 10)])
            near.send(Write(1, [place]))
            await receiver.on_message(await far.receive(WRITES))

    with pytest.raises(ChannelError, match=r"outside its|malformed"):
        asyncio.run(run())
