"""The seed of a request that gives none. A router and a lone worker make the same ones from one --random-seed."""

import secrets
from hashlib import blake2b


def default_seed(random_seed: int | None, request_number: int) -> int:
    if random_seed is None:
        return secrets.randbits(63)
    return int.from_bytes(blake2b(f"{random_seed} {request_number}".encode(), digest_size=8).digest()) >> 1
