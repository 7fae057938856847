"""Reasoning and tool calls, picked out of a stream of text. The result does not depend on how it was cut."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from baton.text.stream import start_of_partial
from baton.text.tool_formats import ToolFormat

THINK, END_THINK = "<think>", "</think>"


class ReasoningParser:
    """An answer may begin with reasoning, between markers of which the prompt may have given the first."""

    def __init__(self, *, is_open: bool) -> None:
        self._state = "opened" if is_open else "start"
        self._held = ""

    @property
    def is_reasoning(self) -> bool:
        return self._state in ("opened", "reasoning")

    def push(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are certain by now. White space around the markers is dropped."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "start":
            if (stripped := text.lstrip()).startswith(THINK):
                self._state, text = "opened", stripped.removeprefix(THINK)
            elif THINK.startswith(stripped) and not is_last:
                self._held = text
                return "", ""
            else:
                self._state = "answer"
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            reasoning, end, text = text.partition(END_THINK)
            if end:
                self._state, reasoning = "closed", reasoning.rstrip()
            elif not is_last:
                reasoning, self._held = _hold_back(reasoning, END_THINK)
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        return reasoning, text


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, as the model wrote it


class _WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


class ToolCallParser:
    """A call is given out whole, once it is known to be one. Whatever only looked like one stays text."""

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._form = form
        self._names = names
        self._markers = [marker for marker in (form.opener, form.closer) if marker]
        punctuation = "".join((form.before, form.after, form.between or ""))
        self._filler = re.compile(f"(?:{'|'.join(map(re.escape, self._markers))}|[\\s{re.escape(punctuation)}])*")
        self._held = ""
        self._in_calls = form.opener_is_optional
        self._follows_call = False

    def push(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        content = ""
        calls: list[ToolCall] = []
        while True:
            if not self._in_calls:
                before, opener, _ = self._held.partition(self._form.opener)
                if not opener:
                    certain, self._held = (before, "") if is_last else _hold_back(before, self._form.opener)
                    return content + certain, calls
                content += before.rstrip()
                self._held, self._in_calls = self._held[len(before.rstrip()) :], True
            filler = self._filler.match(self._held)
            assert filler is not None
            start = filler.end()
            # A "[" may be filler or the start of a marker, so nothing is decided while a marker may be under way.
            if not is_last and start >= min(start_of_partial(self._held, marker) for marker in self._markers):
                return content, calls
            end = _end_of_object(self._held, start)
            if end is None and self._held.startswith("{", start) and not is_last:
                return content, calls
            if end is not None and (call := self._read_call(self._held[start:end])):
                calls.append(call)
                self._held, self._follows_call = self._held[end:], True
            else:
                is_leftover = self._follows_call and not self._held.startswith("{", start)
                content += "" if is_leftover else self._held[:start]
                self._held, self._in_calls, self._follows_call = self._held[start:], False, False

    def _read_call(self, text: str) -> ToolCall | None:
        try:
            written = msgspec.json.decode(text, type=_WrittenCall)
        except (msgspec.DecodeError, RecursionError):
            return None
        arguments = bytes(written.arguments or written.parameters).decode()
        if arguments.startswith('"'):  # some models write the object as a string
            arguments = msgspec.json.decode(arguments, type=str)
        return ToolCall(written.name, arguments) if written.name in self._names and arguments.startswith("{") else None


def _end_of_object(text: str, start: int) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1] if text.startswith("{", start) else None
    except (ValueError, RecursionError):
        return None


def _hold_back(text: str, marker: str) -> tuple[str, str]:
    """Cut before what may be the start of `marker`, and the white space in front of that."""
    end = len(text[: start_of_partial(text, marker)].rstrip())
    return text[:end], text[end:]
