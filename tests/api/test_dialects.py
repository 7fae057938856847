"""What holds in all three dialects alike: the tokens, failover, errors in a stream, pings and CORS."""

import json
from contextlib import ExitStack

import anthropic
import openai
import pytest

from tests.api.agents import (
    CONTEXT_TOKENS,
    FLAGS,
    MESSAGES,
    OSLO,
    RESPONSES,
    anthropic_client,
    in_each_dialect,
    only,
    openai_client,
    read_events,
    without_ids,
)
from tests.features import CHAT
from tests.servers import Server, serve, together, wait_until
from tests.text.chat.templates import END

LONG_SCHEMA = only({"note": 0}) | {"properties": {"note": {"type": "string", "pattern": "^[a-z]{1200}$"}}}
LONG_CALLS = in_each_dialect(LONG_SCHEMA, with_history=False, is_required=True)


def arguments_in(events):
    pieces = [
        call["function"]["arguments"]
        for each in events
        for choice in each.get("choices", ())
        for call in choice["delta"].get("tool_calls", ())
    ]
    pieces += [each["delta"] for each in events if each.get("type") == "response.function_call_arguments.delta"]
    pieces += [each["delta"]["partial_json"] for each in events if each.get("type") == "content_block_delta"]
    return "".join(pieces)


def test_one_conversation_gives_the_same_tokens(agent_router):
    """A random model's sampled text depends on every token of its prompt."""
    bodies, limit = in_each_dialect(only(OSLO)), {"max_tokens": 40, "max_output_tokens": 40, "seed": 7}
    limit["logit_bias"] = {agent_router.ok("/tokenize", {"prompt": END})["tokens"][0]: -100}
    chat, response, message = (agent_router.ok(path, body | limit) for path, body in bodies.items())
    tokens = agent_router.ok("/tokenize", bodies[CHAT])["tokens"]
    texts = {
        chat["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
    }
    assert len(texts) == 1 and len(texts.pop()) > 20
    counts = [len(tokens), chat["usage"]["prompt_tokens"], response["usage"]["input_tokens"]]
    assert counts == [agent_router.ok(f"{MESSAGES}/count_tokens", bodies[MESSAGES])["input_tokens"]] * 3
    whole_pages = (len(tokens) - 1) // 16 * 16
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == whole_pages
    assert message["usage"]["cache_read_input_tokens"] == whole_pages


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_prompt_over_the_context_has_the_words_that_clients_look_for(agent_router, path):
    messages = [{"role": "user", "content": "~" * CONTEXT_TOKENS}]
    status, reply = agent_router.call(path, {"messages": messages, "input": messages, "max_tokens": 1})
    assert status == 400 and reply["error"]["message"].startswith("the prompt is too long: ")


def test_a_worker_killed_within_a_calls_arguments_leaves_each_stream_whole(agent_model):
    with ExitStack() as stack:
        workers = [serve(agent_model, *FLAGS) for _ in range(4)]
        router = Server("route", "--worker-urls", *(each.url for each in workers))
        for server in (*workers, router):
            stack.callback(server.stop)
        for server in (*workers, router):
            stack.enter_context(server)
        wait_until(lambda: all(each["healthy"] for each in router.ok("/workers")["workers"]))
        stored = router.ok(RESPONSES, {"input": "Hi", "max_output_tokens": 2})
        for path, body in LONG_CALLS.items():
            body = body | {"stream": True, "seed": 1}
            with router.open(path, body) as reply:
                events = []
                for event in read_events(reply):
                    events.append(event)
                    if len(events) == 90:
                        assert 0 < len(arguments_in(events)) < 200
                        [busy] = [each for each in workers if each.stats()["running_requests"]]
                        busy.process.kill()
                        workers.remove(busy)
            with router.open(path, body) as reply:
                assert without_ids(events) == without_ids(list(read_events(reply)))
            assert len(json.loads(arguments_in(events))["note"]) == 1200
            if path == RESPONSES:
                assert len({each["item_id"] for each in events if "item_id" in each}) == 1
                assert router.ok(f"{RESPONSES}/{events[0]['response']['id']}") == events[-1]["response"]
        assert router.log.count("is to be resumed") == 3
        assert router.ok(f"{RESPONSES}/{stored['id']}") == stored


@pytest.mark.parametrize("is_direct", [False, True])
def test_a_failure_in_a_stream_is_the_dialects_own_event(agent_router, is_direct):
    server = agent_router.worker("decode") if is_direct else agent_router
    options = {"model": "tiny", "stream": True}

    def abort_within(stream):
        next(events := iter(stream))
        server.ok("/abort_request", {"abort_all": True})
        return list(events)

    with pytest.raises(anthropic.APIStatusError, match="aborted"):
        abort_within(anthropic_client(server).messages.create(**LONG_CALLS[MESSAGES], **options))
    with pytest.raises(openai.APIError, match="aborted"):
        abort_within(openai_client(server).responses.create(**LONG_CALLS[RESPONSES], **options))
    with server.open(RESPONSES, LONG_CALLS[RESPONSES] | options) as reply:
        events = abort_within(read_events(reply))
    assert [each["sequence_number"] for each in events] == list(range(1, len(events) + 1))
    assert [each["type"] for each in events[-2:]] == ["error", "response.failed"]
    openai.types.responses.ResponseFailedEvent.model_validate(events[-1])


def test_a_silent_stream_gets_pings(agent_router):
    bodies, worker = in_each_dialect(only(OSLO), is_required=True), agent_router.worker("decode")
    cases = [(server, path) for server in (agent_router, worker) for path in bodies]
    agent_router.ok("/pause_generation", {"mode": "in_place"})
    try:
        replies = together(lambda case: case[0].open(case[1], bodies[case[1]] | {"stream": True}), cases)
        assert [reply.readline() for reply in replies] == [b": ping\n", b": ping\n", b"event: ping\n"] * 2
    finally:
        agent_router.ok("/continue_generation", {})
    for reply in replies:
        with reply:
            assert json.loads(arguments_in(list(read_events(line for line in reply if b"ping" not in line)))) == OSLO


def test_only_an_allowed_origin_gets_cors(keyed_agent_server, agent_router):
    def preflight(server, origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key,content-type"}
        with server.open(MESSAGES, method="OPTIONS", headers={"Origin": origin, **asking}) as reply:
            return reply.headers["Access-Control-Allow-Origin"], reply.headers["Access-Control-Allow-Headers"]

    page = "https://app.example"
    assert preflight(keyed_agent_server, page) == (page, "x-api-key, content-type")
    assert preflight(keyed_agent_server, "https://other.example") == preflight(agent_router, page) == (None, None)
    for body in ({"input": "a", "max_output_tokens": 1, "stream": True}, {}):
        with keyed_agent_server.open(RESPONSES, body, headers={"Origin": page}) as reply:
            assert reply.headers["Access-Control-Allow-Origin"] == page
