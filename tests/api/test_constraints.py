"""Each spelling of a constraint is honoured or refused by name, on every route that generates."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import baton
from tests.servers import serve, up

pytestmark = pytest.mark.fast

SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
AS_SCHEMA, DIGITS = r'\{"a": 7\}', "[0-9]{3}"
GBNF, LARK = "root ::= [0-9] [0-9] [0-9]", "start: /[0-9]{3}/"
CHOICES = ["a/b|c", "(é.*)\n", '"\\ #']
AS_CHOICE = "|".join(map(re.escape, CHOICES))
ROUTES = ("/generate", "/v1/completions", "/v1/chat/completions")


@pytest.fixture(scope="module")
def split(tiny_model):
    with up(tiny_model, "--max-total-tokens", 4096) as server:
        yield server


def ask(server, route, fields):
    if route == "/generate":
        return server.call(route, {"text": "a", "sampling_params": {"max_new_tokens": 24, "seed": 0} | fields})
    body = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 24, "seed": 0}
    return server.call(route, body | fields)


def text_of(reply):
    choice = reply["choices"][0] if "choices" in reply else reply
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": SCHEMA}, AS_SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, AS_SCHEMA),
        ({"guided_json": SCHEMA, "guided_whitespace_pattern": ""}, r'\{"a":7\}'),
        ({"guided_regex": DIGITS}, DIGITS),
        ({"guided_choice": CHOICES}, AS_CHOICE),
        ({"guided_choice": ["a/b|c (é.*)\n\\"]}, re.escape("a/b|c (é.*)\n\\")),
        ({"guided_choice": [str(number) for number in range(5000)]}, r"\d{1,4}"),
        ({"guided_grammar": GBNF}, DIGITS),
        ({"guided_grammar": LARK}, DIGITS),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True, "regex": None}}, AS_SCHEMA),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": r"\t"}}, r'(?=.*\t)\t*\{\t*"a"\t*:\t*7\t*\}'),
        ({"structured_outputs": {"json_object": True}}, r"\{.*"),
        ({"structured_outputs": {"regex": DIGITS}, "guided_regex": DIGITS}, DIGITS),
        ({"structured_outputs": {"choice": CHOICES}}, AS_CHOICE),
        ({"structured_outputs": {"grammar": GBNF}}, DIGITS),
        ({"guided_decoding": {"regex": DIGITS}}, DIGITS),
        ({"grammar": GBNF}, DIGITS),
        ({"grammar": "", "json_schema": SCHEMA}, AS_SCHEMA),
        ({"grammar": {"type": "regex", "value": DIGITS}}, DIGITS),
        ({"grammar": {"type": "json", "value": SCHEMA}}, AS_SCHEMA),
        ({"format": SCHEMA}, AS_SCHEMA),
        ({"format": "json"}, r"\{.*"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, AS_SCHEMA),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, AS_SCHEMA),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}}, AS_SCHEMA),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, AS_SCHEMA),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, AS_SCHEMA),
    ],
)
def test_honoured(split, fields, pattern):
    if "whitespace_pattern" in fields.get("structured_outputs", {}):
        fields = fields | {"logit_bias": {split.ok("/tokenize", {"prompt": "\t"})["tokens"][0]: 100}}
    for route in ROUTES:
        status, reply = ask(split, route, fields)
        assert status == 200 and re.fullmatch(pattern, text_of(reply), re.DOTALL), (route, reply)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": ""}, "guided_regex is empty"),
        ({"guided_choice": []}, "guided_choice is empty"),
        ({"guided_choice": ["a" * 1000] * 300}, "guided_choice is over the limit"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex and guided_choice cannot be combined"),
        ({"guided_json": {"items": {"contains": {}}}}, "contains at #/items"),
        ({"guided_json": '{"const": ' + "[" * 200 + "]" * 200 + "}"}, "guided_json's JSON is nested deeper"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar is not a grammar"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"structured_outputs": {"json": {}, "disable_additional_properties": True}}, "disable_additional_properties"),
        ({"structured_outputs": {"schema": SCHEMA}}, "unknown field `schema`"),
        ({"grammar": GBNF, "grammar_lazy": True}, "grammar_lazy is not supported"),
        ({"bad_words": ["a"]}, "bad_words is not supported"),
        ({"allowed_token_ids": [0]}, "allowed_token_ids is not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, 'under the key "schema"'),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "cannot be text"),
        ({"response_format": {"type": "structural_tag"}}, "structural_tag"),
        ({"extra_body": {"guided_regex": "a"}}, "extra_body.guided_regex is not read there"),
        ({"nvext": {"guided_json": {}}}, "nvext.guided_json is not read there"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(split, fields, words):
    for route in ROUTES:
        status, reply = ask(split, route, fields)
        assert status == 400 and words in reply["error"]["message"], (route, reply)


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/generate", {"text": "a", "regex": "a"}, "regex"),
        ("/generate", {"text": "a", "parameters": {"grammar": {"type": "regex", "value": "a"}}}, "parameters.grammar"),
        ("/v1/completions", {"prompt": "a", "sampling_params": {"regex": "a"}}, "sampling_params.regex"),
    ],
)
def test_in_the_wrong_place(split, route, body, field):
    status, reply = split.call(route, body)
    assert (status, reply["error"]["param"]) == (400, field)


def test_a_grammar_that_ends_on_the_last_token_is_complete(split):
    for pattern, finish in (("7", "stop"), ("77", "length")):
        reply = split.ok("/v1/completions", {"prompt": "a", "regex": pattern, "max_tokens": 1})
        assert reply["choices"][0]["finish_reason"] == finish


@pytest.mark.parametrize("default_timeout_s", [None, 3600])
def test_in_an_engine(tiny_model, default_timeout_s, request):
    """Programs that download often set a default timeout, and then each new socket is non-blocking.

    A shutdown that waited for that timeout would outlast the test's own.
    """
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    socket.setdefaulttimeout(default_timeout_s)
    with baton.Engine(tiny_model, backend="cpu", max_total_tokens=1024) as engine:
        assert engine.generate("a", {"guided_choice": CHOICES})["text"] in CHOICES


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--pp-size", 2)], ids=["overlapped", "pipelined"])
def test_retraction_and_pauses_change_no_answer(tiny_model, flags):
    bodies = [
        {"prompt": "a", "max_tokens": 100, "seed": seed, "ignore_eos": True} | ({"regex": "[a-z ]+"} if seed else {})
        for seed in range(6)
    ]
    with serve(tiny_model, "--max-total-tokens", 256, *flags) as worker, ThreadPoolExecutor(len(bodies)) as pool:
        expected = [text_of(worker.ok("/v1/completions", body)) for body in bodies]
        replies = [pool.submit(worker.ok, "/v1/completions", body) for body in bodies]
        while wait(replies, 0.1).not_done:
            worker.ok("/pause_generation", {"mode": "retract"})
            worker.ok("/continue_generation", {})
        assert [text_of(reply.result()) for reply in replies] == expected
        assert worker.stats()["retractions"]
        worker.wait_until_idle()
