"""Reads a text that arrives in pieces.

Each method is a generator that yields when it needs more text, so a parser is written as straight-line code and its
result cannot depend on how the text was cut. Only a bounded lookahead is read twice, so parsing takes linear time.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from baton.limits import MAX_NAME_CHARS
from baton.text.chat.formats import HOLE
from baton.text.stream import start_of_partial

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Holes = dict[str, str]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
_MAX_GAP_CHARS = 32  # of white space within markup
_HOLE_CHARACTER = {"{id}": re.compile(r"[\w-]"), "{key}": re.compile(r'[^<>"\n]')}


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_last = False
        self.partial_chars = 0  # how far the latest `accept` had matched, if the text ended before it could tell

    @property
    def unread_chars(self) -> int:
        return len(self._text) - self._position

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text, self._position, self._is_last = self._text[self._position :] + text, 0, is_last

    def take(self, chars: int) -> str:
        taken = self._text[self._position : self._position + chars]
        self._position += len(taken)
        return taken

    def peek(self, offset: int = 0) -> Reading[str]:
        """One character, or none at the end of the text."""
        while offset >= self.unread_chars:
            if self._is_last:
                return ""
            yield
        return self._text[self._position + offset]

    def is_at(self, text: str) -> Reading[bool]:
        for offset, character in enumerate(text):
            if (yield from self.peek(offset)) != character:
                return False
        return True

    def skip(self, text: str) -> Reading[bool]:
        """Takes exactly this text, if it comes next."""
        if found := (yield from self.is_at(text)):
            self.take(len(text))
        return found

    def stream_run(self, run: re.Pattern[str], sink: Sink = len) -> Reading[None]:
        """Passes on the longest run of the pattern, which must be a repeated character class."""
        while (yield from self.peek()):
            match = run.match(self._text, self._position)
            assert match is not None
            sink(self.take(len(match[0])))
            if self.unread_chars:
                return

    def read_run(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream_run(run, pieces.append)
        return "".join(pieces)

    def stream_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes on the text before the first of the markers, which is left unread. None if the text has none."""
        while True:
            match = _any_of(markers).search(self._text, self._position)
            end = match.start() if match else len(self._text)
            if not self._is_last:  # a longer marker may be under way, and begin before this one
                partial = min((start_of_partial(self._text, marker) for marker in markers), default=end)
                match, end = (None, max(partial, self._position)) if partial < end else (match, end)
            sink(self.take(end - self._position))
            if match or self._is_last:
                return match[0] if match else None
            yield

    def accept(self, spellings: Iterable[str], names: Collection[str] = (), sink: Sink = len) -> Reading[Holes | None]:
        """Takes the first of these markups that comes next, and returns what was in its holes."""
        self.partial_chars = 0
        for markup in spellings:
            holes: Holes = {}
            if (length := (yield from self._match(markup, names, holes))) is not None:
                sink(self.take(length))
                self.partial_chars = 0
                return holes
        return None

    def _match(self, markup: str, names: Collection[str], holes: Holes) -> Reading[int | None]:
        offset, may_skip_space = 0, True
        for step in _steps(markup):
            if step.isspace():
                may_skip_space = True
                continue
            gap_end = offset + _MAX_GAP_CHARS * may_skip_space
            while offset < gap_end and (yield from self.peek(offset)).isspace():
                offset += 1
            if step == "{name}":
                found = yield from self._name_at(offset, list(names))
            elif step in _HOLE_CHARACTER:
                found = yield from self._word_at(offset, _HOLE_CHARACTER[step])
            else:
                found = step if (yield from self._peek_in_markup(offset)) == step else ""
            if not found:
                return None
            if len(step) > 1:
                holes[step[1:-1]] = found
            offset, may_skip_space = offset + len(found), step in "{[>"
        return offset

    def _peek_in_markup(self, offset: int) -> Reading[str]:
        if not (character := (yield from self.peek(offset))):
            self.partial_chars = offset
        return character

    def _word_at(self, offset: int, allowed: re.Pattern[str]) -> Reading[str]:
        word = ""
        while len(word) < MAX_NAME_CHARS:
            if not allowed.match(character := (yield from self._peek_in_markup(offset + len(word)))):
                break
            word += character
        return word

    def _name_at(self, offset: int, names: Sequence[str]) -> Reading[str]:
        """The longest of the names that stands here as a whole word."""
        found, length = "", 0
        while names:
            character = yield from self._peek_in_markup(offset + length)
            if not _HOLE_CHARACTER["{id}"].match(character):
                found = next((name for name in names if len(name) == length), found)
            names = [name for name in names if character and name[length : length + 1] == character]
            length += 1
        return found


@lru_cache(1024)
def _steps(markup: str) -> tuple[str, ...]:
    """Its holes and its other characters."""
    return tuple(step for part in HOLE.split(markup) for step in ([part] if HOLE.fullmatch(part) else part))


@lru_cache(1024)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
