"""Rewrites JSON Schemas as pydantic, zod and MCP servers write them into the subset that llguidance enforces.

A rewritten schema may allow fewer values than the original, but never more, except that `uniqueItems` is not enforced.
"""

import re
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any
from urllib.parse import unquote

from baton.text.regex_texts import finite_matches

Schema = dict[str, Any]

_SUBSCHEMAS = ("items", "additionalItems", "additionalProperties", "prefixItems", "allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties")
_CONSTRAINTS = {
    *("type", "enum", "const", "required", "pattern", "format", "multipleOf", "x-guidance"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
# Each with the values at which it restricts nothing.
_UNENFORCEABLE: dict[str, tuple[Any, ...]] = {
    "not": (False,),
    "contains": (),
    "$dynamicRef": (),
    "$recursiveRef": (),
    **dict.fromkeys(("then", "else", "unevaluatedProperties", "unevaluatedItems"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# pydantic's own formats. An unknown format restricts nothing.
_PATTERN_BY_FORMAT = {
    "base64": "^([A-Za-z0-9+/]{4})*$",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
# llguidance's dates allow February 29 in any year.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = "(0[13578]|1[02])-31|(0[13-9]|1[0-2])-(29|30)|(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])"
_DATE = f"^([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_PATTERN_BY_FORMAT |= {"date": f"{_DATE}$", "date-time": f"{_DATE}T"}
_LARGEST_BOUND = 2**53 - 1  # llguidance reads bounds as floats
_LOOKAROUND = re.compile(r"(?<!\\)(\(\?<?[=!]|\\[bB1-9])")
_LEADING_NEGATIVE_LOOKAHEADS = re.compile(r"\^(\(\?![^()]*\))+")
_MAX_REFERENCE_DEPTH = 16
_MAX_TYPE_STEPS = 256
_MAX_REWRITTEN_SIZE = 2**18  # nodes, and characters of keys that are written out
_LONGEST = 2**31 - 1
_REWRITTEN_REFERENCE = object()  # a key that no caller's schema can have


class Unenforceable(Exception):
    """Names a keyword that no grammar here can enforce, and its place in the schema."""

    @classmethod
    def at(cls, keyword: str, place: str, reason: str = "cannot be enforced") -> "Unenforceable":
        return cls(f"{keyword} at {place[:200]} {reason}")


def enforceable(schema: Any, root: Any = None, *, is_strict: bool = True) -> Schema:
    """Makes `schema`, a part of `root`, self-contained. Unless strict, what cannot be enforced is dropped."""
    rewriter = _Rewriter(schema if root is None else root, is_strict)
    rewritten = rewriter.rewrite(schema, "#")
    definitions = dict(rewriter.definitions())
    rewritten = rewritten if isinstance(rewritten, dict) else {"allOf": [rewritten]}
    return rewritten | {"$defs": definitions} if definitions else rewritten


def resolve(schema: Any, root: Any) -> Schema:
    """Follows `$ref` and a lone `allOf`. What is no schema allows anything."""
    for _ in range(_MAX_REFERENCE_DEPTH):
        if not isinstance(schema, dict):
            break
        if isinstance(reference := schema.get("$ref"), str):
            keyword, target = "$ref", _target(reference, root)
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            keyword, target = "allOf", parts[0]
        else:
            return schema
        schema = (target if isinstance(target, dict) else {}) | {key: schema[key] for key in schema if key != keyword}
    return {}


def properties_of(schema: Schema) -> Schema:
    properties = resolve(schema, schema).get("properties")
    return properties if isinstance(properties, dict) else {}


def property_of(schema: Schema, name: str) -> Any:
    """The schema of a property, in whichever of the object's alternatives has it."""
    root = resolve(schema, schema)
    options = root.get("anyOf") or root.get("oneOf")
    objects = [root, *(resolve(each, schema) for each in (options if isinstance(options, list) else ()))]
    found = [own[name] for each in objects if isinstance(own := each.get("properties"), dict) and name in own]
    return {"anyOf": found} if found else root.get("additionalProperties")


def types_of(schema: Any, root: Any) -> frozenset[str] | None:
    """The JSON types that the schema allows, with integers as numbers. None if it does not say."""
    types, pending = set[str](), [schema]
    for _ in range(_MAX_TYPE_STEPS):
        if not pending:
            return frozenset("number" if each == "integer" else each for each in types)
        node = resolve(pending.pop(), root)
        values = [node["const"]] if "const" in node else node.get("enum")
        if isinstance(named := node.get("type"), str | list):
            types.update(map(str, [named] if isinstance(named, str) else named))
        elif isinstance(values, list):
            types.update(map(type_of_value, values))
        elif isinstance(options := node.get("anyOf") or node.get("oneOf"), list):
            pending += options
        elif isinstance(parts := node.get("allOf"), list) and (
            typed := [each for each in parts if "type" in resolve(each, root)]
        ):
            pending.append(typed[0])
        else:
            break
    return None


def type_of_value(value: Any) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def _target(reference: str, root: Any) -> Any:
    """None if the reference leads nowhere within the root."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    steps = (unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:])
    try:
        return reduce(lambda node, step: node[int(step) if isinstance(node, list) else step], steps, root)
    except (LookupError, TypeError, ValueError):
        return None


class _Rewriter:
    def __init__(self, root: Any, is_strict: bool) -> None:
        self._root = root
        self._is_strict = is_strict
        self._names: dict[int, str] = {}  # of the parts that are referred to, by their identity
        self._pending: list[tuple[Any, str]] = []  # those parts and their places
        self._size = 0

    def definitions(self) -> Iterator[tuple[str, Any]]:
        """Only those that are used, so that an unused one fails no request."""
        for part, place in self._pending:  # which grows meanwhile
            yield self._names[id(part)], self.rewrite(part, place)

    def _refer_to(self, part: Any, place: str) -> str:
        if id(part) not in self._names:
            self._names[id(part)] = f"part{len(self._names)}"
            self._pending.append((part, place))
        return f"#/$defs/{self._names[id(part)]}"

    def _shared(self, part: Any, place: str) -> dict[object, str]:
        """For a part that is used many times. Copies of copies would grow exponentially."""
        return {_REWRITTEN_REFERENCE: self._refer_to(part, place)}

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_REWRITTEN_SIZE:
            raise Unenforceable("it is too large to be enforced")

    def rewrite(self, node: Any, place: str) -> Any:
        if isinstance(node, list):
            return [self.rewrite(each, f"{place}/{index}") for index, each in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if _REWRITTEN_REFERENCE in node:
            return {"$ref": node[_REWRITTEN_REFERENCE]}
        node = dict(node)
        self._count(1)
        _drop_redundant(node)
        steps: tuple[Callable[[Schema, str], None], ...] = (
            self._refuse_unenforceable,
            self._list_property_names,
            self._rewrite_string,
            self._rewrite_reference,
        )
        for step in steps:
            try:
                step(node, place)
            except Unenforceable:
                if self._is_strict:
                    raise
        self._merge_exhausted_patterns(node, place)
        if "oneOf" in node and "anyOf" not in node and ("discriminator" in node or not self._is_strict):
            node["anyOf"] = node.pop("oneOf")  # a discriminator keeps the options apart
        kept: Schema = {}
        for keyword, value in node.items():
            if keyword == "anyOf" and isinstance(value, list):
                kept[keyword] = self._enforceable_options(value, f"{place}/anyOf")
            elif keyword in _SUBSCHEMAS:
                kept[keyword] = self.rewrite(value, f"{place}/{keyword}")
            elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                kept[keyword] = {name: self.rewrite(each, f"{place}/{keyword}/{name}") for name, each in value.items()}
            elif keyword.lower().endswith("imum") and keyword in _CONSTRAINTS and type(value) in (int, float):
                kept[keyword] = _within_float_range(value, is_lower="min" in keyword.lower())
            elif keyword in _CONSTRAINTS or keyword == "$ref":
                kept[keyword] = value
        return kept

    def _enforceable_options(self, options: list[Any], place: str) -> list[Any]:
        """pydantic's `Decimal` is a number, or a string with a look-ahead pattern. One option is enough."""
        kept, errors = [], []
        for index, option in enumerate(options):
            try:
                kept.append(self.rewrite(option, f"{place}/{index}"))
            except Unenforceable as error:
                errors.append(error)
        if errors and all(option == {"type": "null"} for option in kept):
            raise errors[0]
        return kept

    def _refuse_unenforceable(self, node: Schema, place: str) -> None:
        if node.get("not") in ({}, True):  # zod's `never`, which it also writes for `undefined`
            del node["not"]
            node["allOf"] = [False]
        for keyword, harmless in _UNENFORCEABLE.items():
            needs_if = keyword in ("then", "else")
            if keyword in node and node[keyword] not in harmless and ("if" in node or not needs_if):
                raise Unenforceable.at("if" if needs_if else keyword, place)

    def _list_property_names(self, node: Schema, place: str) -> None:
        """`dict[Enum, T]` and `z.record` restrict their keys with `propertyNames`."""
        if "propertyNames" not in node:
            return
        names = resolve(node.pop("propertyNames"), self._root)
        names = self.rewrite({key: names[key] for key in names.keys() - {"propertyNames"}}, f"{place}/propertyNames")
        if not (names := {keyword: value for keyword, value in names.items() if keyword != "type"}):
            return
        values = self._shared(node.get("additionalProperties", True), f"{place}/additionalProperties")
        self._count(len(str(names)))
        if node.get("properties") or node.get("patternProperties"):
            raise Unenforceable.at("propertyNames", place)
        if listed := _listed_values(names):
            node["properties"] = dict.fromkeys(map(str, listed), values)
        elif names.keys() - {"format"} == {"pattern"} or names == {"format": "uuid"}:
            node["patternProperties"] = {str(names.get("pattern", _UUID % "[1-8]")): values}
        elif names.keys() <= {"minLength", "maxLength"}:
            node["patternProperties"] = {f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": values}
        else:
            raise Unenforceable.at("propertyNames", place)
        node["additionalProperties"] = False

    def _rewrite_string(self, node: Schema, place: str) -> None:
        if "pattern" in node and node.get("format") != "email":  # zod's pattern for a time contradicts the format
            node.pop("format", None)
        if pattern := _PATTERN_BY_FORMAT.get(str(node.get("format"))):
            node["pattern"] = pattern
        if node.get("format") not in _FORMATS:
            node.pop("format", None)
        if isinstance(pattern := node.get("pattern"), str) and _LOOKAROUND.search(pattern):
            del node["pattern"]
            if node.get("format") == "email":  # zod's look-aheads forbid the stray dots that the format does too
                pattern = _LEADING_NEGATIVE_LOOKAHEADS.sub("^", pattern, count=1)
            if _LOOKAROUND.search(pattern):
                raise Unenforceable.at(
                    "pattern", place, "has a look-around or a back-reference, which cannot be enforced"
                )
            node["pattern"] = pattern

    def _rewrite_reference(self, node: Schema, place: str) -> None:
        if (reference := node.pop("$ref", None)) is None:
            return
        if not isinstance(reference, str) or _target(reference, self._root) is None:
            raise Unenforceable.at("$ref", place, "is no JSON pointer to a part of this schema")
        node["$ref"] = self._refer_to(_target(reference, self._root), reference)

    def _merge_exhausted_patterns(self, node: Schema, place: str) -> None:
        """With a pattern that matches only listed properties, llguidance would allow a comma and then no key."""
        patterns, properties = node.get("patternProperties"), node.get("properties")
        if not isinstance(patterns, dict) or not isinstance(properties, dict):
            return
        patterns, properties = node["patternProperties"], node["properties"] = dict(patterns), dict(properties)
        for pattern in list(patterns):
            names = finite_matches(pattern, len(properties))
            if names is not None and all(name in properties for name in names):
                extra = self._shared(patterns.pop(pattern), f"{place}/patternProperties/{pattern}")
                properties |= {name: {"allOf": [properties[name], extra]} for name in names}


def _drop_redundant(node: Schema) -> None:
    """Drops keywords that llguidance refuses, where they restrict nothing or another can say the same."""
    is_combined = not node.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref", "if"))
    if "unevaluatedProperties" in node and ("additionalProperties" in node or not is_combined):
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    is_closed = node.get("additionalProperties") is False and not node.get("patternProperties")
    properties, needs = node.get("properties"), node.get("dependentRequired")
    most_properties = len(properties) if is_closed and isinstance(properties, dict) else _LONGEST
    redundant = {
        "dependentRequired": isinstance(needs, dict) and not any(needs.values()),
        "contains": node.get("minContains") == 0 and "maxContains" not in node,
        "minProperties": node.get("minProperties") == 0,
        "maxProperties": _is_at_least(node.get("maxProperties"), most_properties),
        "maxLength": _is_at_least(node.get("maxLength"), _LONGEST),
    }
    for keyword in filter(redundant.get, redundant):
        node.pop(keyword, None)


def _is_at_least(value: Any, bound: int) -> bool:
    return isinstance(value, int | float) and value >= bound


def _listed_values(schema: Any) -> list[Any] | None:
    """All that the schema allows, if it lists them."""
    if not isinstance(schema, dict):
        return None
    if isinstance(options := schema.get("anyOf"), list):
        lists = list(map(_listed_values, options))
        return [value for each in lists for value in each or ()] if all(lists) else None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _within_float_range(bound: float, *, is_lower: bool) -> float:
    """Narrows a huge bound, such as an int64's."""
    return max(bound, -_LARGEST_BOUND) if is_lower else min(bound, _LARGEST_BOUND)
