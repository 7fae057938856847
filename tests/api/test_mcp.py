"""A router runs a real MCP server's tools, in front of the agents' workers. tests/system/ has the HTTP transports."""

import asyncio
import json
import os
import socket
import sys
from pathlib import Path

import openai
import pytest

from baton import limits
from baton.errors import SetupError
from baton.router.mcp.config_file import read_servers
from tests.api.agents import OSLO, RESPONSES, only, openai_client
from tests.servers import Server, wait_until

STDIO = {"protocol": "stdio", "command": sys.executable, "args": ["-P", str(Path(__file__).with_name("mcp_server.py"))]}
ABSENT = {"name": "absent", "protocol": "stdio", "command": "/absent/server"}
TOOL = {"type": "mcp", "server_label": "sky", "require_approval": "never", "allowed_tools": ["forecast"]}
# The weights are random, so a regex makes the model call in every round.
CALLING = r'<[t]ool_call>\n\{"name": "sky__forecast", "arguments": \{"city": "Oslo"\}\}\n</[t]ool_call>'
OPTIONS = {"model": "tiny", "temperature": 0, "input": "Rain?", "tools": [TOOL]}


@pytest.fixture(scope="module")
def mark(tmp_path_factory):
    return tmp_path_factory.mktemp("mcp") / "mark"


@pytest.fixture(scope="module")
def router(agent_router, mark):
    path = mark.with_name("servers.yaml")
    servers = [STDIO | {"name": "sky", "envs": {"SKY": "Wet", "MARK": str(mark)}, "required": True}, ABSENT]
    path.write_text(json.dumps({"servers": servers, "pool": {"max_connections": 100}}), "utf-8-sig")
    workers = ("--prefill", agent_router.worker("prefill").url, "--decode", agent_router.worker("decode").url)
    with Server("route", *workers, "--mcp-config-path", path, env=os.environ | {"BATON_CLUSTER_KEY": "k"}) as router:
        yield router


@pytest.fixture
def client(router):
    return openai_client(router)


def calling(name):
    choice = {"type": "mcp", "server_label": "sky", "name": name}
    return OPTIONS | {"tools": [TOOL | {"allowed_tools": [name]}], "tool_choice": choice, "max_output_tokens": 150}


def test_a_call_is_run_and_answered_alike_whole_and_streamed(client):
    with client.responses.stream(**calling("forecast")) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = [event.type.removeprefix("response.") for event in events]
    assert " ".join(name for name, last in zip(names, ["", *names], strict=False) if name != last).startswith(
        "created in_progress output_item.added mcp_list_tools.in_progress mcp_list_tools.completed output_item.done "
        "output_item.added mcp_call_arguments.delta mcp_call_arguments.done mcp_call.in_progress mcp_call.completed "
        "output_item.done output_item.added"
    )
    streamed, whole = events[-1].response, client.responses.create(**calling("forecast"))
    assert [event.item.id for event in events if event.type.endswith("item.done")] == [
        each.id for each in streamed.output
    ]
    assert all(event.item_id == streamed.output[event.output_index].id for event in events if hasattr(event, "item_id"))
    for response in (streamed, whole, client.responses.retrieve(streamed.id)):
        listing, call, _ = response.output
        assert [(each.name, each.description) for each in listing.tools] == [("forecast", "Tomorrow's weather.")]
        assert (call.server_label, json.loads(call.arguments), call.output) == ("sky", {"city": "Oslo"}, "Wet in Oslo")
        assert response.output_text == whole.output_text and response.usage.output_tokens <= 150
        assert response.tools[0].type == response.tool_choice.type == "mcp"


def test_the_model_sees_the_items_as_it_would_a_functions(router, client, agent_router):
    def next_turn(server, **fields):
        response = server.ok(RESPONSES, {"temperature": 0, "max_output_tokens": 8, **fields})
        return response["usage"]["input_tokens"], [each["content"] for each in response["output"]]

    first = router.ok(RESPONSES, calling("forecast"))
    _, call, answer = first["output"]
    question, then = {"role": "user", "content": "Rain?"}, {"role": "user", "content": "And?"}
    as_function = [
        {"type": "function_call", "call_id": "a", "name": "sky__forecast", "arguments": call["arguments"]},
        {"type": "function_call_output", "call_id": "a", "output": "Wet in Oslo"},
    ]
    expected = next_turn(agent_router, input=[question, *as_function, answer, then])
    assert next_turn(router, input=[then], previous_response_id=first["id"]) == expected
    assert next_turn(router, input=[question, *first["output"], then]) == expected
    assert next_turn(router, input=[question, *({"id": each["id"]} for each in first["output"]), then]) == expected
    assert next_turn(agent_router, input=[question, *first["output"], then])[0] < expected[0]


@pytest.mark.parametrize(("max_tool_calls", "calls"), [(2, 2), (99, limits.MAX_MCP_CALLS)])
def test_a_model_that_always_calls_is_stopped(client, max_tool_calls, calls):
    response = client.responses.create(**OPTIONS, max_tool_calls=max_tool_calls, extra_body={"regex": CALLING})
    made = [each for each in response.output if each.type == "mcp_call"]
    assert [each.output for each in made[:calls]] == ["Wet in Oslo"] * calls
    assert all("as many tool calls" in each.error.message for each in made[calls:])  # in the same round as the last


def test_a_call_that_is_cut_off_is_not_run(client):
    cuts = (client.responses.create(**calling("forecast") | {"max_output_tokens": most}) for most in range(20, 150, 5))
    cut = next(each for each in cuts if len(each.output) > 1)
    assert (cut.status, cut.output[1].status, cut.output[1].output) == ("incomplete", "incomplete", None)


def test_a_call_of_the_clients_tool_ends_the_response(client):
    weather = {"type": "function", "name": "weather", "parameters": only(OSLO), "strict": True}
    options = {"tools": [TOOL, weather], "tool_choice": {"type": "function", "name": "weather"}}
    assert [each.type for each in client.responses.create(**OPTIONS | options).output] == [
        "mcp_list_tools",
        "function_call",
    ]


def test_a_failure_goes_to_the_model_and_a_lost_server_is_started_again(client):
    failed, crashed, again = (client.responses.create(**calling(name)).output for name in ("fail", "crash", "forecast"))
    assert failed[1].status == crashed[1].status == "failed" and failed[2].type == crashed[2].type == "message"
    assert "no such city" in failed[1].error.content and crashed[1].error.type == "mcp_protocol_error"
    assert again[1].output == "Wet in Oslo"


@pytest.mark.parametrize("is_aborted", [True, False])
def test_a_call_is_cancelled_by_an_abort_or_a_client_that_leaves(router, mark, is_aborted):
    with router.send_only(RESPONSES, calling("hang") | {"rid": "hanging"}) as connection:
        wait_until(mark.exists)
        if is_aborted:
            router.ok("/abort_request", {"rid": "hanging"})
            assert connection.getresponse().status == 499
    wait_until(lambda: not mark.exists())


@pytest.mark.parametrize(
    ("tool", "status", "message"),
    [
        ({"server_label": "other"}, 400, "server_label names no server"),
        ({"require_approval": "always"}, 400, "approvals are not supported"),
        ({"authorization": "a"}, 400, "authorization is not supported"),
        ({"allowed_tools": {"read_only": True}}, 400, "read_only"),
        ({"server_label": "absent"}, 502, "'absent' cannot be reached"),
    ],
)
def test_a_tool_that_cannot_be_served_is_named(client, tool, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        client.responses.create(**OPTIONS | {"tools": [TOOL | tool]}, stream=True)
    assert raised.value.status_code == status


def test_a_url_that_is_not_listed_is_not_dialled(router):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tool = TOOL | {"server_url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}
        status, body = router.call(RESPONSES, OPTIONS | {"tools": [tool]})
        assert (status, body["error"]["param"]) == (400, "tools[0].server_url")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("servers: []\nwarmup: []", "unknown field `warmup`"),
        ("servers: []\nproxy: {http: a}", "proxy is not supported"),
        ("servers: [{name: a, protocol: sse, url: 'http://a', tokn: hunter2}]", "unknown field `tokn`"),
        ("servers: [{name: a, protocol: sse, url: a/hunter2}]", "the url of 'a' is not valid"),
        ("servers: [{name: a, command: b}]", "missing required field `protocol`"),
        (json.dumps({"servers": [ABSENT, ABSENT]}), "two servers named"),
        ("servers:\n\t- token: hunter2", "line 2, is not YAML"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, content, message):
    (path := tmp_path / "servers.yaml").write_text(content)
    with pytest.raises(SetupError, match=message) as raised:
        read_servers(str(path))
    assert "hunter2" not in str(raised.value)


def test_a_required_server_must_start(tmp_path):
    from baton.router.mcp.connection import connected

    (path := tmp_path / "servers.yaml").write_text(json.dumps({"servers": [ABSENT | {"required": True}]}))
    with pytest.raises(SetupError, match="'absent' cannot be reached"):
        asyncio.run(connected(str(path)).__aenter__())
