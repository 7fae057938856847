"""A stored page: a header, then the page's bytes as they lie in the pool. See docs/internals/formats.md."""

import struct
from hashlib import sha256

from xxhash import xxh3_128

from baton.storage.protocol import Key

VERSION = 1

_MAGIC = b"BATON-KV"
_CHECKED = struct.Struct("<8sQ32sQ184s")  # magic, version, key, the page's size, numerics id
_CHECKSUM_BYTES = 16
HEADER_BYTES = _CHECKED.size + _CHECKSUM_BYTES


def record_key(scope: str, is_state: bool, prefix_hash: bytes) -> Key:
    """`scope` names the weights and the page's layout, and `prefix_hash` the tokens up to the page's end."""
    # b"tail" marks a state page. It is part of the stored format.
    return sha256(sha256(scope.encode()).digest() + (b"tail" if is_state else b"page") + prefix_hash).digest()


def make_header(key: Key, numerics_id: str, page: memoryview) -> bytes:
    checked = _CHECKED.pack(_MAGIC, VERSION, key, len(page), numerics_id.encode())
    return checked + _checksum(checked, page)


def numerics_of(key: Key, header: bytes, page: memoryview) -> str | None:
    """The numerics id under which the page was computed, or None if the record is damaged or not that of `key`."""
    checked, checksum = header[: _CHECKED.size], header[_CHECKED.size :]
    *described, _ = _CHECKED.unpack(checked)
    if described != [_MAGIC, VERSION, key, len(page)] or checksum != _checksum(checked, page):
        return None
    return stated_numerics(header)


def stated_numerics(header: bytes | memoryview) -> str:
    return str(_CHECKED.unpack_from(header)[-1].rstrip(b"\0").decode(errors="replace"))


def _checksum(checked: bytes, page: memoryview) -> bytes:
    hasher = xxh3_128(checked)
    hasher.update(page)
    return hasher.digest()
