"""OpenAI's routes through the real client, with every reply checked against its types."""

import json
import re
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from tests.features import TOOLS
from tests.servers import REAL_MODEL

WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": REAL_MODEL, "temperature": 0}


class Forecast(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    sky: Literal["clear", "cloudy"]


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


def chat(client, messages=WEATHER, **options):
    return client.chat.completions.create(messages=messages, **GREEDY | {"max_tokens": 60} | options)


def test_parse_and_the_streaming_helper_give_one_object(client):
    parsed = (
        client.chat.completions.parse(messages=WEATHER, response_format=Forecast, **GREEDY).choices[0].message.parsed
    )
    with client.chat.completions.stream(messages=WEATHER, response_format=Forecast, **GREEDY) as stream:
        assert "content.done" in [event.type for event in stream]
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Forecast)


def test_json_object(client):
    messages = [{"role": "user", "content": 'Answer with the JSON {"ok": true}'}]
    assert isinstance(
        json.loads(chat(client, messages, response_format={"type": "json_object"}).choices[0].message.content), dict
    )


def test_nothing_follows_a_complete_grammar(client):
    reply = chat(client, extra_body={"regex": r"\d{2}/C", "ignore_eos": True})
    assert re.fullmatch(r"\d{2}/C", reply.choices[0].message.content)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 4)


def test_a_named_call_through_the_helper_and_back(client):
    tool = openai.pydantic_function_tool(Forecast, name="forecast")
    named = {"tools": [*TOOLS, tool], "tool_choice": {"type": "function", "function": {"name": "forecast"}}}
    with client.chat.completions.stream(messages=WEATHER, **named, **GREEDY) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "forecast")
    assert Forecast.model_validate_json(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "Sunny, 21 C"}]}
    assert chat(client, [*WEATHER, choice.message, result], tools=TOOLS, tool_choice="none").choices[0].message.content


def test_every_tool_choice(client):
    def called(**options):
        reply = chat(client, tools=TOOLS, **options)
        return [call.function.name for call in reply.choices[0].message.tool_calls or ()], reply.usage.prompt_tokens

    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOLS[1]]}}
    assert called(tool_choice=subset, parallel_tool_calls=False)[0] == ["get_time"]
    assert len(called(tool_choice="required", parallel_tool_calls=False)[0]) == 1
    assert len(called(parallel_tool_calls=False)[0]) <= 1
    assert called(tool_choice="none") == ([], chat(client).usage.prompt_tokens)
    assert called(tool_choice="auto")[1] > called(tool_choice="none")[1] + 50


def test_calls_that_the_model_chooses_are_streamed_by_index(client):
    call = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    strict = [{"type": "function", "function": {"name": "get_time", "strict": True}}]
    # A finished turn in the format, and then the start of another, is enough for a small model to go on alike.
    shown = [*WEATHER, {"role": "assistant", "content": f"{call}\n{call}"}] * 3 + WEATHER
    chunks = list(chat(client, shown, tools=strict, stream=True, max_tokens=120))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or () if call.id]
    assert [(call.index, call.function.name) for call in calls] == [(0, "get_time"), (1, "get_time")]
    assert len({call.id for call in calls}) == 2


def test_reasoning_is_separated(client):
    forced = {"regex": "<think>\nHmm, rain\\.\n</think>\n\nIt rains\\."}
    message = chat(client, extra_body=forced).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm, rain.", "It rains.")
    for options, pieces in [({}, range(2, 99)), ({"stream_reasoning": False}, [1])]:
        deltas = [chunk.choices[0].delta for chunk in chat(client, stream=True, extra_body=forced | options)]
        thoughts = [delta.reasoning_content for delta in deltas if hasattr(delta, "reasoning_content")]
        assert "".join(thoughts) == "Hmm, rain." and len(thoughts) in pieces
    assert (
        chat(client, extra_body=forced | {"separate_reasoning": False}).choices[0].message.content.startswith("<think>")
    )


def test_message_forms_are_their_plain_text(client):
    rich = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]},
        {"role": "user", "content": "Hi", "name": "ada"},
        {"role": "assistant", "content": None, "refusal": "No."},
        *WEATHER,
    ]
    plain = [{"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "Hi"}]
    plain += [{"role": "assistant", "content": "No."}, *WEATHER]
    assert (
        chat(client, rich, logprobs=True, max_tokens=3).choices
        == chat(client, plain, logprobs=True, max_tokens=3).choices
    )


def test_continue_final_message_and_template_kwargs(client):
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    assert (
        chat(client, begun, max_tokens=3, extra_body={"continue_final_message": True}).choices[0].message.content
        == " 5,"
    )
    bare = chat(client, max_tokens=1, extra_body={"chat_template_kwargs": {"add_generation_prompt": False}})
    assert bare.usage.prompt_tokens < chat(client, max_tokens=1).usage.prompt_tokens


def test_logprobs_spell_the_answer(client):
    choice = chat(client, logprobs=True, top_logprobs=3, extra_body={"regex": "é😀 ok"}).choices[0]
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == "é😀 ok"
    for entry in choice.logprobs.content:
        tops = [top.logprob for top in entry.top_logprobs]
        assert tops == sorted(tops, reverse=True) and len(tops) == 3 and entry.logprob <= tops[0]


def test_bias_min_tokens_and_cached_usage(client):
    ending = {"logit_bias": {"2": 100}, "messages": [{"role": "user", "content": "word " * 40}]}
    assert chat(client, **ending).usage.completion_tokens == 1
    usage = chat(client, **ending, extra_body={"min_tokens": 5}).usage
    assert usage.completion_tokens == 6
    assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16


def test_prompt_scores_are_whole_when_the_prompt_is_cached(server):
    body = {"prompt": "All work and no play. " * 9, "echo": True, "logprobs": 1, "max_tokens": 0}
    cold, cached = (server.ok("/v1/completions", body) for _ in range(2))
    scores = cached["choices"][0]["logprobs"]["token_logprobs"]
    assert cached["choices"] == cold["choices"] and cached["choices"][0]["text"] == body["prompt"]
    assert len(scores) == cached["usage"]["prompt_tokens"] and scores[0] is None and None not in scores[1:]


def test_embeddings_as_floats_and_base64(server):
    create = server.client.embeddings.create
    texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose in 1994."]
    packed, listed = (
        create(model=REAL_MODEL, input=texts),
        create(model=REAL_MODEL, input=texts, encoding_format="float"),
    )
    vectors = np.array([entry.embedding for entry in packed.data])
    assert np.array_equal(vectors, [entry.embedding for entry in listed.data])
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2]
    short = create(model=REAL_MODEL, input=texts[0], dimensions=8).data[0].embedding
    np.testing.assert_allclose(short, vectors[0, :8] / np.linalg.norm(vectors[0, :8]), rtol=1e-5)


def test_one_model_by_name(client):
    assert client.models.retrieve(REAL_MODEL).id == REAL_MODEL
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4")
