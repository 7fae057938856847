"""Descriptions of how models write tool calls and reasoning. The parser and the grammar are both made from these.

A description is the model's own markup with holes: `{name}`, `{id}`, `{key}` and `{value}`. White space in markup is
optional, except around a `{value}`.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

HOLE = re.compile(r"(\{(?:name|id|key|value)\})")
_TRIGGER = re.compile(r"<[^<>{]*>|\[[A-Z_]+\]|[^{\[][^{]{2,}")


@dataclass(frozen=True)
class JsonArguments:
    """`{"city": "Oslo"}`"""


@dataclass(frozen=True)
class KeywordArguments:
    """`city='Oslo')`, as in Python. The opening bracket ends the call's head."""


@dataclass(frozen=True)
class BareKeyArguments:
    """`{city:QUOTE Oslo QUOTE}`. The quote is a control token, so strings have no escapes."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Markup around each value. Strings are raw text, and other values are JSON.

    If one markup serves both, the tool's schema tells which a value is.
    """

    string_item: str
    other_item: str


ArgumentSyntax = JsonArguments | KeywordArguments | BareKeyArguments | TaggedArguments


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `start ARGUMENTS tail`, then `continuation ARGUMENTS tail` for each further one, then `closer`.

    A tuple lists the spellings that models use. Baton writes the first.
    """

    starts: tuple[str, ...]
    continuations: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    closer: str = ""
    arguments: ArgumentSyntax = JsonArguments()
    call_id: str | None = None  # the only form of id that the model's template takes, with {name}, {index} or {hash}

    @property
    def markup(self) -> list[str]:
        return [*self.starts, *self.continuations, *self.tails, self.closer, *vars(self.arguments).values()]

    @property
    def triggers(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(trigger_of, self.starts))))

    def without(self, stop_tokens: Iterable[str]) -> "ToolFormat":
        """A stop token ends the answer, and is no part of its text."""
        tails, closer = self.tails, self.closer
        for token in stop_tokens:
            tails, closer = tuple(tail.partition(token)[0] for tail in tails), closer.partition(token)[0]
        return replace(self, tails=tails, closer=closer)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]], trust: Callable[[str], str] = str) -> str:
        """`trust` lets the markup, but not the names and values in it, make control tokens."""
        pieces = []
        for index, (name, arguments) in enumerate(calls):
            head = (self.continuations or self.starts)[0] if index else self.starts[0]
            pieces.append(fill(trust(head), name=spell_name(name), id=str(index)))
            pieces += [_write_arguments(arguments, self.arguments, trust), fill(trust(self.tails[0]), id=str(index))]
        return "".join(pieces) + trust(self.closer)


@dataclass(frozen=True)
class ReasoningFormat:
    """An answer may begin with `opener REASONING closer`."""

    opener: str
    closer: str
    starts_open: bool = False  # the model reasons even if it writes no opener
    # A model with channels marks its text too, and may go back to reasoning after `text_closer`.
    text_openers: tuple[str, ...] = ()
    text_closer: str = ""

    @property
    def markup(self) -> list[str]:
        return [self.opener, self.closer, *self.text_openers, self.text_closer]


def trigger_of(start: str) -> str | None:
    """The marker that begins a call anywhere in a text. A start with none counts only at the answer's beginning."""
    match = _TRIGGER.match(start.strip())
    return match[0].rstrip() if match else None


def spell_name(name: str) -> str:
    return _dumps(name)[1:-1]


def fill(markup: str, **values: str) -> str:
    return HOLE.sub(lambda hole: values[hole[0][1:-1]], markup)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_arguments(arguments: dict[str, Any], syntax: ArgumentSyntax, trust: Callable[[str], str]) -> str:
    match syntax:
        case JsonArguments():
            return _dumps(arguments)
        case KeywordArguments():
            spelled = (str(each) if each is None or type(each) is bool else _dumps(each) for each in arguments.values())
            return f"{', '.join(map('{}={}'.format, arguments, spelled))})"
        case BareKeyArguments(quote):
            return _write_with_bare_keys(arguments, trust(quote))
        case TaggedArguments(string_item, other_item):
            string_item, other_item = trust(string_item), trust(other_item)
            return "".join(
                fill(string_item, key=key, value=value)
                if isinstance(value, str)
                else fill(other_item, key=key, value=_dumps(value))
                for key, value in arguments.items()
            )


def _write_with_bare_keys(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_write_with_bare_keys(value[key], quote)}' for key in sorted(value))}}}"
    if isinstance(value, list):
        return f"[{','.join(_write_with_bare_keys(item, quote) for item in value)}]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else _dumps(value)
