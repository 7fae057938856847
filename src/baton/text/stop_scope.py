"""Decides where stop strings apply in a chat answer: not in reasoning, and not in grammar-enforced tool calls."""

from collections.abc import Iterator
from typing import NamedTuple

from baton.text.parsers import END_THINK, THINK
from baton.text.stream import start_of_partial
from baton.text.tool_formats import ToolFormat


class ChatLayout(NamedTuple):
    is_reasoning: bool  # the prompt has opened a reasoning block
    enforced_calls: ToolFormat | None = None  # a grammar allows nothing but calls once one has begun


class StopScope:
    """Passes all text on unchanged, holding back what might begin a marker."""

    def __init__(self, layout: ChatLayout, *, stops_at_end_of_reasoning: bool) -> None:
        self._calls = layout.enforced_calls
        self._stops_at_end_of_reasoning = stops_at_end_of_reasoning
        self._state = "reasoning" if layout.is_reasoning else "start"
        self._leading_spaces: list[str] = []
        self._partial_marker = ""

    def push(self, text: str, *, is_last: bool) -> Iterator[tuple[str, bool]]:
        """Pieces of the text, each with whether a stop string counts in it."""
        text, self._partial_marker = self._partial_marker + text, ""
        if self._state == "start":
            stripped = text.lstrip()
            self._leading_spaces.append(text[: len(text) - len(stripped)])
            if stripped.startswith(THINK):
                self._state = "reasoning"
            elif THINK.startswith(stripped) and not is_last:
                self._partial_marker = stripped
                return
            else:
                self._state = self._answer_state(stripped)
            text = "".join(self._leading_spaces) + stripped
        if self._state == "reasoning":
            reasoning, marker, text = self._partition(text, END_THINK, is_last)
            yield reasoning, False
            if marker:
                self._state = "closed"
                yield marker, self._stops_at_end_of_reasoning
        if self._state == "closed":  # the white space before the answer is no part of it
            stripped = text.lstrip()
            yield text[: len(text) - len(stripped)], False
            if text := stripped:
                self._state = self._answer_state(text)
        if self._state == "prose":
            prose, marker, rest = self._partition(text, self._calls.opener, is_last) if self._calls else (text, "", "")
            yield prose, True
            if marker:
                self._state, text = "calls", marker + rest
        if self._state == "calls":
            yield text, False

    def _answer_state(self, beginning: str) -> str:
        return "calls" if self._calls and self._calls.opener_is_optional and beginning.startswith("{") else "prose"

    def _partition(self, text: str, marker: str, is_last: bool) -> tuple[str, str, str]:
        if marker not in text and not is_last:
            end = start_of_partial(text, marker)
            text, self._partial_marker = text[:end], text[end:]
        return text.partition(marker)
