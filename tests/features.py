"""A request for each feature, and how to compare their answers."""

import json

CHAT, COMPLETE, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
ASK = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}], "max_tokens": 24, "seed": 3}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "The weather now.", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]
SAMPLED = {"max_new_tokens": 12, "sampling_seed": 5}
SCORES = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5, 9], "return_text_in_logprobs": True}

FEATURES = {
    "chat samples": (CHAT, ASK | {"n": 3, "logprobs": True, "top_logprobs": 2, "presence_penalty": 1}),
    "chat schema": (CHAT, ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}),
    "chat tools": (CHAT, ASK | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 80, "n": 2, "stop": "\n"}),
    "chat stop": (CHAT, ASK | {"stop": ["e ", "s,"], "min_tokens": 4}),
    "prompt list": (
        COMPLETE,
        {"prompt": ["Once", "Twice upon"], "n": 2, "sampling_seed": 1, "logprobs": 1, "echo": True},
    ),
    "scores only": (COMPLETE, {"prompt": "The cat sat on the mat. " * 5, "max_tokens": 0, "logprobs": 3, "echo": True}),
    "bias": (COMPLETE, {"prompt": "Once", "temperature": 0, "logit_bias": {"2": 100}, "min_tokens": 5}),
    "regex": (COMPLETE, {"prompt": "Call", "regex": r"\(\d{3}\) \d{4}", "seed": 2, "frequency_penalty": 1}),
    "one grammar token": (COMPLETE, {"prompt": "Yes?", "regex": "(yes|no)!", "max_tokens": 1, "seed": 2}),
    "ebnf": (GENERATE, {"text": "Sum", "sampling_params": SAMPLED | {"ebnf": 'root ::= [1-9] ("+" [1-9]){2}'}}),
    "batch": (
        GENERATE,
        {"text": ["A b c", "Dé 😀"], "sampling_params": [SAMPLED, SAMPLED | {"n": 2}], "logprob_start_len": 1} | SCORES,
    ),
    "hidden states": (GENERATE, {"text": "A b c", "sampling_params": SAMPLED, "return_hidden_states": True}),
    "input embeds": (
        GENERATE,
        {"input_embeds": [[0.01 * (n % 7)] * 576 for n in range(20)], "sampling_params": SAMPLED},
    ),
    "embeddings": ("/v1/embeddings", {"input": ["One", "Two words " * 20], "pooling": "mean"}),
    "encode": ("/encode", {"text": "Two words " * 20}),
}

# These tell of one run, and not of the answer.
_OF_THE_RUN = {"id", "created", "object", "e2e_latency", "cached_tokens", "transferred_tokens", "num_retractions"}
_OF_THE_RUN |= {
    f"spec_{each}" for each in ("verify_ct", "draft_token_num", "accept_token_num", "accept_rate", "accept_length")
}


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key not in _OF_THE_RUN and item is not None}
    return list(map(comparable, value)) if isinstance(value, list | tuple) else value


def from_stream(path, events):
    """The whole answer that a client would put together. Each choice must finish once, with its last event."""
    if path == GENERATE:
        assert sum(bool(event["meta_info"]["finish_reason"]) for event in events) == len(
            {e.get("index") for e in events}
        )
        latest = {event.pop("index", None): event for event in map(dict, events)}
        return latest.get(None) or [latest[index] for index in sorted(latest)]
    choices = {}
    for piece in (piece for event in events for piece in event["choices"]):
        choice = choices.setdefault(piece["index"], {"index": piece["index"]})
        assert "finish_reason" not in choice
        for call in piece.get("delta", {}).get("tool_calls", ()):
            _add(choice.setdefault("calls", {}).setdefault(call["index"], {}), _without(call, "index"))
        piece = piece | ({"delta": _without(piece["delta"], "tool_calls")} if "delta" in piece else {})
        _add(choice, {key if key != "delta" else "message": item for key, item in piece.items() if key != "index"})
    for choice in choices.values():
        calls = choice.pop("calls", {})
        assert list(calls) == list(range(len(calls)))
        if (
            calls
            and choice["finish_reason"] == "length"
            and not _is_json(calls[len(calls) - 1]["function"]["arguments"])
        ):
            calls.popitem()  # only a stream has the call that was cut off
        if calls:
            choice["message"] |= {"tool_calls": list(calls.values()), "content": choice["message"]["content"] or None}
    return {**events[-1], "choices": [choices[index] for index in sorted(choices)]}


def _add(whole, piece):
    for key, item in piece.items():
        if isinstance(item, dict):
            _add(whole.setdefault(key, {}), item)
        elif item is not None:
            whole[key] = whole[key] + item if key in whole else item


def _without(fields, name):
    return {key: item for key, item in fields.items() if key != name}


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
