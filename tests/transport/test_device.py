"""Pools on a device: what waits for a copy, whom they pair with, and what they give back."""

import asyncio
import os
import random
import time
from contextlib import ExitStack, asynccontextmanager

import pytest

from baton.backends.pool import sealed_file
from baton.backends.torch.pool_memory import TensorMemory
from baton.engine.disagg.link import Hello, Link, LinkPurpose
from baton.errors import SetupError
from baton.memory.pool_bytes import Move, coalesce
from baton.transport import mooncake
from baton.transport.channel import MISSED_HEARTBEATS, ChannelError
from baton.transport.receive_regions import Extent, Piece, RegionSlice
from baton.transport.selection import Transports
from baton.transport.shm import CopyRequest
from tests.transport.channels import channels
from tests.transport.device import DEVICE_NAME, DevicePool

SIZE_BYTES = 13 * 2**20  # more frames than staging buffers
SOURCE = random.Random(0).randbytes(SIZE_BYTES)
WHOLE = [Piece(0, RegionSlice(0, 0, SIZE_BYTES))]
SMALL = [Piece(0, RegionSlice(0, 0, 100))]


@pytest.fixture
def pool():
    """A process cannot open its own CUDA IPC handle, so shm between GPUs is left to the contract."""
    with ExitStack() as stack:
        yield lambda backend="shm": stack.enter_context(
            DevicePool(SIZE_BYTES, DEVICE_NAME if backend == "tcp" else "cpu")
        )


@pytest.fixture
def host_descriptor():
    descriptor = sealed_file(SIZE_BYTES)
    yield descriptor
    os.close(descriptor)


def on(pool, backend="auto"):
    return Transports(backend, pool.memory, pool.descriptor)


@asynccontextmanager
async def linked(sender, receiver):
    """Two running links, with receive region 1 open on all of the receiver's memory."""
    async with asyncio.timeout(30), channels() as ends:
        for end in ends:
            end.trust()
        transports = await asyncio.gather(
            sender.for_sending(ends[0], "link"), receiver.for_receiving(ends[1], None), return_exceptions=True
        )
        if isinstance(transports[0], Exception):
            assert str(transports[0]) == str(transports[1])
            raise transports[0]
        links = [Link(end, LinkPurpose(), each, Hello({}, ""), "") for end, each in zip(ends, transports, strict=True)]
        for link in links:
            link.running = asyncio.create_task(link.run(print))
        transports[1].open_region(1, [Extent(0, SIZE_BYTES)])
        try:
            yield links
        finally:
            for link in links:
                link.channel.close()
                await link.running
                await link.transport.close()


async def write_and_confirm(link, pieces):
    await link.transport.write(1, pieces)
    await link.barrier()


def transfer(sender, receiver):
    """The name of the transport that carried it."""

    async def run():
        async with linked(sender, receiver) as (near, far):
            await write_and_confirm(near, WHOLE)
            assert near.transport.name == far.transport.name
            return far.transport.name

    return asyncio.run(run())


def holds_source(memory):
    return memory[:] == SOURCE


async def is_stuck(*tasks):
    done, _ = await asyncio.wait(tasks, timeout=0.2)
    return not done


@pytest.mark.parametrize("backend", ["tcp", "shm"])
def test_a_write_and_a_close_wait_for_the_copy_to_land(pool, backend):
    source, target = pool(backend), pool(backend)

    async def run():
        async with linked(on(source, backend), on(target, backend)) as (near, far):
            with target.device.held():
                writing = asyncio.create_task(write_and_confirm(near, SMALL))
                assert await asyncio.to_thread(target.device.is_waited_for.wait, 10)
                closing = asyncio.create_task(far.transport.close_region(1))
                assert await is_stuck(writing, closing)
            await asyncio.gather(writing, closing)

    asyncio.run(run())


@pytest.mark.parametrize("backend", ["tcp", "shm"])
def test_a_close_waits_for_the_copy_of_a_lost_link(pool, backend):
    source, target = pool(backend), pool(backend)

    async def run():
        async with linked(on(source, backend), on(target, backend)) as (near, far):
            with target.device.held():
                writing = asyncio.create_task(write_and_confirm(near, SMALL))
                assert await asyncio.to_thread(target.device.is_waited_for.wait, 10)
                far.running.cancel()
                far.running = asyncio.gather(far.running, writing, return_exceptions=True)
                closing = asyncio.create_task(far.transport.close_region(1))
                assert await is_stuck(closing)
            await closing

    asyncio.run(run())


@pytest.mark.parametrize("backend", ["tcp", "shm"])
def test_a_slow_copy_is_not_blamed_on_the_sender_and_its_wait_uses_no_processor(pool, backend):
    source, target = pool(backend), pool(backend)
    source[:] = SOURCE

    async def run():
        async with linked(on(source, backend), on(target, backend)) as (near, far):
            with target.device.held():
                writing = asyncio.create_task(write_and_confirm(near, WHOLE))
                assert await asyncio.to_thread(target.device.is_waited_for.wait, 10)
                before_s = time.thread_time()
                await asyncio.sleep(MISSED_HEARTBEATS + 2)
                assert not far.channel.is_closed
                assert time.thread_time() - before_s < 1
            await writing

    asyncio.run(run())
    assert holds_source(target)


def test_nothing_is_sent_before_it_has_left_the_device(pool):
    source, target = pool("tcp"), bytearray(SIZE_BYTES)
    source[:] = SOURCE

    async def run():
        async with linked(on(source, "tcp"), Transports("tcp", memoryview(target), None)) as (near, _):
            with source.device.held():
                writing = asyncio.create_task(write_and_confirm(near, SMALL))
                assert await is_stuck(writing) and not any(target[:100])
            await writing
            assert target[:100] == SOURCE[:100]

    asyncio.run(run())


def test_writes_at_once_do_not_mix_in_the_staging_buffers(pool):
    source, target = pool("tcp"), pool("tcp")
    source[:] = SOURCE
    part_bytes = SIZE_BYTES // 8

    async def run():
        async with linked(on(source, "tcp"), on(target, "tcp")) as (near, _):
            parts = [[Piece(start, RegionSlice(0, start, part_bytes))] for start in range(0, SIZE_BYTES, part_bytes)]
            await asyncio.gather(*(write_and_confirm(near, part) for part in parts))

    asyncio.run(run())
    assert holds_source(target)


def test_a_host_pool_and_a_device_pool_pair_over_tcp(pool, host_descriptor):
    between, target = pool("tcp"), bytearray(SIZE_BYTES)
    assert transfer(Transports("auto", memoryview(SOURCE), host_descriptor), on(between)) == "tcp"
    assert transfer(on(between), Transports("auto", memoryview(target), None)) == "tcp"
    assert holds_source(target)
    with pytest.raises(ChannelError, match="two pools on GPUs or two off them"):
        transfer(on(between), Transports("shm", memoryview(target), None))


def test_a_pool_that_cannot_be_opened_goes_over_tcp(pool, monkeypatch):
    source, target = pool(), pool()
    source[:] = SOURCE
    assert transfer(on(source), on(pool())) == "shm"

    def refuse(self, descriptor):
        raise RuntimeError("no peer access")

    monkeypatch.setattr(TensorMemory, "open_peer", refuse)
    assert transfer(on(source), on(target)) == "tcp" and holds_source(target)
    with pytest.raises(ChannelError, match="decode cannot open prefill's pool: no peer access"):
        transfer(on(source, "shm"), on(target))


def test_bytes_outside_the_senders_pool_end_the_link_and_the_pool_is_let_go(pool):
    async def run():
        async with linked(on(pool()), on(pool())) as (near, far):
            peer = far.transport._peer
            near.channel.send(CopyRequest(1, [Piece(SIZE_BYTES - 1, RegionSlice(0, 0, 2))]))
            assert "outside its memory" in await far.running
        async with asyncio.timeout(10):
            while len(peer):
                await asyncio.sleep(0.01)

    asyncio.run(run())


def test_a_failed_copy_ends_the_link(pool):
    async def run():
        async with linked(on(pool(), "tcp"), on(pool(), "tcp")) as (near, _):
            with pytest.raises(ChannelError, match="a copy of device memory failed"):
                await near.transport.write(1, [Piece(SIZE_BYTES - 1, RegionSlice(0, 0, 2))])
            assert near.channel.is_closed

    asyncio.run(run())


def test_moves_that_follow_each_other_at_both_ends_are_joined():
    moves = [Move(0, 50, 10), Move(10, 60, 5), Move(15, 65, 5), Move(20, 0, 5), Move(30, 5, 5)]
    assert coalesce(moves) == [Move(0, 50, 20), Move(20, 0, 5), Move(30, 5, 5)]


@pytest.mark.parametrize(("cuda", "suffix"), [("12.8", ""), ("13.0", "-cuda13")])
def test_mooncake_without_cuda_says_what_to_install(pool, monkeypatch, tmp_path, cuda, suffix):
    monkeypatch.setattr("torch.version.cuda", cuda)
    (tmp_path / "mooncake_transfer_engine_non_cuda-0.3.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    memory = pool().memory
    memory.gpu_index = 0
    with pytest.raises(SetupError, match=f"pip install mooncake-transfer-engine{suffix}$"):
        mooncake.Mooncake(memory, "127.0.0.1", None)
