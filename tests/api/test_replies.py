"""From tokens to a reply, through the split: offsets, stops, spaces, aborts, and the size of what is asked for."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from transformers import AutoTokenizer

from baton.http import frames
from tests.features import CHAT, COMPLETE, GENERATE
from tests.sentencepiece_model import LONG_PIECE, VOCABULARY, write_model
from tests.servers import up, wait_until

pytestmark = pytest.mark.fast

HELLO = [{"role": "user", "content": "Hello"}]
THE, CAT = VOCABULARY["▁The"], VOCABULARY["▁cat"]
PAIR = {"a": True, "b": "c."}
PAIR_SCHEMA = {"type": "object", "properties": {name: {"const": value} for name, value in PAIR.items()}}
PAIR_SCHEMA |= {"required": list(PAIR), "additionalProperties": False}
STOPS = {"stop": [",", "."], "stop_token_ids": [VOCABULARY[":"]]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="module")
def router(model):
    with up(model, "--served-model-name", "tiny") as server:
        yield server


def chat(server, **fields):
    """The message and the finish reason, which a stream must give too."""
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 200, **fields}
    [choice] = server.ok(CHAT, body)["choices"]
    chunks = [event["choices"][0] for event in server.events(CHAT, body)]
    for name in ("content", "reasoning_content"):
        assert "".join(chunk["delta"].get(name, "") for chunk in chunks) == (choice["message"].get(name) or "")
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    return choice["message"], choice["finish_reason"]


def placed_tokens(server, **fields):
    """A completion's text and its tokens with their offsets, which a stream must give too."""
    body = {"echo": True, "logprobs": 1, "temperature": 0, **fields}
    [choice] = server.ok(COMPLETE, body)["choices"]
    chunks, scores = [event["choices"][0] for event in server.events(COMPLETE, body)], choice["logprobs"]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    assert {name: [each for chunk in chunks for each in chunk["logprobs"][name]] for name in scores} == scores
    assert all(top is None or token in top for token, top in zip(scores["tokens"], scores["top_logprobs"], strict=True))
    return choice["text"], list(zip(scores["tokens"], scores["text_offset"], strict=True))


def test_each_token_is_at_its_offset(router):
    two_cats = {"logit_bias": {CAT: 100}, "max_tokens": 2}
    assert placed_tokens(router, prompt="The", **two_cats) == (
        "The cat cat",
        [("<s>", 0), ("The", 0), (" cat", 3), (" cat", 7)],
    )
    assert placed_tokens(router, prompt=[1, THE], **two_cats)[1][:3] == [("<s>", 0), (" The", 3), (" cat", 7)]
    assert placed_tokens(router, prompt=[THE], **two_cats)[1] == [("The", 0), (" cat", 3), (" cat", 7)]
    assert placed_tokens(router, prompt="The", echo=False, **two_cats) == (" cat cat", [(" cat", 0), (" cat", 4)])


def test_offsets_of_split_characters_and_of_tokens_that_are_left_out(router):
    text, tokens = placed_tokens(router, prompt="Theé", regex="éxabcd", stop="abc")
    assert (text, [offset for _, offset in tokens]) == ("Theééx", [0, 0, 3, 3, 4, 4, 5, 6, 6, 6])
    skipped = {"prompt": "The", "logit_bias": {1: 100}, "max_tokens": 2}
    assert placed_tokens(router, **skipped) == ("The", [("<s>", 0), ("The", 0), ("<s>", 3), ("<s>", 3)])
    assert placed_tokens(router, **skipped, skip_special_tokens=False)[1][2:] == [("<s>", 3), ("<s>", 6)]


def test_a_chat_is_decoded_as_transformers_does(router, model):
    decode = AutoTokenizer.from_pretrained(model).decode
    for piece in ("▁The", "▁▁", "<0x20>", "e"):
        forced = {"logit_bias": {VOCABULARY[piece]: 100}, "max_tokens": 2}
        assert chat(router, **forced)[0]["content"] == decode([VOCABULARY[piece]] * 2)


def test_an_answer_that_continues_a_text_keeps_its_space(router):
    begun, one_cat = [*HELLO, {"role": "assistant", "content": "The"}], {"logit_bias": {CAT: 100}, "max_tokens": 1}
    assert chat(router, messages=begun, continue_final_message=True, **one_cat)[0]["content"] == " cat"
    assert chat(router, regex=" cat")[0]["content"] == " cat"
    assert router.ok(COMPLETE, {"prompt": "The", **one_cat})["choices"][0]["text"] == " cat"
    assert router.generate("The", logit_bias={CAT: 100}, max_new_tokens=1)["text"] == " cat"


def test_stops_do_not_cut_json(router):
    response_format = {"type": "json_schema", "json_schema": {"name": "pair", "schema": PAIR_SCHEMA}}
    no_thinking = {VOCABULARY["{"]: 100}  # which the template would allow first
    message, finish = chat(router, response_format=response_format, logit_bias=no_thinking, **STOPS)
    assert (json.loads(message["content"]), finish) == (PAIR, "stop")
    completion = router.ok(COMPLETE, {"prompt": "a", "max_tokens": 99, "json_schema": PAIR_SCHEMA, **STOPS})
    assert json.loads(completion["choices"][0]["text"]) == PAIR
    assert json.loads(router.generate("a", json_schema=PAIR_SCHEMA, **STOPS)["text"]) == PAIR


def test_stops_do_not_cut_an_enforced_call(router):
    tools = [{"type": "function", "function": {"name": "f", "parameters": PAIR_SCHEMA}}]
    call_or_regex = {
        "regex": "x",
        "logit_bias": {VOCABULARY["x"]: -100, VOCABULARY["<0x78>"]: -100},
        "stop": [",", "l"],
    }
    for options in ({"tool_choice": "required", **STOPS}, call_or_regex):
        message, finish = chat(router, tools=tools, parallel_tool_calls=False, **options)
        assert (json.loads(message["tool_calls"][0]["function"]["arguments"]), finish) == (PAIR, "tool_calls")


def test_stops_cut_the_answer_and_not_the_reasoning(router):
    forced = {"regex": r"<think>a\. b\.</think>\n\nc\. d", "stop": [".", "\n"]}
    assert chat(router, **forced) == ({"role": "assistant", "reasoning_content": "a. b.", "content": "c"}, "stop")
    assert chat(router, **forced, separate_reasoning=False)[0]["content"] == "<think>a. b.</think>\n\nc"
    opened = {"chat_template_kwargs": {"thinks": True}, "logit_bias": {CAT: 100}, "max_tokens": 2, "stop": "cat"}
    assert chat(router, **opened) == ({"role": "assistant", "reasoning_content": "cat cat", "content": ""}, "length")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the completions route, by the client
@pytest.mark.parametrize("is_direct", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_an_aborted_answer_is_an_error_that_is_not_retried(router, is_direct, stream, route):
    decode = router.worker("decode")
    server = decode if is_direct else router
    client = server.client.with_options(max_retries=2)
    options = {"model": "tiny", "stream": stream, "max_tokens": 2000, "n": 32, "extra_body": {"ignore_eos": True}}

    def ask():
        if route == "chat":
            return list(client.chat.completions.create(messages=HELLO, **options))
        return list(client.completions.create(prompt="The", **options))

    decode.wait_until_idle()
    computed_tokens = decode.stats()["computed_tokens"]
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        wait_until(lambda: decode.stats()["computed_tokens"] > computed_tokens + 64)
        server.ok("/abort_request", {"abort_all": True})
        with pytest.raises(openai.APIError, match="aborted") as raised:
            asking.result()
    assert raised.value.body["code"] == 499


def test_ids_of_another_tokenizer_name_langchains_setting(router):
    with pytest.raises(openai.BadRequestError, match=r"outside the vocabulary.*check_embedding_ctx_length=False"):
        router.client.embeddings.create(model="tiny", input=[[9906, 1917]])


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (
            CHAT,
            {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 128, "max_tokens": 999, "ignore_eos": True},
            "logprobs of the answers come to more than the limit of 4194304",
        ),
        (
            GENERATE,
            {"text": ["a"] * 8, "return_hidden_states": True}
            | {"sampling_params": {"n": 128, "min_new_tokens": 300, "max_new_tokens": 400}},
            "hidden states of the answers are over the limit of 16777216",
        ),
        (COMPLETE, {"prompt": [[1] * 140_000], "n": 128}, "over the limit of 16777216"),
        (COMPLETE, {"prompt": [[VOCABULARY[LONG_PIECE]] * 2000] * 8, "n": 128, "echo": True}, "limit of 67108864"),
        (GENERATE, {"input_embeds": [[[0.5] * 64, [0.5] * 63]]}, "a row of 64 numbers"),
    ],
    ids=["logprobs", "hidden states", "prompt tokens", "echo", "input_embeds"],
)
def test_what_is_certain_to_pass_a_limit_is_refused_at_once(router, path, body, words):
    status, reply = router.call(path, body)
    assert status == 400 and words in reply["error"]["message"]


def test_an_answer_that_could_pass_the_limit_and_does_not_is_served(router):
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "logit_bias": {2: 100}}
    assert [len(choice["logprobs"]["content"]) for choice in router.ok(CHAT, body)["choices"]] == [1] * 128


@pytest.mark.slow
def test_an_answer_that_passes_the_limit_fails_even_if_nobody_reads_it(router):
    decode, params = router.worker("decode"), {"n": 64, "max_new_tokens": 2000, "logit_bias": {CAT: 100}}
    body = {"text": "a", "return_logprob": True, "token_ids_logprob": [THE] * 1024, "sampling_params": params}
    status, reply = router.call(GENERATE, body)
    assert status == 400 and "limit of 4194304" in reply["error"]["message"]
    decode.wait_until_idle()
    computed_tokens = decode.stats()["computed_tokens"]
    with router.send_only(GENERATE, body | {"stream": True}):
        wait_until(lambda: decode.stats()["computed_tokens"] > computed_tokens and decode.is_idle(), 30)
        assert decode.stats()["computed_tokens"] - computed_tokens < 2 * 4194304 / 1024


@pytest.mark.slow
def test_memory_stays_near_the_replys_size_and_is_given_back(router):
    def memory_bytes(pid, name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    relay, decode = router.process.pid, router.workers("decode")[0]["pid"]
    before = {}
    for pid in (relay, decode):
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before[pid] = memory_bytes(pid, "VmRSS")
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 128, "max_tokens": 64, "ignore_eos": True}
    with router.open(CHAT, body) as reply:
        content = reply.read()
    assert content.count(b'"logprob":') == 128 * 64 * 129
    assert memory_bytes(decode, "VmHWM") - before[decode] < len(content)
    assert memory_bytes(relay, "VmHWM") - before[relay] < 2 * len(content)
    wait_until(lambda: all(memory_bytes(each, "VmRSS") - before[each] < len(content) / 2 for each in before))


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_reply_is_the_same_in_fragments(router, stream):
    body = {"input_ids": [THE, CAT] * 300, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 100}
    body |= {"return_hidden_states": True, "return_prompt_token_ids": True}
    body |= {"sampling_params": {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}}
    decode = router.worker("decode")
    relayed, direct = (
        list(server.events(GENERATE, body))[-1] if stream else server.ok(GENERATE, body) for server in (router, decode)
    )
    assert relayed["prompt_token_ids"] == body["input_ids"]
    for name, length in [("input_top_logprobs", 600), ("output_top_logprobs", 3), ("hidden_states", 3)]:
        assert relayed["meta_info"][name] == direct["meta_info"][name] and len(direct["meta_info"][name]) == length
    with decode.open(GENERATE, body | {"stream": stream}, headers={"Accept": frames.CONTENT_TYPE}) as reply:
        sizes = [len(frames.encode(frame)) for frame in frames.take(bytearray(reply.read()))]
    assert max(sizes) < 2**19 < 2**21 < sum(sizes)
