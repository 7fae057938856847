"""The router's estimate of a worker's prefix cache, for cache-aware routing.

The router has no tokenizer, so it keeps a radix tree of the JSON bytes of the prompts that it sent to the worker.
"""

import re
from collections.abc import Mapping, Sequence

import msgspec
from xxhash import xxh3_64

from baton.core.tree import PrefixTree

_CHUNK_BYTES = 64
_BYTES_PER_TOKEN = 5  # about right for English text, and for a list of ids
_TEXT_BYTES = 4  # for a token, which is on the safe side
_MAX_PROMPT_BYTES = 2**16
_MAX_CHUNKS = 2**17
_PROMPT_FIELDS = (
    "tools",
    "system",
    "instructions",
    "messages",
    "relay_history",
    "session_history",
    "prompt",
    "text",
    "input_ids",
    "input",
)
_NO_KEYS = xxh3_64().digest()
_BILLING_LINE = re.compile(rb'x-anthropic-billing-header[^"\\]*')  # it changes with each request, and is not rendered
_IDS = re.compile(rb"[\[\s]+\d")
_IMAGE = re.compile(rb'"data(?::image|"\s*:\s*")[^"]*')  # in a URL, or as Anthropic's API has it
_DATA_URL = re.compile(rb'"data:image[^"]*')


def prompt_chunks(fields: Mapping[str, object], namespace: Sequence[str] = ()) -> list[bytes]:
    """Cut a request's prompt into the keys of the radix tree.

    Whatever affects the cache key of the whole prompt (salt, adapters, images) comes first, with images as a digest.
    """

    def text(name: str) -> memoryview:
        value = fields.get(name, msgspec.Raw())
        if name == "system" and isinstance(value, msgspec.Raw):
            return memoryview(_BILLING_LINE.sub(b"", memoryview(value)[:_MAX_PROMPT_BYTES], count=1))
        return memoryview(value if isinstance(value, msgspec.Raw) else msgspec.json.encode(value))

    keys, prompt = xxh3_64(b"".join(map(str.encode, namespace))), b""
    keys.update(text("image_data"))
    for field_json in map(text, _PROMPT_FIELDS):
        start = 0
        for image in _DATA_URL.finditer(field_json):
            keys.update(field_json[image.start() : image.end()])
            prompt += field_json[start : image.start()][: _MAX_PROMPT_BYTES - len(prompt)]
            start = image.end()
        prompt += field_json[start:][: _MAX_PROMPT_BYTES - len(prompt)]
    has_keys = keys.digest() != _NO_KEYS
    prompt = (bytes(text("cache_salt")[:_MAX_PROMPT_BYTES]) + keys.digest() * has_keys + prompt)[:_MAX_PROMPT_BYTES]
    return [prompt[start : start + _CHUNK_BYTES] for start in range(0, len(prompt), _CHUNK_BYTES)]


def estimate_tokens(fields: Mapping[str, object]) -> int:
    """Of a request's prompt. Ids are counted, and an image's bytes are left out."""
    tokens = 0
    for name in fields.keys() & _PROMPT_FIELDS:
        value = fields[name]
        text = memoryview(value if isinstance(value, msgspec.Raw) else msgspec.json.encode(value))
        head = bytes(text[:_MAX_PROMPT_BYTES])
        if _IDS.match(head):
            tokens += (head.count(b",") + 1) * len(text) // len(head)
        else:
            tokens += (len(text) - sum(each.end() - each.start() for each in _IMAGE.finditer(text))) // _TEXT_BYTES
    return max(tokens, 1)


class Affinity:
    def __init__(self, pool_tokens: int = 0) -> None:
        self._tree = PrefixTree()
        self._capacity = min(pool_tokens * _BYTES_PER_TOKEN // _CHUNK_BYTES, _MAX_CHUNKS)

    @property
    def fullness(self) -> float:
        return self._tree.idle_pages / max(self._capacity, 1)

    def matched(self, chunks: Sequence[bytes]) -> int:
        return len(self._tree.match(chunks))

    def add(self, chunks: Sequence[bytes]) -> None:
        path = self._tree.match(chunks)
        self._tree.hold(path)
        for chunk in chunks[len(path) :]:
            self._tree.extend(path, chunk, page=0)
        self._tree.release(path)
        while self._tree.idle_pages > self._capacity:
            self._tree.evict()
