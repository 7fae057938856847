"""The grammar of a call's arguments in each syntax. llguidance reads schemas only for JSON."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

from baton.text.chat.arguments import CONSTANTS, NUMBER, brackets_of, is_always_container
from baton.text.chat.formats import ArgumentSyntax, BareKeyArguments, JsonArguments, KeywordArguments, TaggedArguments
from baton.text.chat.markup_grammar import GAP, MarkupGrammar
from baton.text.grammar import ANY_TEXT, Lark, choice_expression, json_expression, regex_expression
from baton.text.json_schema import Schema, Unenforceable, enforceable, properties_of, resolve, type_of_value, types_of

Item = Callable[[str | None, Any], str]  # the expression for a key and its value's schema; None is any key

_SPACE = r"/[ \t\n]{0,64}/"
_QUOTED = r"""/"([^"\\]|\\(.|\n))*"/ | /'([^'\\]|\\(.|\n))*'/"""
_BARE_KEY = r"""/[^\s:=,{}()<>"'][^:=,{}()<>"'\n]{0,255}/"""
_TAG_KEY = r"""/[^\s<>"][^<>"\n]{0,255}/"""
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_NOT_IN_OUTLINES = ("allOf", "patternProperties", "minProperties", "maxProperties")
_MAX_REPEATS = 1024


class ArgumentGrammar:
    def __init__(self, lark: Lark, syntax: ArgumentSyntax) -> None:
        self._lark = lark
        self._syntax = syntax
        self._markup = MarkupGrammar(lark)
        self._root: Schema = {}
        self._rule_by_schema: dict[str, str] = {}

    def well_formed(self, schema: Schema) -> str:
        """Any arguments that the parser can read, in any order."""
        syntax = self._syntax
        if not isinstance(syntax, TaggedArguments):
            return self._any_members(*brackets_of(syntax))
        if syntax.string_item != syntax.other_item:
            items = [self._tagged_string(_TAG_KEY, {}), self._tagged_other(_TAG_KEY, self._any_value)]
        elif keys := [
            key for key, each in properties_of(schema).items() if is_always_container(types_of(each, schema))
        ]:
            listed = choice_expression(keys)
            items = [self._tagged_string(f"({_TAG_KEY} & ~{listed})", {}), self._tagged_other(listed, self._any_value)]
        else:
            items = [self._tagged_string(_TAG_KEY, {})]
        return self._lark.rule(f"({' | '.join(items)})*")

    def fitting(self, schema: Schema, is_strict: bool) -> str:
        """Arguments that fit the schema, in the order of its properties."""
        self._lark.check_time()
        self._root, self._rule_by_schema = enforceable(schema, is_strict=is_strict), {}
        match self._syntax:
            case JsonArguments():
                return self._lark.rule(f"{self._markup.sequence([GAP])} {self._json(self._root)}")
            case KeywordArguments():
                return self._lark.rule(f'{self._members(self._root, self._keyword, json.dumps(", "))} ")"')
            case BareKeyArguments():
                return self._bare_value(self._root | {"type": "object"})
            case TaggedArguments():
                return self._members(self._root, self._tagged_item, "")

    # Any well-formed value

    @cached_property
    def _any_value(self) -> str:
        name = self.__dict__["_any_value"] = self._lark.new_rule_name()  # the rules below refer back to it
        scalar = self._lark.terminal(f"{_QUOTED} | /{NUMBER}/ | {choice_expression(CONSTANTS)}")
        items = f"({name} ({self._punctuation(',')} {name})*)?"
        options = [scalar, f"{self._opener('[')} {items} {self._closer(']')}", self._any_members("{", ":", "}")]
        if isinstance(self._syntax, BareKeyArguments):
            options.append(self._bare_string({}))
        self._lark.define(name, " | ".join(options))
        return name

    def _any_members(self, opener: str, assign: str, closer: str) -> str:
        has_bare_keys = assign == "=" or isinstance(self._syntax, BareKeyArguments)
        key = self._lark.terminal(f"{_BARE_KEY} | {_QUOTED}" if has_bare_keys else _QUOTED)
        member = f"{key} {self._punctuation(assign)} {self._any_value}"
        members = f"({member} ({self._punctuation(',')} {member})*)?"
        return self._lark.rule(f"{self._opener(opener)} {members} {self._closer(closer)}")

    def _opener(self, bracket: str) -> str:
        return self._lark.terminal(f'{GAP} "{bracket}" {_SPACE}' if bracket else _SPACE)

    def _closer(self, bracket: str) -> str:
        return self._lark.terminal(f'{_SPACE} "{bracket}"')

    def _punctuation(self, mark: str) -> str:
        return self._lark.terminal(f'{_SPACE} "{mark}" {_SPACE}')

    # A schema's outline

    def _members(self, schema: Schema, item: Item, comma: str, order: Callable[[Any], Iterable[str]] = list) -> str:
        schema = resolve(schema, self._root)
        _refuse(schema, _NOT_IN_OUTLINES)
        if schema.get("anyOf") or schema.get("oneOf"):
            _refuse(schema, ["properties"])
            return self._lark.rule(
                " | ".join(self._members(each, item, comma, order) for each in self._options(schema))
            )
        required = dict.fromkeys(key for key in _listed(schema, "required") if isinstance(key, str))
        others = schema.get("additionalProperties", True)
        properties = dict(schema["properties"]) if isinstance(schema.get("properties"), dict) else {}
        properties |= {key: others for key in required if key not in properties}
        if not properties and others is not False:
            member = self._lark.rule(item(None, others))
            return self._lark.rule(f"({member} ({comma} {member})*)?")
        # `later` is the members from a key on, after an earlier one. `first` is the same when none came before.
        first = later = self._lark.rule('""')
        for key in reversed([key for key in order(properties) if properties[key] is not False]):
            member = self._lark.rule(item(key, properties[key]))
            first = self._lark.rule(f"{member} {later}" + ("" if key in required else f" | {first}"))
            later = self._lark.rule(f"({comma} {member}){'' if key in required else '?'} {later}")
        return first

    def _options(self, schema: Any, depth: int = 0) -> Iterator[Schema]:
        """The schema as alternatives, each of which has at most one type."""
        schema = resolve(schema, self._root)
        self._lark.check_time()
        if depth > 16:
            raise Unenforceable("anyOf is nested too deeply to be enforced in this model's format")
        rest = {keyword: value for keyword, value in schema.items() if keyword not in ("anyOf", "oneOf")}
        if options := _listed(schema, "anyOf") or _listed(schema, "oneOf"):
            for option in options:
                if option is not False and resolve(option, self._root).get("allOf") != [False]:
                    yield from self._options(rest | resolve(option, self._root), depth + 1)
        elif values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
            for kind in dict.fromkeys(map(type_of_value, values)):
                yield {"type": kind, "enum": [value for value in values if type_of_value(value) == kind]}
        else:
            for named in _listed(schema, "type") or [schema.get("type")]:
                if not isinstance(named, str | None):
                    raise Unenforceable("type must be a name or a list of names")
                yield schema | {"type": named}

    def _json(self, schema: Any) -> str:
        outline = {keyword: value for keyword, value in resolve(schema, self._root).items() if value is not None}
        return self._lark.rule(json_expression(schema if schema is self._root else outline, self._root))

    def _python_value(self, option: Schema) -> str:
        """JSON, or Python's spelling where a template uses that."""
        if option["type"] is None:
            return self._any_value if option.keys() <= {"type"} else self._json(option)
        if option["type"] in _PYTHON_CONSTANTS and option.get("enum") not in ([True], [False]):
            return f"({self._json(option)} | {_PYTHON_CONSTANTS[option['type']]})"
        return self._json(option)

    def _keyword(self, key: str | None, schema: Any) -> str:
        values = [self._python_value(option) for option in self._options(schema)]
        if any(option == {"type": "string"} for option in self._options(schema)):
            values.append(self._lark.terminal(_QUOTED))
        return f'{_key(key, _BARE_KEY)} "=" ({" | ".join(values)})'

    def _tagged_item(self, key: str | None, schema: Any) -> str:
        items, name = [], _key(key, _TAG_KEY)
        for option in self._options(schema):
            if option["type"] in ("string", None):
                _refuse(option, ["allOf"])
                items.append(self._tagged_string(name, option))
            if option["type"] != "string":
                items.append(self._tagged_other(name, self._python_value(option)))
        return " | ".join(items)

    def _tagged_string(self, key: str, schema: Schema) -> str:
        assert isinstance(self._syntax, TaggedArguments)
        before, after = self._around_value(self._syntax.string_item, key)
        closer = self._syntax.string_item.partition("{value}")[2].strip()
        pattern = _string_pattern(schema)
        if pattern == _string_pattern({}):  # then the text can take in the white space before the tag, or leave it out
            after = self._markup.exact(closer)
        return self._markup.sequence([*before, self._markup.raw_text(pattern, closer), *after])

    def _tagged_other(self, key: str, value: str) -> str:
        assert isinstance(self._syntax, TaggedArguments)
        before, after = self._around_value(self._syntax.other_item, key)
        return f"{self._markup.sequence(before)} {value} {self._markup.sequence(after)}"

    def _around_value(self, item: str, key: str) -> tuple[list[str | int], list[str | int]]:
        before, _, after = item.partition("{value}")
        atoms = self._markup.atoms(f" {before}", key=key) + self._markup.exact(before[len(before.rstrip()) :])
        return atoms, self._markup.exact(after.rstrip())

    def _bare_value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._rule_by_schema:
            name = self._rule_by_schema[key] = self._lark.new_rule_name()  # first, since a schema may refer to itself
            self._lark.define(name, " | ".join(map(self._bare_option, self._options(schema))))
        return self._rule_by_schema[key]

    def _bare_option(self, option: Schema) -> str:
        if option["type"] == "string":
            return self._bare_string(option)
        if option["type"] == "object" and "enum" not in option:

            def member(key: str | None, schema: Any) -> str:
                return f'{_key(key, _BARE_KEY)} ":" {self._bare_value(schema)}'

            return f'"{{" {self._members(option, member, json.dumps(","), sorted)} "}}"'  # the template sorts the keys
        if option["type"] != "array" or "enum" in option:
            return self._python_value(option)
        if fixed := _listed(option, "prefixItems") or _listed(option, "items"):
            return '"[" ' + ' "," '.join(map(self._bare_value, fixed)) + ' "]"'
        item, (least, most) = self._bare_value(option.get("items")), _bounds(option, "minItems", "maxItems")
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else min(most, _MAX_REPEATS) - 1}}}'
        items = "" if most == 0 else f"({item} {'' if most == 1 else more}){'' if least else '?'}"
        return f'"[" {items} "]"'

    def _bare_string(self, schema: Schema) -> str:
        assert isinstance(self._syntax, BareKeyArguments)
        quote = self._markup.exact(self._syntax.quote)
        return self._markup.sequence(
            [*quote, self._markup.raw_text(_string_pattern(schema), self._syntax.quote), *quote]
        )


def _key(key: str | None, any_key: str) -> str:
    return any_key if key is None else json.dumps(key, ensure_ascii=False)


def _string_pattern(schema: Schema) -> str:
    if schema.get("type") == "string" and "enum" in schema:
        return choice_expression(schema["enum"])
    least, most = _bounds(schema, "minLength", "maxLength")
    patterns = [f"/(.|\\n){{{least},{'' if most is None else most}}}/" if least or most is not None else ANY_TEXT]
    if isinstance(pattern := schema.get("pattern"), str):
        patterns.append(_searching(pattern))
    return f"({' & '.join(patterns)})"


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored."""
    outline = re.sub(r"\\.|\[[^]]*\]", "", pattern[:4096])
    depths = accumulate((each == "(") - (each == ")") for each in outline)
    if ("^" in outline or "$" in outline) and ("|", 0) in zip(outline, depths, strict=True):
        raise Unenforceable("pattern has anchors in its alternatives; write it as ^(a|b)$ for this model's format")
    is_anchored_at_end = re.search(r"(?<!\\)\$$", pattern)
    core = regex_expression(pattern.removeprefix("^")[: -1 if is_anchored_at_end else None])
    return f"({'' if pattern.startswith('^') else ANY_TEXT} {core} {'' if is_anchored_at_end else ANY_TEXT})"


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None]:
    least, most = (schema[keyword] if type(schema.get(keyword)) is int else None for keyword in (lower, upper))
    return least or 0, most


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema.get(keyword), list) else []


def _refuse(schema: Schema, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if schema.get(keyword):
            raise Unenforceable(f"{keyword} cannot be enforced there in this model's format of tool calls")
