"""The names of pages outside the pool: a SHA-256 chain over their tokens, which starts from the namespace.

Stored pages are found by these, so they must never change. docs/caching.md specifies them.
"""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from baton.core.request import Namespace
from baton.core.tree import TreeNode


def path_keys(path: Sequence[TreeNode]) -> list[bytes]:
    """For a path from the root. A node keeps its key once it has been asked for."""
    keys: list[bytes] = []
    for node in path:
        if not node.digest:
            link, tokens = (keys[-1], node.key) if keys else (_first_link(node.key[0]), node.key[1])
            node.digest = sha256(link + tokens).digest()
        keys.append(node.digest)
    return keys


def sequence_keys(namespace: Namespace, tokens: "array[int]", page_size: int, page_count: int) -> list[bytes]:
    keys, link = [], _first_link(namespace)
    for start in range(0, page_count * page_size, page_size):
        link = sha256(link + tokens[start : start + page_size].tobytes()).digest()
        keys.append(link)
    return keys


def _first_link(namespace: Namespace) -> bytes:
    """Empty fields are left out, so that adding one changes no key that is stored."""
    fields = [
        name.encode() + sha256(value if isinstance(value, bytes) else value.encode(errors="surrogatepass")).digest()
        for name, value in sorted(namespace._asdict().items())
        if value
    ]
    return sha256(b"".join(fields)).digest()
