"""The grammar of a chat's answer, made from the same descriptions as its parser."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from baton.text.chat.argument_grammar import ArgumentGrammar
from baton.text.chat.formats import ReasoningFormat, ToolFormat, spell_name, trigger_of
from baton.text.chat.markup_grammar import GAP, MarkupGrammar
from baton.text.chat.parser import AnswerLayout
from baton.text.grammar import Lark, choice_expression
from baton.text.json_schema import Unenforceable


class AnswerRules(NamedTuple):
    """What a request demands of its answers, beyond their format."""

    may_reason: bool = False
    content: Callable[[Lark], str] | None = None  # the grammar of the text, if it has one
    requires_call: bool = False
    allows_parallel: bool = True
    # The tools whose arguments must fit their schemas, each with whether a keyword that cannot be enforced is an error.
    enforced: Mapping[str, bool] = {}


def answer_expression(lark: Lark, layout: AnswerLayout, rules: AnswerRules) -> str:
    """Free text stays free. Once a call has begun, it has a tool's name and follows its format."""
    return _AnswerGrammar(lark, layout, rules).expression()


class _AnswerGrammar:
    def __init__(self, lark: Lark, layout: AnswerLayout, rules: AnswerRules) -> None:
        self._lark = lark
        self._layout = layout
        self._rules = rules
        self._markup = MarkupGrammar(lark)
        self._is_text_free = rules.content is None and not rules.requires_call

    def expression(self) -> str:
        markers, tool_format = self._layout.reasoning, self._layout.tool_format
        options = [self._calls(tool_format)] if tool_format else []
        if not self._rules.requires_call:
            options.append(self._text(markers, options[0] if options else None))
        answer = self._lark.rule(" | ".join(options))
        if not (self._layout.is_reasoning or self._rules.may_reason):
            return answer
        opener = [] if self._layout.is_reasoning else self._markup.atoms(f" {markers.opener}")
        triggers = tool_format.triggers if tool_format else []  # a call within the reasoning would not be read
        reasoning = self._markup.text_until(markers.closer, after=opener, other_endings=triggers)
        closed = f"{reasoning} {self._markup.sequence([GAP])} {answer}"
        options = [closed] if self._layout.is_reasoning else [closed, answer]
        if self._is_text_free:  # the model may stop without closing its reasoning, as it may with no grammar
            options.append(f"{self._markup.sequence(opener)} {self._markup.free_text([markers.closer, *triggers])}")
        return " | ".join(options)

    def _text(self, markers: ReasoningFormat, calls: str | None) -> str:
        tool_format, markup = self._layout.tool_format, self._markup
        if self._rules.content:
            text = self._rules.content(self._lark)
        elif markers.text_closer:
            ended, last = markup.text_until(markers.text_closer), markup.free_text([markers.text_closer])
            ending = f"({last} | {ended} {calls})" if calls else last
            text = f"({ended} {self._any_of(markers.text_openers)})* {ending}"
        else:
            text = markup.free_text(tool_format.triggers if tool_format else [])
        return f"{self._any_of(markers.text_openers)} {text}"

    def _calls(self, tool_format: ToolFormat) -> str:
        groups = self._names_by_arguments(tool_format)
        tail = self._any_of(tool_format.tails)

        def call(heads: Iterable[str], head_expression: Callable[[str, str], str]) -> str:
            options = (f"{head_expression(head, names)} {rule}" for head in heads for rule, names in groups.items())
            return f"{self._lark.rule(' | '.join(options))} {tail}"

        def head(markup: str, names: str) -> str:
            return self._markup.sequence(self._markup.atoms(f" {markup}", name=names))

        calls = call(tool_format.starts, lambda start, names: self._start(tool_format, start, names))
        if self._rules.allows_parallel and tool_format.continuations:
            calls += f" ({call(tool_format.continuations, head)})*"
        return self._lark.rule(f"{calls} {self._any_of([tool_format.closer])}?" if tool_format.closer else calls)

    def _start(self, tool_format: ToolFormat, start: str, names: str) -> str:
        """The first call's head, and the free text before it."""
        markup, trigger, start = self._markup, trigger_of(start), start.strip()
        if trigger is None and self._rules.content:  # it must be lexed as the JSON that competes with it is
            return " ".join(markup.sequence(markup.atoms(piece, name=names)) for piece in _json_lexemes(start))
        if not self._is_text_free or self._layout.reasoning.text_openers:
            return markup.sequence(markup.atoms(f" {start}", name=names))
        if trigger is None:  # a whole head at the beginning makes it a call
            return markup.sequence(markup.atoms(f" {start}", name=names), is_lazy=True)
        text = markup.text_until(trigger, other_endings=tool_format.triggers)
        return f"{text} {markup.sequence(markup.atoms(start.removeprefix(trigger), name=names))}"

    def _names_by_arguments(self, tool_format: ToolFormat) -> dict[str, str]:
        """A pattern of the tools' names for each rule of arguments. Tools that share a rule share a head."""
        grammar, names = ArgumentGrammar(self._lark, tool_format.arguments), dict[str, list[str]]()
        for name, schema in self._layout.schemas.items():
            try:
                is_strict = self._rules.enforced.get(name)
                rule = grammar.well_formed(schema) if is_strict is None else grammar.fitting(schema, is_strict)
            except Unenforceable as error:
                if is_strict:
                    raise Unenforceable(f"{error}, in the tool {name!r}") from None
                rule = grammar.well_formed(schema)
            names.setdefault(rule, []).append(spell_name(name))
        return {rule: choice_expression(each) for rule, each in names.items()}

    def _any_of(self, spellings: Iterable[str]) -> str:
        options = [self._markup.sequence(self._markup.atoms(f" {each}")) for each in spellings if each.strip()]
        return self._lark.rule(" | ".join(options)) if options else ""


def _json_lexemes(head: str) -> list[str]:
    return re.findall(r'"[^"]*"|\{name\}|\S ?', head)
