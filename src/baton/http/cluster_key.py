"""HMAC signatures that prove that the sender holds the cluster key. The key itself is never sent."""

import hmac


def sign(key: str, purpose: str, *parts: object) -> str:
    return hmac.new(key.encode(), repr((purpose, *parts)).encode(), "sha256").hexdigest()


def is_signed(signature: str | None, key: str | None, purpose: str, *parts: object) -> bool:
    if not (signature and key):
        return False
    return hmac.compare_digest(signature.encode(errors="replace"), sign(key, purpose, *parts).encode())
