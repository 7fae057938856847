"""Any history renders on any template, with nothing lost and earlier turns unchanged."""

from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.chat.answers import QUESTION, TOOLS
from tests.text.chat.histories import agent_turns, check_nothing_is_lost, histories
from tests.text.chat.templates import ALL_FAMILIES, ALTERNATES, END, chat_template, prompter_for
from tests.text.saved_tokenizers import assistant, tool, tool_call

pytestmark = pytest.mark.fast

TURNS = "{% for m in messages if m.role in @ %}<|turn|>{{ m.role }}\n{{ m.content }}" + END + "{% endfor %}"
TEMPLATES = {name: family.template for name, family in ALL_FAMILIES.items() if family.parser} | {
    "no tools, in turns": ALTERNATES + TURNS.replace("@", "('system', 'user', 'assistant')"),
    "no system": ALTERNATES + TURNS.replace("@", "('user', 'assistant')"),
    "hoists system": TURNS.replace("@", "('system',)") + TURNS.replace("@", "('user', 'assistant')"),
    "tools but no calls": "{{ tools | tojson }}" + TURNS.replace("@", "('system', 'user', 'assistant', 'tool')"),
}


@pytest.fixture(scope="module")
def prompter_of(tmp_path_factory):
    return cache(lambda name: prompter_for(TEMPLATES[name], tmp_path_factory.mktemp("template")))


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=30)
@given(messages=histories, tools=st.sampled_from([None, TOOLS[:1]]))
def test_any_history_is_rendered_whole(prompter_of, name, messages, tools):
    prompt = prompter_of(name).text(messages, tools=tools)
    check_nothing_is_lost(messages, prompt)
    assert ("is_on" in prompt) == bool(tools)


@pytest.mark.parametrize("name", TEMPLATES)
def test_earlier_turns_keep_their_tokens(prompter_of, name):
    prompts = [prompter_of(name).ids(messages, tools=TOOLS) for messages in agent_turns(7)]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))


def test_results_follow_the_order_of_their_calls(prompter_of):
    results = [{"role": "tool", "tool_call_id": each, "content": f"result {each}"} for each in "ba"]
    asked = assistant("", tool_calls=[tool_call("{}", "a"), tool_call("{}", "b")])
    prompt = prompter_of("hermes").text([*QUESTION, asked, *results])
    assert prompt.index("result a") < prompt.index("result b")


def test_ids_take_the_form_that_the_model_knows(prompter_of):
    messages = [*QUESTION, assistant("", tool_calls=[tool_call("{}", "call_a"), tool_call("{}", "call_b")])]
    assert "functions.weather:1<" in prompter_of("kimi").text(messages)


def test_a_template_that_fails_on_a_schema_gets_the_tools_as_text(tmp_path):
    needs_types = "{% for t in tools or () %}{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}"
    template = (
        needs_types + "{% endfor %}{% endfor %}" + chat_template("<function={{ f.name }}>{{ f.arguments | tojson }}")
    )
    untyped = {"type": "function", "function": {"name": "get", "parameters": {"properties": {"anything": {}}}}}
    assert '"anything"' in prompter_for(template, tmp_path).text(QUESTION, tools=[untyped])


def test_batons_own_description_has_no_placeholder(prompter_of):
    example = prompter_of("no system").text(QUESTION, tools=TOOLS).partition("<tool_call>")[2]
    assert example.startswith('\n{"name": "get", "arguments": {}}\n</tool_call>')


def test_text_that_would_follow_the_results_comes_before_the_calls(tmp_path):
    late_text = "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    template = (
        ALL_FAMILIES["hermes"].template.replace("{{ m.content }}{% if m.tool_calls", "{% if m.tool_calls") + late_text
    )
    messages = [*QUESTION, assistant("Let me see.", tool_calls=[tool_call("{}")]), {"role": "tool", "content": "Wet"}]
    prompt = prompter_for(template, tmp_path).text(messages)
    assert prompt.count("Let me see.") == 1 and prompt.index("Let me see.") < prompt.index("<tool_call>")


def test_a_default_that_a_template_cannot_join_leaves_the_calls_native(tmp_path):
    joins = "{% for t in tools or () %}{% for p in t.function.parameters.properties.values() if p.default %}"
    template = joins + "{{ 'default: ' + p.default }}{% endfor %}{% endfor %}" + ALL_FAMILIES["harmony"].template
    messages = [*QUESTION, assistant("", tool_calls=[tool_call("{}")]), {"role": "tool", "content": "Wet"}]
    prompt = prompter_for(template, tmp_path).text(messages, tools=[tool(days={"enum": [1, 2], "default": 1})])
    assert prompt.startswith("default: 1") and "<|turn|>tool\nWet" in prompt
