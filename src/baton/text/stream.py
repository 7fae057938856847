"""Tokens to text, one token at a time. Whole answers are made this way too, so the two cannot differ."""

from collections.abc import Sequence

from baton.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes each token behind the one before, since spacing may depend on it, and holds back half a character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        if self._decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._context_chars = len(self._decode(self._context))
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._context, self._held = self._held, []
        self._context_chars = len(self._decode(self._context))
        return text

    def flush(self) -> str:
        """What is held back at the end: bytes that never became a character."""
        return self._held_text() if self._held else ""

    def _held_text(self) -> str:
        return self._decode(self._context + self._held)[self._context_chars :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special_tokens)


class StopStrings:
    """Passes text on up to the first stop string to be completed, holding back what might begin one."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            return text[: end if self._keep_stop else start]
        safe_chars = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe_chars:]
        return text[:safe_chars]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts, or else the length of `text`."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
