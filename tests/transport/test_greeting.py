"""What two ends settle before a link carries anything."""

import asyncio
import mmap
import os

import pytest

from baton import net
from baton.backends.pool import sealed_file
from baton.engine import greeting
from baton.engine.link import Hello, Purpose
from baton.engine.linker import Linker
from baton.layout.parallel import Shard
from baton.transport import mailbox, selection
from baton.transport.channel import Channel, ChannelError
from baton.transport.selection import Transports

KEY = "a-secret-key"


@pytest.fixture
def linker():
    descriptor = sealed_file(4096)
    memory = memoryview(mmap.mmap(descriptor, 4096))
    yield lambda backend="auto", key=None, shares=True: Linker(
        Hello({}, "test"), key, Transports(backend, memory, descriptor if shares else None)
    )
    os.close(descriptor)


def meet(sender, call):
    """What each end comes to: the name of a transport, or an error's message."""

    async def outcome(greeting):
        try:
            link = await greeting
        except ChannelError as error:
            return str(error)
        link.channel.close()
        return link.transport.name

    async def run():
        with net.bind("127.0.0.1", 0) as listener:
            net.listen(listener)
            calling = asyncio.create_task(outcome(call(*listener.getsockname(), Purpose(shard=Shard()))))
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            return {await outcome(sender.answer(sock)), await calling}

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("sender", "receiver", "expected"),
    [
        ("auto", "auto", "shm"),
        ("shm", "auto", "shm"),
        ("tcp", "auto", "tcp"),
        ("tcp", "shm", "is tcp on prefill and shm on decode"),
        ("auto", "mooncake", "is auto on prefill and mooncake on decode"),
    ],
)
def test_the_choice_of_transport(linker, sender, receiver, expected):
    [outcome] = meet(linker(sender), linker(receiver).call)
    assert expected in outcome


def test_ends_that_cannot_share_memory(linker, monkeypatch):
    assert meet(linker(shares=False), linker().call) == {"tcp"}
    # A mailbox on another host is one that does not exist here.
    monkeypatch.setattr(selection, "post", lambda name, descriptor: mailbox.post(name[::-1], descriptor))
    assert meet(linker(), linker().call) == {"tcp"}
    [refusal] = meet(linker(), linker("shm").call)
    assert "is auto on prefill and shm on decode, but they cannot share memory" in refusal


def test_memory_is_not_given_to_another_user(linker, monkeypatch):
    monkeypatch.setattr(net, "is_same_user", lambda peer: False)
    assert meet(linker(), linker().call) == {"tcp"}


@pytest.mark.parametrize(("sender_key", "receiver_key"), [(KEY, "other"), (KEY, None), (None, KEY)])
def test_unlike_keys_are_refused_at_both_ends(linker, sender_key, receiver_key):
    [refusal] = meet(linker(key=sender_key), linker(key=receiver_key).call)
    assert "--cluster-key" in refusal and KEY not in refusal


def test_the_caller_checks_the_listener_too(linker, monkeypatch):
    check = greeting._check

    async def take_any_caller(channel, key, peer_role, nonces):
        await (channel.expect(greeting.Proof) if peer_role == "decode" else check(channel, key, peer_role, nonces))

    monkeypatch.setattr(greeting, "_check", take_any_caller)
    [refusal] = meet(linker(key="other"), linker(key=KEY).call)
    assert "different values of --cluster-key" in refusal


def test_the_key_never_travels(linker, monkeypatch):
    sent, send = [], Channel.send
    monkeypatch.setattr(Channel, "send", lambda self, message: (sent.append(message), send(self, message)))
    assert meet(linker(key=KEY), linker(key=KEY).call) == {"shm"}
    assert sent and KEY not in repr(sent)


def test_a_stranger_may_send_only_small_messages(linker):
    async def call(ip, port, purpose):
        channel = Channel(await net.connect(ip, port))
        channel.send(greeting.Challenge(bytes(1000)))
        try:
            await channel.expect(greeting.Challenge)
        finally:
            channel.close()

    assert "the peer sent a message that is too large" in meet(linker(), call)
