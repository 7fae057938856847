"""How two workers prove to each other that they hold the cluster key, without sending it.

This is a mutual challenge and response. Each end signs both nonces and its own role, so a proof cannot be replayed on
another connection or in the other direction. The caller goes first, so a stranger gets nothing to guess the key from.
"""

import secrets

from msgspec import Struct

from baton.http import cluster_key
from baton.transport.channel import Channel


class Challenge(Struct, frozen=True, tag=True):
    nonce: bytes


class Proof(Struct, frozen=True, tag=True):
    signature: str | None  # None from a worker that has no key


async def authenticate_as_caller(channel: Channel, key: str | None) -> None:
    own = Challenge(secrets.token_bytes(16))
    channel.send(own)
    nonces = own.nonce, (await channel.expect(Challenge)).nonce
    _prove(channel, key, "decode", nonces)
    await _check(channel, key, "prefill", nonces)


async def authenticate_as_listener(channel: Channel, key: str | None) -> None:
    own = Challenge(secrets.token_bytes(16))
    nonces = (await channel.expect(Challenge)).nonce, own.nonce
    channel.send(own)
    await _check(channel, key, "decode", nonces)
    _prove(channel, key, "prefill", nonces)


def _prove(channel: Channel, key: str | None, role: str, nonces: tuple[bytes, bytes]) -> None:
    channel.send(Proof(key and cluster_key.sign(key, "link", role, *nonces)))


async def _check(channel: Channel, key: str | None, peer_role: str, nonces: tuple[bytes, bytes]) -> None:
    signature = (await channel.expect(Proof)).signature
    if bool(signature) != bool(key):
        channel.refuse("only one of the two workers has a --cluster-key; give both the same")
    if key and not cluster_key.is_signed(signature, key, "link", peer_role, *nonces):
        channel.refuse("the two workers have different values of --cluster-key; give both the same")
    channel.trust()
