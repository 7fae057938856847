"""Limits, refusals and keys."""

import re
import time
from pathlib import Path

import pytest

from baton import limits
from baton.config import AccessConfig
from baton.errors import RequestError
from baton.http.access import AccessControl
from tests.features import ASK, CHAT, COMPLETE, GENERATE, TOOLS
from tests.servers import Endpoint, serve, up, wait_until

ADMIN_PATHS = ["/flush_cache", "/pause_generation", "/continue_generation"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, ASK | {"n": 10**9}, "n is over the limit of 128"),
        (CHAT, ASK | {"logprobs": True, "top_logprobs": 10**6}, "top_logprobs is over the limit of 128"),
        (CHAT, ASK | {"stop": ["a"] * 65}, "stop is over the limit of 64"),
        (CHAT, ASK | {"regex": "a" * 300_000}, "regex is over the limit of 262144"),
        (CHAT, ASK | {"metadata": nested(200)}, "deeper than the limit of 128"),
        (COMPLETE, {"prompt": ["a"] * 2000}, "limit of 1024"),
        (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, "limit of 1024 choices"),
        (COMPLETE, {"prompt": "a", "logit_bias": {"99999": 1}}, "logit_bias names token 99999"),
        (COMPLETE, {"prompt": "a", "min_tokens": 9, "max_tokens": 3}, "min_tokens of 9"),
        (GENERATE, {"text": "a", "return_logprob": True, "token_ids_logprob": [99999]}, "token_ids_logprob names"),
        (GENERATE, {"input_ids": [[1] * 8000] * 2, "return_hidden_states": True}, "limit of 8388608"),
        (GENERATE, {"input_embeds": [[1.0, 2.0]]}, "input_embeds must have a row of 576"),
        (GENERATE, {"text": ["a", "b"], "rid": ["x"]}, "rid has 1 entries for 2"),
        (COMPLETE, {"prompt": ["a b " * 150_000] * 20}, "limit of 8388608 characters"),
        (COMPLETE, {"prompt": ["a b " * 10_000] * 200}, "too many for the context length"),
        ("/detokenize", {"tokens": [1] * 3_000_000}, "limit of 2097152 token ids"),
        (CHAT, {"messages": [{"role": "tool", "content": "x" * 900}] * 8000}, "far over the context length"),
        (CHAT, {"messages": [{"role": "tool", "content": "x" * 900}] * 16000}, "limit of 8388608 characters in all"),
        (COMPLETE, {"prompt": "a", "regex": "a", "min_tokens": 2}, "min_tokens cannot be combined"),
        (GENERATE, {"text": "a", "session_params": {"rid": "x"}}, "session_params.id is required"),
        (CHAT, ASK | {"regex": "("}, "regex is not a grammar"),
        (CHAT, ASK | {"ebnf": "root ::= missing"}, "ebnf is not a grammar"),
        (CHAT, ASK | {"regex": "a", "ebnf": 'root ::= "a"'}, "regex and ebnf cannot be combined"),
        (GENERATE, {"text": "a", "sampling_params": {"json_schema": "{"}}, "json_schema is not valid JSON"),
        (
            GENERATE,
            {"text": "a", "sampling_params": {"json_schema": '{"type": "wish"}'}},
            "json_schema is not a grammar",
        ),
        (CHAT, ASK | {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not in tools"),
        (CHAT, ASK | {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "no image_url.url"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "AA"}]}]}, "only text"),
        (GENERATE, {"text": "a", "image_data": "AA"}, "this model reads only text"),
        (CHAT, ASK | {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, ASK | {"reasoning_effort": "high"}, "reasoning_effort means nothing"),
        (COMPLETE, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        (COMPLETE, {"prompt": "a", "best_of": 3}, "best_of is not supported"),
        (GENERATE, {"text": "a", "lora_path": "x"}, "lora_path names 'x', which is not loaded"),
        (GENERATE, {"text": "a", "sampling_params": {"stop_regex": "x"}}, "stop_regex is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(server, path, body, words):
    status, reply = server.call(path, body)
    assert status == 400 and words in reply["error"]["message"]


@pytest.mark.parametrize("link", [lambda ref: ref, lambda ref: {"items": ref}], ids=["alias", "array"])
def test_the_longest_chain_of_rules_does_not_overflow_the_stack(unified, link):
    chain = {f"{n}": link({"$ref": f"#/$defs/{n + 1}"}) for n in range(6000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"6000": {"type": "null"}}}
    assert unified.call(COMPLETE, {"prompt": "a", "json_schema": schema, "max_tokens": 3})[0] in (200, 400)
    rules = "\n".join(["start: r0", *(f"r{n}: r{n + 1}" for n in range(18000)), 'r18000: "a"'])
    assert unified.call(COMPLETE, {"prompt": "a", "ebnf": rules})[0] in (200, 400)
    assert unified.is_healthy()


def test_brackets_in_strings_are_not_nesting(server):
    assert server.ok("/tokenize", {"prompt": '\\"[{' * 300, "other": nested(100)})["count"]


def test_a_body_over_the_limit_is_refused_unread(server):
    status, reply = server.call(COMPLETE, b"", headers={"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
    assert status == 413 and str(limits.MAX_BODY_BYTES) in reply["error"]["message"]


@pytest.mark.fast
def test_the_docs_table_has_every_limit():
    table = (Path(__file__).parents[2] / "docs/security.md").read_text().partition("## Limits")[2]
    documented = {name: int(value.replace(",", "")) for value, name in re.findall(r"\| ([\d,]+) \| `(MAX_\w+)`", table)}
    assert documented == {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}


@pytest.mark.parametrize("launch", [serve, up])
def test_caps_on_the_queue_and_on_sessions(tiny_model, launch):
    flags = "--max-queued-requests 2 --max-running-requests 1 --max-sessions 1 --session-idle-timeout 1"
    with launch(tiny_model, *flags.split(), "--schedule-policy", "lpm") as server:
        worker = server if launch is serve else server.worker("decode")
        assert "--schedule-policy lpm" in server.call(GENERATE, {"text": "a", "priority": 1})[1]["error"]["message"]
        server.ok("/pause_generation", b"")
        with server.send_only(COMPLETE, {"prompt": "a", "n": 3}):
            wait_until(lambda: worker.stats()["waiting_requests"] == 3)
            with server.open(COMPLETE, {"prompt": "a"}) as reply:
                assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
                assert b"--max-queued-requests" in reply.read()
        first = server.ok("/open_session", {})
        with server.open("/open_session", {}) as reply:
            assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        time.sleep(1.1)
        server.ok("/open_session", {})
        assert server.call(GENERATE, {"text": "a", "session_params": {"id": first}})[0] == 400


@pytest.mark.parametrize("launch", [serve, up])
def test_keys_guard_routes_and_show_nowhere(tiny_model, launch):
    with launch(
        tiny_model, "--api-key", "s3cret-user", "--admin-api-key", "s3cret-admin", "--log-level", "debug"
    ) as server:
        workers = Endpoint(server.url, "s3cret-user").ok("/workers")["workers"] if launch is up else []
        for url in (server.url, *(worker["url"] for worker in workers)):
            anyone, wrong, user, admin = (Endpoint(url, key) for key in (None, "s3cret", "s3cret-user", "s3cret-admin"))
            assert [each.call(COMPLETE, {"prompt": "a"})[0] for each in (anyone, wrong, user, admin)] == [
                401,
                401,
                200,
                200,
            ]
            assert [each.call("/abort_request", {"rid": "x"})[0] for each in (anyone, user, admin)] == [401, 200, 200]
            for path in ADMIN_PATHS:
                assert [each.call(path, {"rid": "x"})[0] for each in (anyone, user, admin)] == [401, 401, 200]
            for path in (
                "/drain",
                "/undrain",
                "/set_role",
                *(["/workers", "/remove_worker"] if workers and url == server.url else []),
            ):
                assert user.call(path, {})[0] == 401
            assert [anyone.call(path)[0] for path in ("/health_generate", "/metrics", "/server_info")] == [
                200,
                200,
                401,
            ]
            assert "s3cret" not in str([user.ok("/server_info"), user.ok("/openapi.json"), wrong.call("/v1/models")])
        assert "s3cret" not in server.log


@pytest.mark.fast
def test_off_loopback_state_changes_need_an_admin_key():
    guard = AccessControl(AccessConfig(api_key="user"), "0.0.0.0")
    guard.check_key("inference", "Bearer user")
    with pytest.raises(RequestError, match="--admin-api-key") as refusal:
        guard.check_key("admin", "Bearer user")
    assert refusal.value.status == 403
