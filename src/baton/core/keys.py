"""Content hashes that identify pages in the cache tiers: a SHA-256 chain over the namespace and the tokens.

Stored pages are found by these keys, so they must never change. docs/internals/formats.md specifies them.
"""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from baton.core.request import Namespace
from baton.core.tree import TreeNode


def path_keys(path: Sequence[TreeNode]) -> list[bytes]:
    """The keys of a path that starts at the root. Each node caches its key."""
    keys: list[bytes] = []
    for node in path:
        if not node.digest:
            parent_hash, tokens = (keys[-1], node.key) if keys else (_root_hash(node.key[0]), node.key[1])
            node.digest = sha256(parent_hash + tokens).digest()
        keys.append(node.digest)
    return keys


def sequence_keys(namespace: Namespace, tokens: "array[int]", page_size: int, page_count: int) -> list[bytes]:
    keys, parent_hash = [], _root_hash(namespace)
    for start in range(0, page_count * page_size, page_size):
        parent_hash = sha256(parent_hash + tokens[start : start + page_size].tobytes()).digest()
        keys.append(parent_hash)
    return keys


def _root_hash(namespace: Namespace) -> bytes:
    """Empty fields are left out, so that adding one changes no key that is stored."""
    fields = [
        name.encode() + sha256(value if isinstance(value, bytes) else value.encode(errors="surrogatepass")).digest()
        for name, value in sorted(namespace._asdict().items())
        if value
    ]
    return sha256(b"".join(fields)).digest()
