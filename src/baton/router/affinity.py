"""The router's guess at what a worker has cached: the prompts that it was sent, as the bytes of their JSON."""

from collections.abc import Mapping, Sequence

import msgspec

from baton.core.tree import PrefixTree

_CHUNK_BYTES = 64
_BYTES_PER_TOKEN = 5  # about right for English text, and for a list of ids
_MAX_PROMPT_BYTES = 2**16
_MAX_CHUNKS = 2**17
_PROMPT_FIELDS = ("tools", "messages", "session_history", "prompt", "text", "input_ids", "input")


def prompt_chunks(fields: Mapping[str, object]) -> list[bytes]:
    def text(name: str) -> bytes:
        return msgspec.json.encode(fields[name]) if name in fields else b""

    prompt = b"".join(map(text, ("cache_salt", *_PROMPT_FIELDS)))[:_MAX_PROMPT_BYTES]
    return [prompt[start : start + _CHUNK_BYTES] for start in range(0, len(prompt), _CHUNK_BYTES)]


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
