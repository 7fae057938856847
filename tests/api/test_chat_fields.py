"""Ordinary chat and completion requests, in the forms that clients send them."""

import json

import pytest

import baton
from tests.api.agents import FIM_TOKENS, OSLO, only
from tests.features import CHAT, COMPLETE

RAIN = [{"role": "user", "content": "Rain?"}]


@pytest.fixture(scope="module")
def reasoner(agent_model):
    with baton.Engine(agent_model, backend="cpu", max_total_tokens=2048, reasoning_parser="qwen3") as engine:
        yield engine


def tool(schema, **fields):
    return {"type": "function", "function": {"name": "weather", "parameters": schema, **fields}}


def choice(server, **fields):
    return server.ok(CHAT, {"messages": RAIN, "max_tokens": 200, "seed": 1} | fields)["choices"][0]


def token_id(server, text):
    [token] = server.ok("/tokenize", {"prompt": text})["tokens"]
    return token


@pytest.mark.parametrize(
    "demand",
    [
        {"tools": [tool(only(OSLO))], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "schema": only(OSLO)}},
    ],
    ids=["required", "response_format"],
)
def test_a_reasoning_model_may_think_before_a_demanded_answer(reasoner, agent_router, demand):
    bias = {token_id(agent_router, text): value for text, value in (("<", 50), ("t", 75), ("h", 100))}
    message = reasoner.chat(RAIN, logit_bias=bias, max_tokens=12, **demand)["choices"][0]["message"]
    assert message["reasoning_content"].startswith("hh")


@pytest.mark.parametrize(
    "odd", [{"pattern": "^(?=.*a).+$"}, {"uniqueItems": True}, {"type": "any"}, {"$ref": "other.json"}]
)
def test_a_tool_that_is_not_strict_fails_no_request(agent_router, odd):
    tools = [tool({"properties": {"a": odd}})]
    assert choice(agent_router, tools=tools, parallel_tool_calls=False, max_tokens=2)["finish_reason"] == "length"


def test_a_strict_tool_is_refused_with_the_keyword_and_its_place(agent_router):
    tools = [tool({"properties": {"a": {"pattern": "^(?=.*a).+$"}}}, strict=True)]
    status, reply = agent_router.call(
        CHAT, {"messages": RAIN, "tools": tools, "response_format": {"type": "json_object"}}
    )
    assert (status, reply["error"]["param"]) == (400, "tools") and "pattern at #/properties/a" in reply["error"][
        "message"
    ]


def test_a_second_call_that_is_cut_off_leaves_the_first_whole(agent_router):
    fields = {
        "tools": [tool(only(OSLO))],
        "tool_choice": "required",
        "logit_bias": {token_id(agent_router, "<|end_turn|>"): -100},
    }
    found = choice(agent_router, **fields, max_tokens=160)
    [call] = found["message"]["tool_calls"]
    assert (json.loads(call["function"]["arguments"]), found["message"]["content"], found["finish_reason"]) == (
        OSLO,
        None,
        "length",
    )


def test_tools_leave_min_tokens_working(agent_router):
    fields = {"tools": [tool(only(OSLO))], "logit_bias": {token_id(agent_router, "<|end_turn|>"): 100}, "min_tokens": 5}
    assert agent_router.ok(CHAT, {"messages": RAIN, **fields})["usage"]["completion_tokens"] == 6


def test_other_servers_spellings(agent_router):
    assert choice(agent_router, top_p=0, model="default", max_tokens=9) == choice(
        agent_router, temperature=0, max_tokens=9
    )
    assert agent_router.ok("/v1/models/default")["id"] == "tiny"
    prompts = [
        agent_router.ok("/tokenize", {"messages": [*RAIN, {"role": "assistant", "content": "Yes", key: "Hm"}]})[
            "tokens"
        ]
        for key in ("reasoning", "reasoning_content", "unknown")
    ]
    assert prompts[0] == prompts[1] != prompts[2]


def test_tokenize_takes_a_chat(agent_router):
    def text(**fields):
        tokens = agent_router.ok("/tokenize", {"messages": RAIN, **fields})["tokens"]
        return agent_router.ok("/detokenize", {"tokens": tokens, "skip_special_tokens": False})["text"]

    assert (
        text()
        == text(add_generation_prompt=False) + "<|turn|>assistant\n"
        == "<|turn|>user\nRain?<|end_turn|><|turn|>assistant\n"
    )
    assert (
        agent_router.call("/tokenize", {"messages": RAIN, "prompt": "a"})[0]
        == agent_router.call("/tokenize", {})[0]
        == 400
    )


def test_suffix_fills_in_the_middle(agent_router):
    prefix, suffix, middle, pad = FIM_TOKENS
    greedy = {"temperature": 0, "logprobs": 0, "max_tokens": 4}
    filled = agent_router.ok(COMPLETE, greedy | {"prompt": "def f(", "suffix": "):"})
    assert (
        filled["choices"]
        == agent_router.ok(COMPLETE, greedy | {"prompt": f"{prefix}def f({suffix}):{middle}"})["choices"]
    )
    forged = agent_router.ok(
        COMPLETE, {"prompt": "def f(", "suffix": f"):{middle}", "logit_bias": {token_id(agent_router, pad): 100}}
    )
    assert forged["usage"]["prompt_tokens"] > filled["usage"]["prompt_tokens"] + 5
    assert (forged["choices"][0]["text"], forged["choices"][0]["finish_reason"]) == ("", "stop")


def test_an_engine_chats(agent_model):
    fields = {"tools": [tool(only(OSLO))], "tool_choice": "required", "parallel_tool_calls": False}
    with baton.Engine(agent_model, backend="cpu", max_total_tokens=2048) as engine:
        [call] = engine.chat(RAIN, **fields)["choices"][0]["message"]["tool_calls"]
        *chunks, last = engine.chat(RAIN, stream=True, stream_options={"include_usage": True}, **fields)
        with pytest.raises(baton.RequestError, match="max_token is not an option"):
            engine.chat(RAIN, max_token=1)
    pieces = [
        each["function"]["arguments"] for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert json.loads(call["function"]["arguments"]) == json.loads("".join(pieces)) == OSLO and last["usage"]
