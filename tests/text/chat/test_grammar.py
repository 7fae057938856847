"""The grammar allows what each template writes, and whatever it allows is read as a valid call."""

from enum import Enum
from typing import Literal

import jsonschema_rs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.text.grammar import json_expression
from baton.text.json_schema import Unenforceable
from tests.text.chat.answers import any_calls, parse, walk
from tests.text.chat.templates import ALL_FAMILIES

EACH_FAMILY = pytest.mark.parametrize("name", ALL_FAMILIES)
EACH_VOCABULARY = pytest.mark.parametrize("has_special_markers", [True, False], ids=["tokens", "text"])
OSLO = [("get", {"text": "Oslo"})]


class Sky(Enum):
    CLEAR = "clear"
    GREY = "grey"


class Stop(pydantic.BaseModel, extra="forbid"):
    code: str = pydantic.Field(pattern="^[A-Z]{3}$")
    then: "Stop | None" = None


class Trip(pydantic.BaseModel, extra="forbid"):
    city: str = pydantic.Field(min_length=1, max_length=5)
    days: int = pydantic.Field(ge=1, le=9)
    sky: Sky
    is_paid: bool = False
    note: Literal["a", "b"] | None = None
    stops: list[Stop] = pydantic.Field(max_length=2)


@EACH_FAMILY
@EACH_VOCABULARY
def test_it_allows_any_call_that_the_template_writes(writer_of, name, has_special_markers):
    writer = writer_of(name, has_special_markers)
    matchers = writer.matcher(may_reason=True), writer.matcher(requires_call=True)

    @settings(max_examples=10)
    @given(any_calls(writer.most_calls), st.booleans())
    def check(calls, has_text):
        assert writer.allows(matchers[0], writer.write(calls, "Let me see." * has_text, "Hm." * has_text))
        assert writer.allows(matchers[1], writer.write(calls))

    check()


@EACH_FAMILY
@EACH_VOCABULARY
def test_what_a_request_demands_is_enforced(writer_of, name, has_special_markers):
    writer = writer_of(name, has_special_markers)
    text, thought_first = writer.write([], "Just text."), writer.write(OSLO, reasoning="Hm.")
    assert writer.allows(writer.matcher(), text) and not writer.allows(writer.matcher(requires_call=True), text)
    strict = writer.matcher(requires_call=True, allows_parallel=False, may_reason=True, enforced={"get": True})
    assert writer.allows(strict, thought_first)
    assert not writer.allows(strict, writer.write([("get", {"count": "many"})]))
    assert not writer.allows(strict, writer.write(OSLO).replace("get", "other"))
    assert writer.most_calls == 1 or not writer.allows(strict, writer.write(OSLO * 2))
    as_json = writer.matcher(may_reason=True, content=lambda lark: lark.rule(json_expression({"type": "object"})))
    assert writer.allows(as_json, writer.write([], '{"city": 1}', "Hm.")) and writer.allows(as_json, thought_first)
    assert not writer.allows(as_json, text)


@EACH_FAMILY
def test_a_call_that_has_begun_is_held_to_its_format(writer_of, name):
    writer = writer_of(name)
    matcher, call = writer.matcher(), writer.write([("get", {"items": [1, 2]})])
    assert not writer.allows(matcher, call.replace("2]", "2 oops]"))
    assert not writer.allows(matcher, call[: call.index("2]")])
    is_bare = not any(trigger in call for trigger in writer.chat_format.tool_format.triggers)
    assert writer.allows(matcher, call.replace("get", "the_functions_name")) == is_bare


@EACH_FAMILY
@EACH_VOCABULARY
def test_whatever_a_strict_grammar_allows_is_read_as_a_valid_call(writer_of, name, has_special_markers):
    writer, schema = writer_of(name, has_special_markers), Trip.model_json_schema()
    layout = writer.layout({"plan": schema})
    matcher = writer.matcher(layout, requires_call=True, allows_parallel=False, enforced={"plan": True})
    answers = list(filter(None, (walk(writer, matcher, seed, 2000) for seed in range(6))))
    assert answers
    for answer in answers:
        _, text, [(_, arguments)] = parse(layout, [answer])
        assert not text, answer
        jsonschema_rs.validate(schema, arguments)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4", "lfm2"])
def test_only_a_strict_tool_fails_on_a_keyword(writer_of, name):
    writer = writer_of(name)
    properties = {"text": {"type": "string", "pattern": "^(?=.*s).+$"}, "items": {"type": "array", "uniqueItems": True}}
    layout = writer.layout({"get": {"properties": properties}})
    assert writer.allows(writer.matcher(layout, enforced={"get": False}), writer.write(OSLO))
    with pytest.raises(Unenforceable, match=r"pattern at #/properties/text .* in the tool 'get'"):
        writer.matcher(layout, enforced={"get": True})


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"text": {"type": {"type": "string"}}}},
        {"properties": {"text": {"$ref": "#/$defs/0"}}}
        | {"$defs": {str(at): {"anyOf": [{"$ref": f"#/$defs/{at + 1}"}] * 4} for at in range(15)} | {"15": {}}},
    ],
    ids=["a type that is no name", "a billion choices"],
)
def test_a_hopeless_schema_leaves_its_tool_well_formed(writer_of, schema):
    writer = writer_of("qwen_xml")
    assert writer.allows(writer.matcher(writer.layout({"get": schema}), enforced={"get": False}), writer.write(OSLO))


def test_a_call_cannot_hide_in_the_reasoning(writer_of):
    writer = writer_of("qwen_xml")
    matcher = writer.matcher(writer.layout(is_reasoning=True))
    assert writer.allows(matcher, f"Hm.</think>{writer.write(OSLO)}") and not writer.allows(
        matcher, f"Hm.{writer.write(OSLO)}"
    )


def test_harmony_may_answer_after_a_preamble(writer_of):
    answer = "<|channel|>commentary<|message|>Well.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert writer_of("harmony").allows(writer_of("harmony").matcher(), answer)
