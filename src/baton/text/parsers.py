"""Streaming parsers for reasoning and tool calls. The result does not depend on how the text is chunked.

Parsing takes linear time. Text that is held back is kept in pieces, and only a partial marker is read again.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from baton.text.stream import start_of_partial
from baton.text.tool_formats import ToolFormat

THINK, END_THINK = "<think>", "</think>"

_UP_TO_END_OF_STRING = re.compile(r'[^"\\]*')
_UP_TO_STRING_OR_BRACE = re.compile(r"[\s\[\],:0-9.+\-Eaeflnrstu]*")  # numbers, true, false and null


class _TrailingSpace:
    """Holds back the white space at the end of a text, which is dropped if a marker follows."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def push(self, text: str) -> str:
        stripped = text.rstrip()
        certain = self.take() + stripped if stripped else ""
        self._pieces.append(text[len(stripped) :])
        return certain

    def take(self) -> str:
        pieces, self._pieces = self._pieces, []
        return "".join(pieces)


class ReasoningParser:
    """Splits off a leading <think> block. `is_open` means that the prompt has already opened it."""

    def __init__(self, *, is_open: bool) -> None:
        self._state = "opened" if is_open else "start"
        self._space = _TrailingSpace()
        self._partial_marker = ""

    @property
    def is_reasoning(self) -> bool:
        return self._state in ("opened", "reasoning")

    def push(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """Returns the reasoning and answer text that is now final. White space around the markers is dropped."""
        text, self._partial_marker, reasoning = self._partial_marker + text, "", ""
        if self._state == "start":
            if (stripped := text.lstrip()).startswith(THINK):
                self._state, self._space, text = "opened", _TrailingSpace(), stripped.removeprefix(THINK)
            elif THINK.startswith(stripped) and not is_last:
                self._space.push(text.removesuffix(stripped))
                self._partial_marker = stripped
                return "", ""
            else:
                self._state, text = "answer", self._space.take() + text
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            before, end, text = text.partition(END_THINK)
            if end:
                self._state, reasoning = "closed", self._space.push(before)
            elif is_last:
                reasoning = self._space.take() + before
            else:
                cut = start_of_partial(before, END_THINK)
                reasoning, self._partial_marker = self._space.push(before[:cut]), before[cut:]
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


class _ObjectScanner:
    """Finds where a JSON object ends, without checking it.

    It also stops at a character that JSON has only within strings. Every opener has one, so a broken call does not
    swallow those after it, and no text is scanned for more than two calls.
    """

    def __init__(self) -> None:
        self.earlier_pieces: list[str] = []
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def find_end(self, text: str, position: int) -> int | None:
        """None if the object goes on after `text`."""
        while position < len(text):
            if self._is_escaped:
                self._is_escaped, position = False, position + 1
                continue
            position = _skip(_UP_TO_END_OF_STRING if self._in_string else _UP_TO_STRING_OR_BRACE, text, position)
            if position == len(text):
                break
            character, position = text[position], position + 1
            if character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = True
            elif character == "{":
                self._depth += 1
            elif character == "}" and self._depth > 1:
                self._depth -= 1
            else:
                return position
        return None


class ToolCallParser:
    """Emits each tool call whole, once it has parsed. Text that only resembles a call stays content."""

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self._format = tool_format
        self._names = names
        self._markers = [marker for marker in (tool_format.opener, tool_format.closer) if marker]
        punctuation = "".join((tool_format.before, tool_format.after, tool_format.between or ""))
        self._filler = re.compile(f"(?:{'|'.join(map(re.escape, self._markers))}|[\\s{re.escape(punctuation)}])*")
        self._in_calls = tool_format.opener_is_optional
        self._follows_call = False
        # What is held back, in the order of the text.
        self._space = _TrailingSpace()
        self._filler_pieces: list[str] = []
        self._object: _ObjectScanner | None = None
        self._partial_marker = ""

    def push(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCall]]:
        text, self._partial_marker, position = self._partial_marker + text, "", 0
        content: list[str] = []
        calls: list[ToolCall] = []
        while True:
            if self._object:
                end = self._object.find_end(text, position)
                if end is None and not is_last:
                    self._object.earlier_pieces.append(text[position:])
                    break
                earlier, self._object = "".join(self._object.earlier_pieces), None
                if end is not None and (call := self._read_call(earlier + text[position:end])):
                    calls.append(call)
                    position, self._filler_pieces, self._follows_call = end, [], True
                else:
                    content.append(self._leave_calls())
                    text = earlier + text  # `position` is 0 if the object began in an earlier piece
            elif self._in_calls:
                end = _skip(self._filler, text, position)
                # A "[" may be filler or the start of a marker, so nothing is decided while a marker may be under way.
                cut = max(min(start_of_partial(text, marker) for marker in self._markers), position)
                if end >= cut and not is_last:
                    self._filler_pieces.append(text[position:cut])
                    self._partial_marker = text[cut:]
                    break
                self._filler_pieces.append(text[position:end])
                position = end
                if text.startswith("{", position):
                    self._object = _ObjectScanner()
                else:
                    is_leftover, filler = self._follows_call, self._leave_calls()
                    content.append("" if is_leftover else filler)
            elif (start := text.find(self._format.opener, position)) >= 0:
                content.append(self._space.push(text[position:start]))
                position, self._filler_pieces, self._in_calls = start, [self._space.take()], True
            elif is_last:
                content.append(self._space.take() + text[position:])
                break
            else:
                cut = max(start_of_partial(text, self._format.opener), position)
                content.append(self._space.push(text[position:cut]))
                self._partial_marker = text[cut:]
                break
        return "".join(content), calls

    def _leave_calls(self) -> str:
        """Returns the held markers and punctuation that no call followed."""
        pieces, self._filler_pieces = self._filler_pieces, []
        self._in_calls = self._follows_call = False
        return "".join(pieces)

    def _read_call(self, text: str) -> ToolCall | None:
        try:
            written = msgspec.json.decode(text, type=_WrittenCall)
            arguments = bytes(written.arguments or written.parameters).decode()
            if arguments.startswith('"'):  # some models write the object as a string
                arguments = msgspec.json.decode(arguments, type=str)
        except (msgspec.DecodeError, RecursionError):
            return None
        return ToolCall(written.name, arguments) if written.name in self._names and arguments.startswith("{") else None


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    assert match is not None  # these patterns match the empty text
    return match.end()
