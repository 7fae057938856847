"""Turns a request's structured-output fields, in any server's spelling, into a grammar."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from baton import limits
from baton.api.params import ConstraintFields, ResponseFormat, Schema, StructuredOutputs, TypedGrammar
from baton.errors import RequestError
from baton.http import web
from baton.http.json_scan import JsonScan
from baton.text import grammar
from baton.text.grammar import GrammarCompiler, Lark, Matcher

ANY_OBJECT = {"type": "object"}


class GrammarSpec(NamedTuple):
    """A grammar that the answer must match, before it is compiled."""

    field: str
    expression: Callable[[Lark], str]
    is_json: bool = False


class _ConstraintField(NamedTuple):
    field: str
    kind: Literal["json", "regex", "choice", "ebnf"]
    value: Any  # None if the request does not use it


def requested_grammar(
    params: ConstraintFields, own_field: str = "", own_schema: Schema | None = None
) -> GrammarSpec | None:
    """An API may have a field of its own for a JSON schema."""
    fields = (_ConstraintField(own_field, "json", own_schema), *_constraint_fields(params))
    given = [_checked(each) for each in fields if each.value is not None]
    if any(each.kind == "json" and each.value is not ANY_OBJECT for each in given):  # a schema says which JSON
        given = [each for each in given if each.value is not ANY_OBJECT]
    if not given:
        return None
    field, kind, value = given[0]
    if others := [each.field for each in given if (each.kind, each.value) != (kind, value)]:
        raise RequestError(f"{field} and {others[0]} cannot be combined; give one", field=field)
    if kind == "json":
        whitespace_pattern = _whitespace_pattern(params)
        return GrammarSpec(
            field, lambda lark: lark.rule(grammar.json_expression(value, None, whitespace_pattern)), is_json=True
        )
    if kind == "ebnf":
        return GrammarSpec(field, lambda lark: lark.ebnf_rule(value))
    convert = grammar.regex_expression if kind == "regex" else grammar.choice_expression
    return GrammarSpec(field, lambda lark: lark.rule(convert(value)))


def is_within_size(source: object) -> bool:
    return len(source if isinstance(source, str) else msgspec.json.encode(source)) <= limits.MAX_GRAMMAR_CHARS


def check_size(source: object, field: str) -> None:
    if not is_within_size(source):
        raise RequestError(f"{field} is over the limit of {limits.MAX_GRAMMAR_CHARS} characters", field=field)


async def compile_grammar(spec: GrammarSpec | None, compiler: GrammarCompiler) -> Matcher | None:
    return None if spec is None else await compiler.compile(spec.expression, spec.field)


def _constraint_fields(params: ConstraintFields) -> Iterator[_ConstraintField]:
    """An empty grammar stands for none, as it does in llama.cpp and over gRPC."""
    if params.response_format:
        yield from _response_format_fields(params.response_format)
    yield _ConstraintField("json_schema", "json", params.json_schema)
    yield _ConstraintField("regex", "regex", params.regex or None)
    yield _ConstraintField("ebnf", "ebnf", params.ebnf or None)
    if isinstance(params.grammar, TypedGrammar):
        yield _ConstraintField("grammar", params.grammar.type, params.grammar.value)
    else:
        yield _ConstraintField("grammar", "ebnf", params.grammar or None)
    if params.format not in ("", "text"):
        yield _ConstraintField("format", "json", ANY_OBJECT if params.format == "json" else params.format)
    yield _ConstraintField("guided_json", "json", params.guided_json)
    yield _ConstraintField("guided_regex", "regex", params.guided_regex)
    yield _ConstraintField("guided_choice", "choice", params.guided_choice)
    yield _ConstraintField("guided_grammar", "ebnf", params.guided_grammar)
    for name, outputs in _structured_outputs(params):
        yield _ConstraintField(f"{name}.json", "json", outputs.json)
        yield _ConstraintField(f"{name}.json_object", "json", ANY_OBJECT if outputs.json_object else None)
        yield _ConstraintField(f"{name}.regex", "regex", outputs.regex)
        yield _ConstraintField(f"{name}.choice", "choice", outputs.choice)
        yield _ConstraintField(f"{name}.grammar", "ebnf", outputs.grammar)


def _response_format_fields(given: ResponseFormat) -> Iterator[_ConstraintField]:
    wrapper, field = given.json_schema, "response_format.json_schema"
    if wrapper and wrapper.body is None and any(msgspec.structs.astuple(wrapper)):
        raise RequestError(f'{field} must hold its schema under the key "schema"', field=field)
    if given.type == "json_schema" and wrapper is None and given.schema is None:
        raise RequestError(f"{field} is required", field=field)
    schemas = {
        "response_format": wrapper.body if wrapper else None,
        "response_format.schema": given.schema,
        "response_format.value": given.value,
    }
    if given.type != "text":
        yield _ConstraintField("response_format", "json", ANY_OBJECT)
        yield from (_ConstraintField(name, "json", schema) for name, schema in schemas.items())
    elif any(schemas.values()):
        raise RequestError("response_format has a schema, so its type cannot be text", field="response_format.type")


def _structured_outputs(params: ConstraintFields) -> list[tuple[str, StructuredOutputs]]:
    named = {"structured_outputs": params.structured_outputs, "guided_decoding": params.guided_decoding}
    return [(name, outputs) for name, outputs in named.items() if outputs]


def _whitespace_pattern(params: ConstraintFields) -> str | None:
    patterns = [outputs.whitespace_pattern for _, outputs in _structured_outputs(params)]
    return next((pattern for pattern in (*patterns, params.guided_whitespace_pattern) if pattern is not None), None)


def _checked(constraint: _ConstraintField) -> _ConstraintField:
    field, kind, value = constraint
    check_size(value, field)
    if kind == "json":
        return constraint._replace(value=_parse_schema(value, field)) if isinstance(value, str) else constraint
    if isinstance(value, dict):
        raise RequestError(f"{field} must give its regex as a string", field=field)
    if not value:
        raise RequestError(f"{field} is empty; leave it out for an answer of any form", field=field)
    return constraint


def _parse_schema(text: str, field: str) -> Schema:
    try:
        JsonScan().feed(encoded := text.encode())
        return web.parse(encoded, Schema)
    except RequestError as error:
        raise RequestError(error.message.replace("the body", field), field=field) from None
