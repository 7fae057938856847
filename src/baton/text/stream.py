"""Tokens to text, one token at a time. Whole answers are made this way too, so the two cannot differ."""

import codecs
from collections.abc import Sequence

from baton.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the first bytes of a character until its last, and replaces bytes that make none."""

    def __init__(self, tokenizer: Tokenizer, skipped: frozenset[int] = frozenset()) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return "" if token in self._skipped else self._decoder.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Passes text on up to the first stop string to be completed, holding back what might begin one."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stops or not may_stop:
            return text
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            return text[: end if self._keep_stop else start]
        safe_chars = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe_chars:]
        return text[:safe_chars]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts, or else the length of `text`."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
