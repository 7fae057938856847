"""The handshake between a prefill and a decode worker: the choice of transport, and the cluster key."""

import asyncio
import mmap
import os

import pytest

from baton.backends.pool import sealed_file
from baton.engine.disagg import auth
from baton.engine.disagg.handshake import Handshaker
from baton.engine.disagg.link import Hello, LinkPurpose
from baton.layout.parallel import Shard
from baton.runtime import net
from baton.transport import fd_passing, selection
from baton.transport.channel import Channel, ChannelError
from baton.transport.selection import Transports

KEY = "a-secret-key"


@pytest.fixture
def handshaker():
    descriptor = sealed_file(4096)
    memory = memoryview(mmap.mmap(descriptor, 4096))
    yield lambda backend="auto", key=None, shares=True: Handshaker(
        Hello({}, "test"), key, Transports(backend, memory, descriptor if shares else None)
    )
    os.close(descriptor)


def handshake(sender, call):
    """What each end comes to: the name of a transport, or an error's message."""

    async def outcome(attempt):
        try:
            link = await attempt
        except ChannelError as error:
            return str(error)
        link.channel.close()
        return link.transport.name

    async def run():
        with net.bind("127.0.0.1", 0) as listener:
            net.listen(listener)
            calling = asyncio.create_task(outcome(call(*listener.getsockname(), LinkPurpose(shard=Shard()))))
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
def test_the_choice_of_transport(handshaker, sender, receiver, expected):
    [outcome] = handshake(handshaker(sender), handshaker(receiver).call)
    assert expected in outcome


def test_ends_that_cannot_share_memory(handshaker, monkeypatch):
    assert handshake(handshaker(shares=False), handshaker().call) == {"tcp"}
    # A mailbox on another host is one that does not exist here.
    monkeypatch.setattr(selection, "send_fd", lambda name, descriptor: fd_passing.send_fd(name[::-1], descriptor))
    assert handshake(handshaker(), handshaker().call) == {"tcp"}
    [refusal] = handshake(handshaker(), handshaker("shm").call)
    assert "is auto on prefill and shm on decode, but they cannot share memory" in refusal


def test_memory_is_not_given_to_another_user(handshaker, monkeypatch):
    monkeypatch.setattr(net, "is_same_user", lambda peer: False)
    assert handshake(handshaker(), handshaker().call) == {"tcp"}


@pytest.mark.parametrize(("sender_key", "receiver_key"), [(KEY, "other"), (KEY, None), (None, KEY)])
def test_unlike_keys_are_refused_at_both_ends(handshaker, sender_key, receiver_key):
    [refusal] = handshake(handshaker(key=sender_key), handshaker(key=receiver_key).call)
    assert "--cluster-key" in refusal and KEY not in refusal


def test_the_caller_checks_the_listener_too(handshaker, monkeypatch):
    check = auth._check

    async def take_any_caller(channel, key, peer_role, nonces):
        await (channel.expect(auth.Proof) if peer_role == "decode" else check(channel, key, peer_role, nonces))

    monkeypatch.setattr(auth, "_check", take_any_caller)
    [refusal] = handshake(handshaker(key="other"), handshaker(key=KEY).call)
    assert "different values of --cluster-key" in refusal


def test_the_key_never_travels(handshaker, monkeypatch):
    sent, send = [], Channel.send
    monkeypatch.setattr(Channel, "send", lambda self, message: (sent.append(message), send(self, message)))
    assert handshake(handshaker(key=KEY), handshaker(key=KEY).call) == {"shm"}
    assert sent and KEY not in repr(sent)


def test_a_stranger_may_send_only_small_messages(handshaker):
    async def call(ip, port, purpose):
        channel = Channel(await net.connect(ip, port))
        channel.send(auth.Challenge(bytes(1000)))
        try:
            await channel.expect(auth.Challenge)
        finally:
            channel.close()

    assert "the peer sent a message that is too large" in handshake(handshaker(), call)
