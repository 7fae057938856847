"""Rewrites a launch line, with its config file and SGLang's flags, as Baton's own flags."""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from baton.cli import sglang_flags
from baton.cli.sglang_flags import FlagTable
from baton.errors import SetupError

Actions = Mapping[str, argparse.Action]

PLACEHOLDER = "--no-effect"  # a switch that keeps the words after a dropped flag apart from an earlier list
_ROUTER_PREFIX = "--router-"  # of the router's flags in `sglang_router.launch_server`
_DRAFT_MODEL_FLAGS = {"--speculative-draft-model-path", "--speculative-draft-model"}


class GivenFlag(NamedTuple):
    name: str  # empty for the words before the first flag
    values: Sequence[str] = ()  # all words up to the next flag, so the last may be positional arguments
    is_joined: bool = False  # the first was written as `--flag=value`
    place: str = ""  # its file and line, if it is not from the command line

    def error(self, message: str) -> SetupError:
        return SetupError(f"{self.place}: {message}" if self.place else message)

    def words(self) -> list[str]:
        if self.place:  # a value may start with a dash
            return [f"{self.name}={value}" for value in self.values] or [self.name]
        if self.is_joined:
            return [f"{self.name}={self.values[0]}", *self.values[1:]]
        return [self.name, *self.values] if self.name else [*self.values]


def split_flags(words: Sequence[str]) -> list[GivenFlag]:
    flags = [GivenFlag("")]
    for word in words:
        if word.startswith("--") and flags[-1].name != "--":
            name, equals, value = word.partition("=")
            flags.append(GivenFlag(name, [value] if equals else [], bool(equals)))
        else:
            flags[-1] = flags[-1]._replace(values=[*flags[-1].values, word])
    return flags


def nearest_name(name: str, actions: Actions) -> str | None:
    shown = [each for each, action in actions.items() if action.help != argparse.SUPPRESS]
    return next(iter(get_close_matches(name, shown, 1)), None)


class Translator:
    def __init__(self, actions: Actions, table: FlagTable) -> None:
        self.notes: list[str] = []  # a log line for each flag that has no effect
        self._actions = actions
        self._table = table

    def knows(self, name: str) -> bool:
        if name.startswith(_ROUTER_PREFIX):
            name = "--" + name.removeprefix(_ROUTER_PREFIX)
        return name in self._actions or any(_entries(self._table, name))

    def translate(self, flags: Sequence[GivenFlag]) -> list[GivenFlag]:
        is_eagle = any(flag.name.startswith("--speculative-algo") and "EAGLE" in flag.values for flag in flags)
        if is_eagle and any(flag.name in _DRAFT_MODEL_FLAGS for flag in flags):
            raise SetupError(
                "--speculative-algorithm EAGLE is not supported with a separate head; pass STANDALONE with a small "
                "model of the same family, or leave out the draft model to use the checkpoint's own head"
            )
        return [each for flag in flags for each in self._translate(flag, self._table)]

    def _translate(self, flag: GivenFlag, table: FlagTable) -> Iterator[GivenFlag]:
        if flag.name.startswith(_ROUTER_PREFIX) and "--policy" in self._actions and self.knows(flag.name):
            own_name = "--" + flag.name.removeprefix(_ROUTER_PREFIX)
            yield from self._translate(flag._replace(name=own_name), sglang_flags.WITHOUT_WORKERS | table)
            return
        for kind, entry, text in _entries(table, flag.name):
            _, takes_values, pattern = entry.partition("=")
            count = len(flag.values) if pattern == "..." else int(bool(takes_values))
            values, rest = flag.values[:count], flag.values[count:]
            if pattern not in ("", "...") and not (values and re.fullmatch(pattern, values[0], re.DOTALL)):
                continue
            if len(values) < count or (not count and rest and (flag.is_joined or flag.place)):
                raise flag.error(f"{flag.name} takes {'a' if count else 'no'} value")
            # Other values are not shown, since they may be secrets.
            shown = f"{flag.name} {values[0]}" if pattern not in ("", "...") and values[0].isprintable() else flag.name
            if kind == "refused":
                raise flag.error(f"{shown} is not supported; {text}")
            if kind == "ignored":
                self.notes.append(f"{shown} has no effect: {text}")
            elif text:
                name, _, value = text.partition("=")
                renamed = GivenFlag(name, [value] if value else values, bool(value), flag.place)
                yield from [renamed] if name == flag.name else self._translate(renamed, table)
            if rest:
                yield GivenFlag(PLACEHOLDER, rest)
            return
        yield flag


def _entries(table: FlagTable, name: str) -> Iterator[tuple[str, str, str]]:
    """The kind of each entry for this flag, the entry, and its new words, alternative or reason."""
    for kind, entries_by_text in (
        ("renamed", ((text, entry) for entry, text in table.renamed.items())),
        ("refused", table.refused.items()),
        ("ignored", table.ignored.items()),
    ):
        for text, entries in entries_by_text:
            yield from ((kind, entry, text) for entry in entries.split() if entry.partition("=")[0] == name)
