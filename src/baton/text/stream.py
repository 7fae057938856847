"""Incremental detokenization and stop strings. Non-streaming answers use it too, so the two cannot differ."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from baton.text.tokenizer import Tokenizer


class Detokenizer:
    """Buffers an incomplete UTF-8 character until its last byte, and replaces invalid bytes."""

    def __init__(
        self, tokenizer: Tokenizer, skipped: frozenset[int] = frozenset(), *, starts_text: bool = False
    ) -> None:
        """Set `starts_text` if no text precedes the tokens: SentencePiece then drops the first one's space."""
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._is_at_start = starts_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded_chars = 0

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        token_bytes = self._tokenizer.token_bytes(token)
        if self._is_at_start:
            self._is_at_start = False
            alone = self._tokenizer.decode([token]).encode()
            token_bytes = token_bytes[max(_leading_spaces(token_bytes) - _leading_spaces(alone), 0) :]
        text = self._decoder.decode(token_bytes)
        self._decoded_chars += len(text)
        return text

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)

    def next_offset_chars(self, token: int) -> int:
        """Where in the text `token` will start. One that continues a character starts at that character."""
        held, _ = self._decoder.getstate()
        if not held or token in self._skipped:
            return self._decoded_chars
        first_byte = self._tokenizer.token_bytes(token)[:1]
        return self._decoded_chars + len((held + first_byte).decode(errors="replace")) - 1


def _leading_spaces(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))


class StopStrings:
    """Passes text through up to the first complete stop string, and holds back a possible partial match."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self._stops = sorted(stops)
        self._longest_chars = max(map(len, stops), default=0)
        self._keep_stop = keep_stop
        self._held = ""
        self.exempt_chars = 0  # this many upcoming characters pass through unsearched
        self.matched: str | None = None

    def push(self, text: str) -> str:
        if not self._stops or not text:
            return text
        exempt = text[: self.exempt_chars]
        self.exempt_chars = max(self.exempt_chars - len(text), 0)
        return self.flush() + exempt + self._search(text[len(exempt) :]) if exempt else self._search(text)

    def _search(self, new_text: str) -> str:
        held_chars, text, self._held = len(self._held), self._held + new_text, ""
        # A match ends in the new text, so the held text is not searched again.
        starts = ((text.find(stop, max(held_chars - len(stop) + 1, 0)), stop) for stop in self._stops)
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.matched = min(found)
            return text[: end if self._keep_stop else start]
        safe_chars = max(len(text) - self._longest_chars, 0)
        while not self._begins_a_stop(text[safe_chars:]):
            safe_chars += 1
        self._held = text[safe_chars:]
        return text[:safe_chars]

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, marker: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `marker`, or `len(text)` if there is none."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
