"""Reads a call's arguments in any syntax, and passes them on as JSON while the model is still writing them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from baton.text.chat.formats import ArgumentSyntax, BareKeyArguments, KeywordArguments, TaggedArguments
from baton.text.chat.reader import SPACE, Reader, Reading, Sink
from baton.text.json_schema import Schema, property_of, types_of

CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
CONTAINER_TYPES = frozenset({"array", "object"})

_MAX_DEPTH = 64
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,{}()\n]*")
_STRING_RUN = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HIGH_SURROGATES, _LOW_SURROGATES = range(0xD800, 0xDC00), range(0xDC00, 0xE000)
_TYPE_BY_FIRST_CHARACTER = {"[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null", '"': "string"}


class Malformed(Exception):
    """The arguments broke their syntax, or the answer ended within them."""


def read_arguments(
    reader: Reader, sink: Sink, syntax: ArgumentSyntax, schema: Schema, tails: Sequence[str]
) -> Reading[None]:
    """Tagged arguments have no end of their own, so one of the call's `tails` is read with them."""
    if isinstance(syntax, TaggedArguments):
        yield from _TagReader(reader, sink, syntax, schema).read(tails)
        return
    literals = _LiteralReader(reader, sink, syntax.quote if isinstance(syntax, BareKeyArguments) else None)
    yield from literals.read_members(*brackets_of(syntax))


def brackets_of(syntax: ArgumentSyntax) -> tuple[str, str, str]:
    """What opens the arguments, follows a key, and closes the arguments."""
    return ("", "=", ")") if isinstance(syntax, KeywordArguments) else ("{", ":", "}")


class _LiteralReader:
    """Reads JSON and its relatives: Python's quotes and constants, bare keys, and raw strings between `raw_quote`."""

    def __init__(self, reader: Reader, sink: Sink, raw_quote: str | None = None) -> None:
        self._reader = reader
        self._sink = sink
        self._raw_quote = raw_quote

    def read_value(self, depth: int = 0) -> Reading[None]:
        character = yield from self._next_character()
        if depth > _MAX_DEPTH:
            raise Malformed
        if character == "{":
            yield from self.read_members("{", ":", "}", depth)
        elif character == "[":
            self._sink(self._reader.take(1))
            for index in count():
                if not (yield from self._has_item("]", index)):
                    break
                yield from self.read_value(depth + 1)
            self._sink("]")
        elif not (yield from self._read_string(self._sink)):
            word = yield from self._reader.read_run(_WORD)
            if word not in CONSTANTS and not re.fullmatch(NUMBER, word):
                raise Malformed
            self._sink(CONSTANTS.get(word, word))

    def read_members(self, opener: str, assign: str, closer: str, depth: int = 0) -> Reading[None]:
        if opener:
            yield from self._expect(opener)
        self._sink("{")
        for index in count():
            if not (yield from self._has_item(closer, index)):
                break
            yield from self._next_character()
            key: list[str] = []
            if not (yield from self._read_string(key.append)):
                key = ['"', _escaped((yield from self._reader.read_run(_BARE_KEY)).strip()), '"']
            yield from self._expect(assign)
            self._sink("".join(key) + ": ")
            yield from self.read_value(depth + 1)
        self._sink("}")

    def _has_item(self, closer: str, index: int) -> Reading[bool]:
        if (yield from self._next_character()) == closer:
            self._reader.take(1)
            return False
        if index:
            yield from self._expect(",")
            self._sink(", ")
        return True

    def _next_character(self) -> Reading[str]:
        yield from self._reader.stream_run(SPACE)
        return (yield from self._reader.peek())

    def _expect(self, character: str) -> Reading[None]:
        if (yield from self._next_character()) != character:
            raise Malformed
        self._reader.take(1)

    def _read_string(self, sink: Sink) -> Reading[bool]:
        reader = self._reader
        if self._raw_quote and (yield from reader.skip(self._raw_quote)):
            yield from _read_raw_string(reader, sink, (self._raw_quote,))
            return True
        if (quote := (yield from reader.peek())) not in _STRING_RUN:
            return False
        reader.take(1)
        sink('"')
        while True:
            yield from reader.stream_run(_STRING_RUN[quote], lambda text: sink(_escaped(text)))
            if (yield from reader.peek()) != "\\":
                break
            sink(_escaped((yield from self._read_escape())))
        if not reader.take(1):
            raise Malformed
        sink('"')
        return True

    def _read_escape(self) -> Reading[str]:
        if (letter := (yield from self._reader.peek(1))) in _ESCAPES:
            self._reader.take(2)
            return _ESCAPES[letter]
        if (code := (yield from self._peek_code())) is None:
            return self._reader.take(1)  # as in Python, an unknown escape keeps its backslash
        self._reader.take(2 + _HEX_DIGITS[letter])
        if code in _HIGH_SURROGATES and (yield from self._reader.is_at("\\u")):
            low = yield from self._peek_code()
            if low is not None and low in _LOW_SURROGATES:
                self._reader.take(6)
                return chr(0x10000 + (code - _HIGH_SURROGATES[0]) * 0x400 + low - _LOW_SURROGATES[0])
        return "\ufffd" if code in _HIGH_SURROGATES or code in _LOW_SURROGATES or code > 0x10FFFF else chr(code)

    def _peek_code(self) -> Reading[int | None]:
        digits = ""
        for offset in range(_HEX_DIGITS.get((yield from self._reader.peek(1)), 0)):
            if not re.match("[0-9a-fA-F]", digit := (yield from self._reader.peek(2 + offset))):
                return None
            digits += digit
        return int(digits, 16) if digits else None


class _TagReader:
    def __init__(self, reader: Reader, sink: Sink, syntax: TaggedArguments, schema: Schema) -> None:
        self._reader = reader
        self._sink = sink
        self._syntax = syntax
        self._schema = schema

    def read(self, tails: Sequence[str]) -> Reading[None]:
        self._sink("{")
        for index in count():
            if (yield from self._reader.accept(tails)) is not None:
                break
            yield from self._read_item(", " * bool(index))
        self._sink("}")

    def _read_item(self, separator: str) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        for item in (syntax.string_item, syntax.other_item):
            before, _, after = item.partition("{value}")
            if holes := (yield from reader.accept([before])):
                break
        else:
            raise Malformed
        yield from reader.skip(before[len(before.rstrip()) :])
        self._sink(f'{separator}"{_escaped(holes["key"])}": ')
        closers = (after.rstrip(), after.strip())
        if syntax.string_item == syntax.other_item:
            yield from self._read_value(closers, types_of(property_of(self._schema, holes["key"]), self._schema))
        else:
            yield from self._read_value(closers, frozenset({"string"}) if item == syntax.string_item else None)

    def _read_value(self, closers: tuple[str, ...], types: frozenset[str] | None) -> Reading[None]:
        """A value streams if its type is certain from its start. Otherwise it is read whole, and then typed."""
        reader = self._reader
        if types and "string" in types and types <= {"string", "null"}:
            nulls = (word + closer for word in ("null", "None") for closer in closers if "null" in types)
            for null in nulls:
                if (yield from reader.skip(null)):
                    self._sink("null")
                    return
            yield from _read_raw_string(reader, self._sink, closers)
        elif is_always_container(types):
            yield from _LiteralReader(reader, self._sink).read_value()
            yield from reader.stream_run(SPACE)
            if not (yield from reader.skip(closers[-1])):
                raise Malformed
        else:
            pieces: list[str] = []
            if not (closer := (yield from reader.stream_until(closers, pieces.append))):
                raise Malformed
            reader.take(len(closer))
            self._sink(_typed("".join(pieces), types))


def is_always_container(types: frozenset[str] | None) -> bool:
    return bool(types and types & CONTAINER_TYPES and "string" not in types)


def _read_raw_string(reader: Reader, sink: Sink, closers: tuple[str, ...]) -> Reading[None]:
    sink('"')
    if not (closer := (yield from reader.stream_until(closers, lambda text: sink(_escaped(text))))):
        raise Malformed
    reader.take(len(closer))
    sink('"')


def _typed(text: str, types: frozenset[str] | None) -> str:
    """The JSON of a value that may be a raw string. It is one unless it spells a value of another allowed type."""
    reader, pieces = Reader(), list[str]()
    reader.feed(text.strip(), is_last=True)
    with suppress(Malformed):
        next(_LiteralReader(reader, pieces.append).read_value(), None)
        value = "".join(pieces)
        kind = _TYPE_BY_FIRST_CHARACTER.get(value[0], "number")
        if not reader.unread_chars and kind != "string" and (not types or "string" not in types or kind in types):
            return value
    return f'"{_escaped(text)}"'


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
