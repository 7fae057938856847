"""Anthropic's Messages API through the real client, with every reply and event checked against its types."""

from typing import Literal

import anthropic
import pydantic
import pytest

from tests.api.agents import CONTEXT_TOKENS, MESSAGES, OSLO, THINKING, anthropic_client, only

RAIN = [{"role": "user", "content": "Rain?"}]
CALL = {"tools": [{"name": "weather", "input_schema": only(OSLO)}], "tool_choice": {"type": "tool", "name": "weather"}}


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "cloudy"]


@pytest.fixture
def client(agent_router):
    return anthropic_client(agent_router)


def ask(client, extra=None, **options):
    """The message, which the streaming helper must put together too, and the stream's events."""
    options = {
        "model": "tiny",
        "messages": RAIN,
        "max_tokens": 200,
        "extra_body": {"seed": 1, **(extra or {})},
    } | options
    message = client.messages.create(**options)
    with client.messages.stream(**options) as stream:
        events, final = list(stream), stream.get_final_message()
    assert (final.stop_reason, final.stop_sequence) == (message.stop_reason, message.stop_sequence)
    assert final.usage.output_tokens == message.usage.output_tokens
    if message.stop_reason != "max_tokens":
        dump = {"exclude": {"id", "parsed_output"}, "exclude_none": True}
        assert [each.model_dump(**dump) for each in final.content] == [
            each.model_dump(**dump) for each in message.content
        ]
    return message, events


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_thinking_and_text(client):
    message, events = ask(client, THINKING, thinking={"type": "enabled", "budget_tokens": 1024})
    assert (message.content[0].thinking, message.content[1].text, message.stop_reason) == (
        "Hm, rain.",
        "It rains.",
        "end_turn",
    )
    names = [event.type for event in events if event.type.startswith(("message", "content_block_st"))]
    assert names == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 2,
        "message_delta",
        "message_stop",
    ]
    assert prompt_tokens(ask(client, THINKING, thinking={"type": "disabled"})[0]) > prompt_tokens(message)


def test_a_tool_use_and_its_result(client):
    message, events = ask(client, **CALL)
    [use] = message.content
    assert (use.name, use.input, message.stop_reason) == ("weather", OSLO, "tool_use")
    assert sum(event.type == "input_json" for event in events) > 10
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Wet"}]}
    history = [*RAIN, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    later, _ = ask(client, messages=history, **CALL)
    assert later.usage.cache_read_input_tokens > prompt_tokens(message) - 16
    assert client.messages.count_tokens(model="tiny", messages=history, **CALL).input_tokens == prompt_tokens(later)


def test_each_stop_reason(client):
    stopped, _ = ask(client, {"regex": "one; two"}, stop_sequences=[";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", ";")
    cut, _ = ask(client, max_tokens=ask(client, **CALL)[0].usage.output_tokens - 24, **CALL)
    assert (cut.content, cut.stop_reason) == ([], "max_tokens")
    nearly_full = [{"role": "user", "content": "~" * (CONTEXT_TOKENS - 40)}]
    assert ask(client, {"regex": "~{999}"}, messages=nearly_full)[0].stop_reason == "model_context_window_exceeded"


def test_structured_output(client):
    parsed = client.messages.parse(model="tiny", messages=RAIN, max_tokens=99, output_format=Forecast).parsed_output
    assert isinstance(parsed, Forecast)


def test_the_answer_continues_a_last_message_of_the_assistants(client):
    begun = [*RAIN, {"role": "assistant", "content": "~~~"}]
    assert (
        prompt_tokens(ask(client, messages=begun, max_tokens=1)[0]) == prompt_tokens(ask(client, max_tokens=1)[0]) + 3
    )


def test_what_claude_code_sends_besides_keeps_the_cache(client):
    def with_billing(number):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", "Code. " * 40)
        ]
        hosted = [{"type": "web_search_20250305", "name": "web_search"}]
        return client.beta.messages.create(
            model="default", messages=RAIN, max_tokens=1, system=system, tools=hosted, output_config={"effort": "high"}
        )

    first, second = with_billing(1), with_billing(22)
    assert second.usage.input_tokens <= 16 < 100 < first.usage.input_tokens
    assert client.messages.count_tokens(
        model="tiny", messages=RAIN, system="Code. " * 40
    ).input_tokens == prompt_tokens(first)


def test_a_prompt_over_the_context_can_be_counted(client):
    too_long = [{"role": "user", "content": "~" * 99_999}]
    assert client.messages.count_tokens(model="tiny", messages=too_long).input_tokens > 99_999
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(client, messages=too_long)


def block(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens is not valid"),
        ({"messages": []}, "messages is not valid"),
        (block(type="text"), "messages[0].content[0].text is required"),
        (block(type="tool_use", name="a"), "messages[0].content[0].type 'tool_use' is not supported there"),
        (block(type="tool_result", tool_use_id="a", content=[{"type": 1}]), "messages[0].content[0].content[0].type"),
        (block(type="document", source={"type": "base64", "data": "AA"}), "messages[0].content[0].source is not"),
        (block(type="image", source={"type": "base64", "data": "AA"}), "messages has an image"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences is over the limit of 64"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "weather"}], "tool_choice": CALL["tool_choice"]}, "hosted"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"contains": {}}}}}, "output_config.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_anthropics_error(agent_router, body, words):
    status, reply = agent_router.call(MESSAGES, {"messages": RAIN, "max_tokens": 1} | body)
    assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in reply["error"]["message"]


def test_keys_and_the_other_errors(keyed_agent_server):
    assert ask(anthropic_client(keyed_agent_server, "bob"), max_tokens=1)[0].stop_reason == "max_tokens"
    for key, model, kind in (("eve", "tiny", "authentication_error"), ("bob", "claude", "not_found_error")):
        messages = anthropic_client(keyed_agent_server, key).messages
        for call, options in ((messages.create, {"max_tokens": 1}), (messages.count_tokens, {})):
            with pytest.raises(anthropic.APIStatusError) as raised:
                call(model=model, messages=RAIN, **options)
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
