"""The Responses API through the real client, with every reply and event checked against its types."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.api.agents import OSLO, RESPONSES, THINKING, only, openai_client
from tests.servers import Endpoint, wait_until

WEATHER = {"type": "function", "name": "weather", "parameters": only(OSLO), "strict": True}
GREEDY = {"model": "tiny", "temperature": 0}


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "cloudy"]


@pytest.fixture
def client(agent_router):
    return openai_client(agent_router)


def respond(client, text="Rain?", **options):
    return client.responses.create(input=text, **GREEDY | {"max_output_tokens": 200} | options)


def streamed(client, text="Rain?", **options):
    """The types of the events without repeats, the events, and the response that the helper puts together."""
    with client.responses.stream(input=text, **GREEDY | {"max_output_tokens": 200} | options) as stream:
        events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        names = [event.type.removeprefix("response.") for event in events]
        return (
            [name for name, last in zip(names, ["", *names], strict=False) if name != last],
            events,
            stream.get_final_response(),
        )


def joined(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def test_reasoning_and_text(client):
    names, events, response = streamed(client, extra_body=THINKING)
    item = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    assert (
        names == f"created in_progress {item.format('reasoning_text')} {item.format('output_text')} completed".split()
    )
    assert (joined(events, "reasoning_text"), joined(events, "output_text")) == ("Hm, rain.", "It rains.")
    for each in (response, respond(client, extra_body=THINKING)):
        assert (each.output[0].content[0].text, each.output_text, each.status) == (
            "Hm, rain.",
            "It rains.",
            "completed",
        )
        assert 0 < each.usage.output_tokens_details.reasoning_tokens < each.usage.output_tokens
    stored = client.responses.retrieve(response.id)
    assert (stored.output_text, stored.usage) == (response.output_text, response.usage)


def test_a_function_call_streams_its_arguments(client):
    names, events, response = streamed(client, tools=[WEATHER], tool_choice={"type": "function", "name": "weather"})
    assert names[2:-1] == [
        "output_item.added",
        *(f"function_call_arguments.{each}" for each in ("delta", "done")),
        "output_item.done",
    ]
    [call] = response.output
    assert (call.name, json.loads(call.arguments), call.status) == ("weather", OSLO, "completed")
    assert joined(events, "function_call_arguments") == call.arguments and len(events) > 15


def test_a_custom_tool_in_a_namespace_gets_raw_text(client):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": r'\+"é"\n-\\'},
    }
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "files", "description": "Files", "tools": [patch]}]
    _, events, response = streamed(client, tools=tools, tool_choice="required", parallel_tool_calls=False)
    [call] = response.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", '+"é"\n-\\')
    assert joined(events, "custom_tool_call_input") == call.input
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    later = respond(client, [result], tools=tools, previous_response_id=response.id, max_output_tokens=1)
    assert later.usage.input_tokens > response.usage.total_tokens


def test_structured_text(client):
    assert isinstance(client.responses.parse(input="Sky?", text_format=Forecast, **GREEDY).output_parsed, Forecast)
    assert (
        respond(client, max_output_tokens=1, extra_body={"text": {"format": {"type": "json_object"}}}).output_text[0]
        == "{"
    )


def test_an_answer_that_is_cut_off_is_incomplete(client):
    options = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    options["max_output_tokens"] = respond(client, **options).usage.output_tokens - 24
    *_, last = respond(client, stream=True, **options)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [item.status for item in last.response.output] == ["incomplete"]


def test_a_chain_equals_the_whole_history_however_it_is_named(client):
    first = respond(client, instructions="Not carried over.", extra_body=THINKING)
    asked, again = {"role": "user", "content": "Rain?"}, {"role": "user", "content": "Why?"}
    histories = [
        [item.model_dump() for item in first.output],
        [{"type": "item_reference", "id": item.id} for item in first.output],
    ]
    replies = [respond(client, [asked, *each, again], max_output_tokens=8) for each in histories]
    replies.append(respond(client, "Why?", previous_response_id=first.id, max_output_tokens=8))
    assert len({(each.output_text, each.usage.input_tokens) for each in replies}) == 1
    assert client.responses.with_raw_response.delete(first.id).http_response.json()["deleted"]
    assert (
        len({respond(client, previous_response_id=each.id, max_output_tokens=1).usage.input_tokens for each in replies})
        == 1
    )


def test_what_codex_sends_besides_is_passed_over(client):
    hosted = [{"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}]
    options = {
        "tools": [{"type": "web_search"}, {"type": "local_shell"}],
        "reasoning": {"effort": "high", "summary": "auto"},
    }
    options |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a", "store": False}
    reply = respond(
        client, [*hosted, {"role": "user", "content": "Rain?"}], **options, max_output_tokens=10**6, extra_body=THINKING
    )
    assert reply.usage.input_tokens == respond(client, max_output_tokens=1).usage.input_tokens
    assert (
        reply.usage.input_tokens < respond(client, reasoning={"effort": "none"}, max_output_tokens=1).usage.input_tokens
    )
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(reply.id)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input[0].content[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "input"),
        ({"input": [{"type": "function_call", "arguments": "{}"}]}, "input[0].name"),
        ({"input": [{"type": "function_call_output", "output": [{"text": 1}]}]}, "input[0].output[0].text"),
        ({"input": [{"type": "mesage"}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_0_0"}]}, "input[0].id"),
        ({"input": [{"role": "user", "content": "a"}] * 16385}, "input"),
        ({"previous_response_id": "resp_0"}, "previous_response_id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        (
            {
                "tools": [
                    {"type": "namespace", "name": "a", "tools": [WEATHER | {"name": f"f{at}"} for at in range(257)]}
                ]
            },
            "tools",
        ),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"contains": {}}}}}, "text.format"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_field(agent_router, body, field):
    status, reply = agent_router.call(RESPONSES, {"input": "a"} | body)
    assert (status, reply["error"]["param"]) == (400, field) and field in reply["error"]["message"]


def test_stored_responses_belong_to_their_key_and_have_a_cap_and_an_expiry(keyed_agent_server):
    alice, bob = keyed_agent_server, Endpoint(keyed_agent_server.url, "bob")
    ask = {"input": "a", "max_output_tokens": 2, "regex": "ab"}
    bobs, *ids = (each.ok(RESPONSES, ask)["id"] for each in (bob, *[alice] * 4))
    assert [alice.call(f"{RESPONSES}/{each}")[0] for each in (bobs, *ids)] == [404, 404, 200, 200, 200]
    assert bob.call(f"{RESPONSES}/{bobs}")[0] == 200
    assert bob.call(f"{RESPONSES}/{ids[-1]}", method="DELETE")[0] == 404
    reference = {"type": "item_reference", "id": alice.ok(f"{RESPONSES}/{ids[-1]}")["output"][0]["id"]}
    for names_it in ({"previous_response_id": ids[-1]}, {"input": [reference]}):
        assert [each.call(RESPONSES, ask | names_it | {"store": False})[0] for each in (alice, bob)] == [200, 400]
    wait_until(lambda: alice.call(f"{RESPONSES}/{ids[-1]}")[0] == 404)
