"""Parses a model's answer into events as it is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from baton.text.chat.arguments import Malformed, read_arguments
from baton.text.chat.events import Arguments, BlockEnd, CallStart, Event, Reasoning, Text
from baton.text.chat.formats import ReasoningFormat, TaggedArguments, ToolFormat, spell_name
from baton.text.chat.reader import SPACE, Reader, Reading, Sink
from baton.text.json_schema import Schema


@dataclass(frozen=True)
class AnswerLayout:
    """What one request's answers may hold."""

    reasoning: ReasoningFormat
    is_reasoning: bool = False  # the prompt has opened the reasoning
    keeps_markup: bool = False  # the reasoning's events include its markers, and the white space around them
    tool_format: ToolFormat | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of the callable tools, by name


class AnswerParser:
    """White space next to markup is dropped. Text that only resembles a call stays text."""

    def __init__(self, layout: AnswerLayout) -> None:
        self._layout = layout
        self._names = {spell_name(name): name for name in layout.schemas}
        self._reader = Reader()
        self._events: list[Event] = []
        self._held_space: list[str] = []
        self._is_cut = False
        self._reading = self._read_answer()

    @property
    def unread_chars(self) -> int:
        return self._reader.unread_chars + sum(map(len, self._held_space))

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Event]:
        """The events that are now certain. `is_cut` means that the token limit ended the answer."""
        self._is_cut = is_cut
        self._reader.feed(text, is_last=is_last)
        next(self._reading, None)
        events, self._events = self._events, []
        return _merged(events) if len(events) > 1 else events

    def _read_answer(self) -> Reading[None]:
        yield from self._read_reasoning(self._layout.is_reasoning)
        while (yield from self._reader.peek()):
            if not (yield from self._read_calls()):
                yield from self._read_text()

    def _read_reasoning(self, is_open: bool = False) -> Reading[None]:
        reader, markers, keeps_markup = self._reader, self._layout.reasoning, self._layout.keeps_markup
        markup: Sink = self._sink(Reasoning) if keeps_markup else len
        while (yield from reader.accept([markers.opener], sink=markup)) is not None or is_open:
            yield from reader.stream_run(SPACE, markup)
            sink = markup if keeps_markup else self._holding_space(self._sink(Reasoning))
            if not (yield from reader.stream_until((markers.closer,), sink)):
                self._release_space(self._sink(Reasoning))
                return
            self._held_space.clear()
            markup(reader.take(len(markers.closer)))
            self._events.append(BlockEnd())
            yield from reader.stream_run(SPACE, markup)
            if not markers.text_openers:  # only a model with channels reasons twice
                return
            is_open = False

    def _read_text(self) -> Reading[None]:
        reader, markers, tool_format = self._reader, self._layout.reasoning, self._layout.tool_format
        emit = self._sink(Text)
        sink = self._holding_space(emit) if tool_format else emit
        endings = [markers.text_closer] if markers.text_closer else tool_format.triggers if tool_format else []
        yield from reader.accept(markers.text_openers)
        if markers.text_openers and reader.partial_chars:
            reader.take(reader.unread_chars)
        while ending := (yield from reader.stream_until(tuple(endings), sink)):
            if ending == markers.text_closer:
                reader.take(len(ending))
                self._held_space.clear()
                yield from self._read_reasoning()
                return
            if (yield from self._read_calls()):
                return
            sink(reader.take(1))
        self._release_space(emit)

    def _read_calls(self) -> Reading[bool]:
        """False if no call begins here."""
        reader, tool_format = self._reader, self._layout.tool_format
        if tool_format is None:
            return False
        if (head := (yield from reader.accept(tool_format.starts, self._names))) is None:
            if not (self._is_cut and reader.partial_chars):
                return False
            rest = reader.take(reader.unread_chars)  # the answer was cut off in what may be a call's head
            if not any(rest.lstrip().startswith(trigger) for trigger in tool_format.triggers):
                self._release_space(self._sink(Text))
                self._sink(Text)(rest)
            return True
        self._held_space.clear()
        while head is not None:
            self._events.append(CallStart(name := self._names[head["name"]]))
            try:
                schema, syntax = self._layout.schemas[name], tool_format.arguments
                yield from read_arguments(reader, self._sink(Arguments), syntax, schema, tool_format.tails)
            except Malformed:
                if self._is_cut:
                    reader.take(reader.unread_chars)
                return True
            self._events.append(BlockEnd())
            if not isinstance(tool_format.arguments, TaggedArguments):
                yield from self._accept_after_call(tool_format.tails)
            head = yield from self._accept_after_call(tool_format.continuations)
        yield from self._accept_after_call([tool_format.closer])
        yield from reader.stream_run(SPACE)
        return True

    def _accept_after_call(self, spellings: Sequence[str]) -> Reading[dict[str, str] | None]:
        """Markup that the answer ends within is dropped, so that none leaks into the text."""
        holes = yield from self._reader.accept(spellings, self._names)
        self._reader.take(self._reader.partial_chars)
        return holes

    def _sink(self, kind: type[Text | Reasoning | Arguments]) -> Sink:
        return lambda text: self._events.append(kind(text)) if text else None

    def _holding_space(self, sink: Sink) -> Sink:
        """Holds back the white space at the end of a text, since markup may follow it."""

        def push(text: str) -> None:
            if stripped := text.rstrip():
                self._release_space(sink)
                sink(stripped)
            if len(stripped) < len(text):
                self._held_space.append(text[len(stripped) :])

        return push

    def _release_space(self, sink: Sink) -> None:
        sink("".join(self._held_space))
        self._held_space.clear()


def _merged(events: list[Event]) -> list[Event]:
    merged: list[Event] = []
    for kind, group in groupby(events, type):
        if kind in (Text, Reasoning, Arguments):
            merged.append(kind("".join(event.text for event in group)))  # type: ignore[union-attr]
        else:
            merged += group
    return merged
