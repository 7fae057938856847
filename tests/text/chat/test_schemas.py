"""Schemas as pydantic, zod and MCP servers write them: every answer that the grammar allows is valid."""

import json
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema_rs
import pydantic
import pytest

from baton.text.chat.parser import AnswerLayout
from baton.text.grammar import json_expression
from baton.text.json_schema import Unenforceable, enforceable
from tests.text.chat.answers import walk

pytestmark = pytest.mark.fast

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


class Sky(Enum):
    CLEAR = "clear"
    GREY = "grey"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    friend: "Dog | None"


@pytest.fixture
def answers_to(writer_of):
    writer = writer_of("hermes")

    def answers(schema):
        layout = AnswerLayout(writer.chat_format.reasoning)
        matcher = writer.matcher(layout, content=lambda lark: lark.rule(json_expression(schema)))
        found = list(filter(None, (walk(writer, matcher, seed) for seed in range(8))))
        assert found
        return found

    return answers


@pytest.mark.parametrize(
    "kind",
    [
        *(set[int], frozenset[Sky], Path, bytes, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.UUID4),
        *(dict[Sky, int], dict[date, bool], dict[UUID, bool], dict[Literal["a", "b"], None], tuple[bool, Sky], date),
        Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)],
        Annotated[float, pydantic.Field(ge=-1.7e308, le=1.7e308)],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantics_types(answers_to, kind):
    adapter = pydantic.TypeAdapter(kind)
    for answer in answers_to(adapter.json_schema()):
        adapter.validate_json(answer)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        {"type": "object", "propertyNames": {"pattern": "^x[0-9]$"}, "additionalProperties": {"type": "null"}},
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]},  # a Decimal
        {"type": "string", "format": "time", "pattern": "^([01][0-9]|2[0-3]):[0-5][0-9]$"},
        {
            "type": "object",
            "propertyNames": {"anyOf": [{"const": "a"}, {"const": "b"}]},
            "additionalProperties": {"const": 1},
        },
        {"type": "object", "properties": {"a": {"const": 1}}, "unevaluatedProperties": False, "maxProperties": 1}
        | {"dependentRequired": {"a": []}},
        {"type": "array", "items": {"type": "string", "maxLength": 2**53 - 1}, "contains": {}, "minContains": 0},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "array", "items": {"type": "null"}, "uniqueItems": False, "unevaluatedItems": True, "if": {}},
        {
            "type": "object",
            "properties": {"a": {"enum": [1]}, "b": {"$ref": "#/properties/a"}},
            "additionalProperties": False,
        },
        {"type": "null", "$defs": {"unused": {"contains": {}}}},
        {
            "oneOf": [
                {"type": "object", "properties": {"k": {"const": k}}, "required": ["k"], "additionalProperties": False}
                for k in "ab"
            ]
        },
        *(
            {
                "type": "object",
                "properties": {"id": {}, "ids": {"const": 1}},
                "required": ["id"],
                "additionalProperties": False,
            }
            | {"patternProperties": {pattern: {"type": "integer"}}}
            for pattern in ("^id$", "^(id|ids)$", "^ids?$", "^id$|^ids$", "^i[d]$")
        ),
    ],
    ids=lambda schema: json.dumps(schema)[-50:],
)
def test_other_writers_schemas(answers_to, schema):
    for answer in answers_to(schema):
        jsonschema_rs.validate(schema, json.loads(answer))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a": {"items": {"contains": {"const": 1}}}}}, "contains at #/properties/a/items"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"pattern": "^(?=a)"}}}, "pattern at #/$defs/a"),
        ({"if": {"type": "null"}, "then": False}, "if at #"),
        ({"anyOf": [{"not": {"const": 1}}, {"type": "null"}]}, "not at #/anyOf/0"),
        ({"$ref": "https://example.com/a.json"}, "$ref at #"),
    ],
)
def test_the_rest_is_refused_with_its_keyword_and_place(schema, words):
    with pytest.raises(Unenforceable) as raised:
        enforceable(schema)
    assert words in str(raised.value)


def test_nested_records_do_not_multiply():
    schema = {"type": "null"}
    for _ in range(20):
        schema = {"type": "object", "propertyNames": {"enum": list("abcdefghij")}, "additionalProperties": schema}
    assert len(json.dumps(enforceable(schema))) < 10 * len(json.dumps(schema))
