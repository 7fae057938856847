"""Every feature gives the plain worker's answer, batched with the others, overlapped, split and streamed."""

import json

import pytest

from tests.features import FEATURES, comparable, from_stream
from tests.servers import together


@pytest.fixture(scope="module")
def expected(plain):
    return {name: comparable(plain.ok(*feature)) for name, feature in FEATURES.items()}


@pytest.fixture(scope="module")
def answers(server):
    return dict(zip(FEATURES, together(lambda feature: server.ok(*feature), FEATURES.values()), strict=True))


@pytest.mark.parametrize("name", FEATURES)
def test_in_one_batch(answers, expected, name):
    assert comparable(answers[name]) == expected[name]


@pytest.mark.parametrize(
    "name", [name for name, (path, _) in FEATURES.items() if "embed" not in path and "encode" not in path]
)
def test_streamed(server, expected, name):
    path, body = FEATURES[name]
    events = list(server.events(path, body | {"stream_options": {"include_usage": True}}))
    assert comparable(from_stream(path, events)) == expected[name]


def test_each_sequence_of_a_batch_has_its_own_transfer(split):
    prompts = [[43000 + number] * (3 + number) for number in range(3)]
    answers = split.ok("/generate", {"input_ids": prompts, "sampling_params": {"n": 2, "max_new_tokens": 2}})
    assert [answer["meta_info"]["transferred_tokens"] for answer in answers] == [3, 3, 4, 4, 5, 5]


def test_samples_share_one_prefill(server, split):
    prefill = split.worker("prefill") if server is split else server
    before = prefill.stats()["computed_tokens"]
    server.ok("/generate", {"input_ids": list(range(44000, 44161)), "sampling_params": {"n": 8, "max_new_tokens": 1}})
    assert prefill.stats()["computed_tokens"] - before == 160 + 8


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Go"}], "max_completion_tokens": 9}),
        ("/v1/completions", {"prompt": "Go", "max_tokens": 9}),
        ("/generate", {"text": "Go", "sampling_params": {"max_new_tokens": 9, "min_new_tokens": 9}}),
    ],
)
def test_prefill_samples_one_token_under_every_name_of_the_limit(split, path, body):
    prefill = split.worker("prefill")
    before = prefill.stats()["computed_tokens"]
    reply = split.ok(path, body | {"cache_salt": json.dumps(path)})
    assert prefill.stats()["computed_tokens"] - before == (reply.get("usage") or reply["meta_info"])["prompt_tokens"]
