"""Content hashes that identify pages in the cache tiers: a SHA-256 chain over the namespace, the tokens and the images.

Stored pages are found by these keys, so they must never change. docs/internals/formats.md specifies them.
"""

from array import array
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from baton.core.request import ImageDigest, Namespace
from baton.core.tree import TreeNode


class PrefixContent(NamedTuple):
    """All that a sequence's KV depends on."""

    namespace: Namespace
    tokens: "array[int]"
    images: Sequence[ImageDigest] = ()

    def page(self, index: int, page_size: int) -> bytes:
        """A page's tokens, then the digests of the images that start in it."""
        content = self.tokens[index * page_size : (index + 1) * page_size].tobytes()
        for start, digest in self.images:
            if start // page_size == index:
                content += digest
        return content

    def shares(self, other: "PrefixContent", token_count: int) -> bool:
        images, other_images = ([image for image in each.images if image.start < token_count] for each in (self, other))
        is_alike = self.namespace == other.namespace and images == other_images
        return is_alike and self.tokens[:token_count] == other.tokens[:token_count]


def path_keys(path: Sequence[TreeNode]) -> list[bytes]:
    """The keys of a path that starts at the root. Each node caches its key."""
    keys: list[bytes] = []
    for node in path:
        if not node.digest:
            parent_hash, tokens = (keys[-1], node.key) if keys else (_root_hash(node.key[0]), node.key[1])
            node.digest = sha256(parent_hash + tokens).digest()
        keys.append(node.digest)
    return keys


def sequence_keys(content: PrefixContent, page_size: int, page_count: int) -> list[bytes]:
    return _chain(_root_hash(content.namespace), content, page_size, page_count)


def all_images_keys(content: PrefixContent, page_size: int, page_count: int) -> list[bytes]:
    """The keys under which 0.1.0 stored a prompt with images: one digest of them all was part of the namespace."""
    images_digest = sha256(b"".join(image.digest for image in content.images)).digest()
    root_hash = _root_hash(content.namespace, images_digest=images_digest)
    return _chain(root_hash, content._replace(images=()), page_size, page_count)


def _chain(parent_hash: bytes, content: PrefixContent, page_size: int, page_count: int) -> list[bytes]:
    keys = []
    for index in range(page_count):
        parent_hash = sha256(parent_hash + content.page(index, page_size)).digest()
        keys.append(parent_hash)
    return keys


def _root_hash(namespace: Namespace, **more_fields: bytes) -> bytes:
    """Empty fields are left out, so that adding one changes no key that is stored."""
    fields = [
        name.encode() + sha256(value if isinstance(value, bytes) else value.encode(errors="surrogatepass")).digest()
        for name, value in sorted((namespace._asdict() | more_fields).items())
        if value
    ]
    return sha256(b"".join(fields)).digest()
