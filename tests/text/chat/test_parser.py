"""Each format is found from its template, and read back as written, however the stream is cut."""

from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config import ReasoningParserName, ToolCallParserName
from baton.errors import RequestError
from baton.text.chat.built_in import HERMES, LFM2, REASONING_FORMATS, THINK, TOOL_FORMATS
from baton.text.chat.events import Arguments
from baton.text.chat.parser import AnswerLayout, AnswerParser
from tests.text.chat.answers import QUESTION, SCHEMAS, TOOLS, any_calls, cut, parse
from tests.text.chat.templates import ALL_FAMILIES, FAMILIES, chat_template, markers_in, prompter_for

pytestmark = pytest.mark.fast

EACH_FAMILY = pytest.mark.parametrize("name", ALL_FAMILIES)
OSLO = [("get", {"text": "Oslo"})]
CUTS = st.lists(st.integers(0, 999), max_size=12)


def layout_of(parser, reasoning=THINK, schemas=SCHEMAS, variant=-1):
    return AnswerLayout(reasoning, tool_format=TOOL_FORMATS[parser][variant], schemas=schemas)


def test_the_flags_have_every_format_and_every_format_has_a_template(writer_of):
    assert set(get_args(ToolCallParserName)) == set(TOOL_FORMATS)
    assert set(get_args(ReasoningParserName)) == set(REASONING_FORMATS)
    found = {name: writer_of(name).chat_format.tool_format for name in FAMILIES}
    assert all(found[name] in TOOL_FORMATS[family.parser] for name, family in FAMILIES.items())
    assert set(found.values()) == {each for formats in TOOL_FORMATS.values() for each in formats}


@EACH_FAMILY
@settings(max_examples=25)
@given(data=st.data(), places=CUTS)
def test_any_call_is_read_back(writer_of, name, data, places):
    writer = writer_of(name)
    calls = data.draw(any_calls(writer.most_calls))
    assert parse(writer.layout(), cut(writer.write(calls), places)) == ("", "", calls)
    assert parse(writer.layout(), cut(writer.chat_format.tool_format.write(calls), places)) == ("", "", calls)


@EACH_FAMILY
def test_reasoning_and_text_before_calls(writer_of, name):
    writer = writer_of(name)
    answer = writer.write(OSLO, "Let me see.", "Hm, a <b.")
    expected = tuple(each if each in answer else "" for each in ("Hm, a <b.", "Let me see."))
    assert parse(writer.layout(), list(answer)) == (*expected, OSLO)
    assert parse(writer.layout(), list(writer.write([], "a < b [1] {} "))) == ("", "a < b [1] {} ", [])


@EACH_FAMILY
def test_arguments_stream_as_they_are_made(writer_of, name):
    writer = writer_of(name)
    answer = writer.write([("get", {"text": "one two three"})])
    events = AnswerParser(writer.layout()).push(answer[: answer.index(" three")])
    assert events[-1] == Arguments('{"text": "one two')


@EACH_FAMILY
def test_no_markup_leaks_wherever_a_later_call_is_cut_off(writer_of, name):
    writer = writer_of(name)
    calls = [*OSLO, ("get_time", {"count": 1})][: writer.most_calls]
    answer = writer.write(calls)
    for end in range(answer.index("Oslo"), len(answer)):
        _, text, found = parse(writer.layout(), [answer[:end]], is_cut=True)
        complete = [call for call in found if isinstance(call[1], dict)]
        assert text == "" and complete == calls[: len(complete)] and len(found) - len(complete) <= 1


@EACH_FAMILY
@settings(max_examples=40)
@given(data=st.data(), is_cut=st.booleans())
def test_how_any_text_is_cut_makes_no_difference(writer_of, name, data, is_cut):
    writer = writer_of(name)
    call = writer.write(OSLO)
    fragments = [call, call[: len(call) // 2], call[:-3], *markers_in(ALL_FAMILIES[name].template), *'{}[]<;,\\" \na']
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=8)))
    assert parse(writer.layout(), list(text), is_cut) == parse(writer.layout(), [text], is_cut)


@pytest.mark.parametrize(
    ("layout", "answer", "expected"),
    [
        (layout_of("llama3"), '<|python_tag|>{"name": "get", "parameters": {"text":"Oslo"}}', ("", "", OSLO)),
        (layout_of("llama3"), '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (
            layout_of("hermes"),
            '<tool_call>{"name":"get","arguments":{}}</tool_call> [1] Done',
            ("", "[1] Done", [("get", {})]),
        ),
        (
            layout_of("hermes"),
            '<tool_call>{"name": "gets", "arguments": {}}',
            ("", '<tool_call>{"name": "gets", "arguments": {}}', []),
        ),
        (
            layout_of("hermes"),
            r'<tool_call>{"name": "get", "arguments": {"text": "\ud83d\ude00\ud83d\d"}}',
            ("", "", [("get", {"text": "😀\ufffd\\d"})]),
        ),
        (
            layout_of("lfm2"),
            r"<|tool_call_start|>[get(text='it\'s', more={'a': None})]<|tool_call_end|>",
            ("", "", [("get", {"text": "it's", "more": {"a": None}})]),
        ),
        (
            layout_of("mistral", REASONING_FORMATS["mistral"]),
            '[THINK]Hm[/THINK][TOOL_CALLS]get[ARGS]{"text":"Oslo"}',
            ("Hm", "", OSLO),
        ),
        (layout_of("mistral"), '[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{"text": "Oslo"}', ("", "", OSLO)),
        (
            layout_of("gpt-oss", REASONING_FORMATS["gpt-oss"]),
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"text":"Oslo"}',
            ("Hm", "", OSLO),
        ),
        (AnswerLayout(THINK), "\n<think>\na <b\n</think>\n\nc </think>", ("a <b", "c </think>", [])),
        (AnswerLayout(THINK, is_reasoning=True), "a</think>b", ("a", "b", [])),
        (AnswerLayout(THINK), "<think>cut off", ("cut off", "", [])),
        (AnswerLayout(THINK), " <thin", ("", " <thin", [])),
        (AnswerLayout(THINK, keeps_markup=True), " <think>\na\n</think>\nb", (" <think>\na\n</think>\n", "b", [])),
    ],
)
def test_answers_as_models_write_them(layout, answer, expected):
    assert parse(layout, list(answer)) == parse(layout, [answer]) == expected


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"allOf": [{"minLength": 1}, {"type": "string"}]}, "12", "12"),
        ({}, "[1]", [1]),
    ],
)
def test_raw_values_are_typed_by_the_schema(schema, written, value):
    layout = layout_of(
        "qwen3_coder", schemas={"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    )
    answer = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse(layout, list(answer)) == ("", "", [("f", {"a": value})])


def test_a_template_with_an_unknown_format_refuses_tools_by_name(tmp_path):
    template = chat_template("<<{{ f.name }} {{ f.arguments | tojson }}>>")
    assert prompter_for(template, tmp_path).ids(QUESTION)
    with pytest.raises(RequestError, match=r"tools cannot be used.*--tool-call-parser") as raised:
        prompter_for(template, tmp_path).ids(QUESTION, tools=TOOLS)
    assert raised.value.field == "tools"
    assert prompter_for(template, tmp_path, tool_call_parser="qwen25").chat_format.tool_format == HERMES


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("", HERMES),
        ("Answer with <|tool_call|> and a list.", TOOL_FORMATS["granite3"][0]),
        ("<|tool_call_start|>", LFM2),
    ],
)
def test_a_template_that_shows_no_calls(tmp_path, instructions, expected):
    template = instructions + "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    assert prompter_for(template, tmp_path).chat_format.tool_format == expected


@pytest.mark.parametrize(
    "declared", ["text", {"fields": {"tool_calls": {"open_pattern": "("}}}, {"fields": {"thinking": 1}}]
)
def test_a_damaged_response_template_stops_no_model(tmp_path, caplog, declared):
    prompter = prompter_for("{{ messages[0].content }}", tmp_path, settings={"response_template": declared})
    assert prompter.chat_format.tool_format == HERMES and "response_template cannot be used" in caplog.text


def test_a_declared_format_must_read_the_templates_call(tmp_path):
    family = ALL_FAMILIES["declared_tags"]
    with_filler = prompter_for(family.template.replace("</use>", "</all></use>"), tmp_path, settings=family.settings)
    assert with_filler.chat_format.tool_format.tails[0].startswith("</all></use>")
    other = prompter_for(family.template.replace("<with key=", "<by key="), tmp_path, settings=family.settings)
    assert not other.chat_format.reads_calls
