"""The routes as their clients use them, on one worker and through the split."""

import subprocess

import openai
import pytest

from tests.servers import BATON, REAL_MODEL, together, wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"


def complete(server, prompt=COUNTING, **options):
    return server.client.completions.create(model=REAL_MODEL, prompt=prompt, **{"temperature": 0, **options})


def test_chat_streamed_and_whole(server):
    ask = {"model": REAL_MODEL, "messages": QUESTION, "temperature": 0}
    whole = server.client.chat.completions.create(**ask)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    *chunks, last = server.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_completions_take_text_or_token_ids(server):
    whole = complete(server, max_tokens=6, echo=True, logprobs=0)
    assert whole.choices[0].text == f"{COUNTING} 6, 7,"
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 6)
    scored = server.ok("/generate", {"text": COUNTING, "return_logprob": True, "logprob_start_len": 0})
    token_ids = [token for _, token, _ in scored["meta_info"]["input_token_logprobs"]]
    pieces = [chunk.choices[0].text for chunk in complete(server, token_ids, max_tokens=6, stream=True)]
    assert pieces == [" ", "6", ",", " ", "7", ","]


def test_generate_streams_the_growing_answer(server):
    body = {"text": COUNTING, "sampling_params": {"temperature": 0, "max_new_tokens": 3}, "return_logprob": True}
    events, whole = list(server.events("/generate", body)), server.ok("/generate", {**body, "model": "ignored"})
    assert [event["text"] for event in events] == [" ", " 6", " 6,"]
    assert [event["meta_info"]["finish_reason"] for event in events] == [None, None, {"type": "length", "length": 3}]
    assert events[-1]["meta_info"]["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"]
    assert [token for _, token, _ in whole["meta_info"]["output_token_logprobs"]] == whole["output_ids"]


def test_a_stop_string_across_tokens_is_never_sent(server):
    whole = complete(server, max_tokens=30, stop=["7, 9", ", 8"])
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (" 6, 7", "stop")
    assert (
        "".join(chunk.choices[0].text for chunk in complete(server, max_tokens=30, stop=", 8", stream=True)) == " 6, 7"
    )


def test_stop_token_ids_and_ignore_eos(server):
    comma = server.generate(COUNTING, temperature=0, max_new_tokens=3)["output_ids"][2]
    stopped = server.generate(COUNTING, temperature=0, stop_token_ids=[comma])
    assert (stopped["text"], stopped["meta_info"]["finish_reason"]) == (" 6", {"type": "stop", "matched": comma})
    ask = {"messages": QUESTION, "temperature": 0, "max_tokens": 40}
    assert server.ok("/v1/chat/completions", ask)["usage"]["completion_tokens"] < 40
    assert server.ok("/v1/chat/completions", {**ask, "ignore_eos": True})["usage"]["completion_tokens"] == 40


def test_each_sampling_option_takes_effect(server):
    def text(**params):
        return server.generate("The cat sat. The cat sat. The", max_new_tokens=12, **params)["text"]

    greedy, hot = text(temperature=0), {"temperature": 2, "sampling_seed": 1}
    assert text(**hot) == text(**hot) != text(**hot | {"sampling_seed": 2})
    assert text(temperature=2) != text(temperature=2)
    assert text(**hot, top_k=1) == text(**hot, top_p=1e-6) == text(**hot, min_p=1) == greedy != text(**hot)
    for penalty in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
        assert text(temperature=0, **{penalty: 2}) != greedy


def test_unseeded_prompts_of_one_request_draw_apart(server):
    reply = complete(server, ["Once upon a time"] * 3, temperature=2, max_tokens=10)
    assert len({choice.text for choice in reply.choices}) == 3


def test_text_offsets_count_characters_that_span_tokens_once(server):
    logprobs = complete(server, "é😀 a", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert (logprobs.tokens[-1], logprobs.text_offset[-1]) == (" a", 2)


def test_models_health_and_workers(split, unified):
    for server in (split, unified):
        assert [model.id for model in server.client.models.list()] == [REAL_MODEL]
        assert server.is_healthy()
    workers = split.ok("/workers")["workers"]
    assert [(worker["role"], worker["healthy"]) for worker in workers] == [("prefill", True), ("decode", True)]
    assert len({worker["pid"] for worker in workers}) == 2


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/completions", {}, "prompt"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": [1, 10**6]}, "prompt"),
        ("/v1/completions", {"prompt": [-1]}, "prompt[0]"),
        ("/v1/completions", {"prompt": [1] * 9000}, "prompt"),
        ("/v1/completions", {"prompt": "a" * 2_000_000}, "prompt"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 9000}, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "temperature": -1, "stream": True}, "temperature"),
        ("/v1/completions", {"prompt": "a", "top_p": "high"}, "top_p"),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": [10**6]}, "stop_token_ids"),
        ("/v1/chat/completions", {"messages": []}, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ("/v1/completions", {"prompt": [1] * 8000, "n": 9, "echo": True, "logprobs": 99}, "logprobs"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"1": 1000}}, "logit_bias"),
        ("/generate", {}, "text"),
        ("/generate", {"text": "a", "sampling_params": {"min_p": 2}}, "sampling_params.min_p"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, path, body, field):
    status, reply = server.call(path, body)
    assert (status, reply["error"]["param"], reply["error"]["type"]) == (400, field, "invalid_request_error")
    assert field in reply["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 10**5])
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert server.call("/v1/completions", body)[0] == 400


def test_an_unknown_model_is_a_404(server):
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        server.client.chat.completions.create(model="gpt-4", messages=QUESTION)


def test_unknown_fields_and_nulls_are_ignored(server):
    body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 3, "log_metrics": True, "stop": None, "top_p": None}
    assert server.ok("/v1/completions", body)["choices"][0]["text"] == " 6,"


def test_the_router_drops_a_clients_bootstrap_fields(split):
    body = {"input_ids": [4242], "bootstrap_host": 5, "bootstrap_room": "x", "sampling_params": {"max_new_tokens": 1}}
    assert split.ok("/generate", body)["meta_info"]["transferred_tokens"] == 1


def test_streams_go_on_beside_bad_requests(server):
    expected = complete(server, max_tokens=30).choices[0].text
    text = ""
    for chunk in complete(server, max_tokens=30, stream=True):
        assert server.call("/v1/completions", {"prompt": [10**6]})[0] == 400
        text += chunk.choices[0].text
    assert text == expected


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("prompt_tokens", [8, 4000])
def test_a_client_that_leaves_frees_every_worker(server, split, stream, prompt_tokens):
    workers = [split.worker("prefill"), split.worker("decode")] if server is split else [server]
    before = sum(worker.stats()["computed_tokens"] for worker in workers)

    def leave(number):
        body = {"prompt": [2000 + number] * prompt_tokens, "max_tokens": 4000, "ignore_eos": True, "stream": stream}
        with server.send_only("/v1/completions", body):
            wait_until(lambda: workers[-1].stats()["used_pages"])

    together(leave, range(3))
    wait_until(lambda: all(worker.is_idle() for worker in workers), 5)
    assert sum(worker.stats()["computed_tokens"] for worker in workers) - before < 4000


def test_baton_chat_keeps_the_conversation(split):
    command = [*BATON, "chat", "--url", split.url, "--temperature", "0", "--max-tokens", "24"]
    messages, expected = [], ""
    for question in ("Name a colour.", "Another?"):
        messages.append({"role": "user", "content": question})
        reply = split.ok("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 24})
        messages.append(reply["choices"][0]["message"])
        expected += messages[-1]["content"] + "\n"
    lines = "Name a colour.\nAnother?\n"
    assert subprocess.run(command, input=lines, capture_output=True, text=True, check=True).stdout == expected
