"""Tool calls and reasoning: each format is read back as written, however the stream is cut."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from baton.text.grammar import Lark
from baton.text.grammar_process import GrammarSetup, compile_source, load_vocabulary, special_token_ids
from baton.text.parsers import ReasoningParser, ToolCallParser
from baton.text.tokenizer import Tokenizer
from baton.text.tokenizer_process import pack
from baton.text.tool_formats import HERMES, LLAMA3, MISTRAL, find_tool_format

pytestmark = pytest.mark.fast

FORMATS = pytest.mark.parametrize("form", [HERMES, LLAMA3, MISTRAL], ids=["hermes", "llama3", "mistral"])
CALLS = [("f", {"text": 'a "}" </tool_call> é'}), ("g", {})]
FRAGMENTS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", '{"name": "f", "arguments": {}}']
FRAGMENTS += ['{"name": "x"}', "<think>", "</think>", *"{}[]<;, \na"]


def read_calls(form, pieces):
    parser, text, calls = ToolCallParser(form, {"f", "g"}), "", []
    for place, piece in enumerate([*pieces, ""]):
        content, found = parser.push(piece, is_last=place == len(pieces))
        text, calls = text + content, calls + found
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


def read_reasoning(pieces, is_open=False):
    parser = ReasoningParser(is_open=is_open)
    parts = [parser.push(piece, is_last=place == len(pieces)) for place, piece in enumerate([*pieces, ""])]
    return tuple(map("".join, zip(*parts, strict=True)))


@FORMATS
def test_calls_after_text(form):
    assert read_calls(form, list(f"Let me see.\n{form.write(CALLS)}")) == ("Let me see.", CALLS)


def test_calls_as_the_models_write_them():
    assert read_calls(LLAMA3, ['{"name": "f", "parameters": {"a": 1}}']) == ("", [("f", {"a": 1})])
    assert read_calls(MISTRAL, ['[TOOL_CALLS][{"name": "g", "arguments": "{}", "id": "abc"}]']) == ("", [("g", {})])
    assert read_calls(HERMES, ['<tool_call>{"arguments": {}, "name": "g"}</tool_call> [1] Done']) == (
        "[1] Done",
        [("g", {})],
    )


@FORMATS
@pytest.mark.parametrize(
    "text", ["a < b [1] ", " {} ", '{opener}{"name": "unknown"}', 'x {opener} {"name": "f", "argu']
)
def test_what_is_no_call_stays_text(form, text):
    text = text.replace("{opener}", form.opener)
    assert read_calls(form, list(text)) == (text, [])


def test_reasoning():
    assert read_reasoning(list("\n<think>\na <b\n</think>\n\nc </think>")) == ("a <b", "c </think>")
    assert read_reasoning(["a</think>b"], is_open=True) == ("a", "b")
    assert read_reasoning(["<think>cut off"]) == ("cut off", "")
    assert read_reasoning([" <thin"]) == ("", " <thin")


@FORMATS
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join))
def test_how_a_stream_is_cut_makes_no_difference(form, text):
    assert read_calls(form, list(text)) == read_calls(form, [text])
    assert read_reasoning(list(text)) == read_reasoning([text])


@FORMATS
@pytest.mark.parametrize("markers_are_special", [False, True])
def test_the_grammar_allows_calls_and_text_only_where_asked(tokenizer, tmp_path, form, markers_are_special):
    if markers_are_special:
        extended = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        extended.add_special_tokens([marker for marker in (form.opener, form.closer) if marker])
        extended.save(str(tmp_path / "tokenizer.json"))
        tokenizer = Tokenizer(tmp_path)
    vocabulary = load_vocabulary(GrammarSetup(pack(tokenizer.files), 49216, [2]))

    def allows(text, **options):
        lark = Lark(tokenizer, special_token_ids(vocabulary))
        schemas = {"f": {"type": "object"}, "g": {"type": "object", "additionalProperties": False}}
        matcher = compile_source(vocabulary, lark.source(form.expression(lark, schemas, **options)))
        return matcher.consume_tokens(tokenizer.encode([text], add_special_tokens=False)[0]) and matcher.is_accepting()

    def written(calls):
        return form.write(calls).removeprefix(form.opener if form.opener_is_optional else "")

    calls = [("f", {"a": 1}), ("g", {})]
    for or_text in (False, True):
        assert allows(written(calls), many=True, or_text=or_text)
        assert allows(written(calls[:1]), many=False, or_text=or_text)
        assert not allows(written(calls), many=False, or_text=or_text)
        assert not allows(written([("g", {"a": 1})]), many=True, or_text=or_text)
        assert allows("Just text.", many=True, or_text=or_text) == or_text


def test_the_format_follows_the_template():
    sources = ["plain", "[TOOL_CALLS]", "Environment: ipython", "ipython <tool_call>"]
    assert [find_tool_format(None, source) for source in sources] == [HERMES, MISTRAL, LLAMA3, HERMES]
    assert find_tool_format("qwen25", "[TOOL_CALLS]") == HERMES
