"""Whatever a request costs is bounded. `benchmarks/stalls.py` times the same requests."""

import json
import socket
import sys
from contextlib import ExitStack, suppress

import pytest

from baton import limits
from tests.features import CHAT, COMPLETE
from tests.largest import HI, SHAPES, MemoryGrowth, calls, chat, launch, send, write_model, write_wide_model
from tests.servers import Endpoint, Server, together, wait_until

pytestmark = pytest.mark.slow

MOST_GROWTH_BYTES = 600 * 2**20
# The tokenizers library takes about 90 bytes for each character of one text.
MOST_GROWTH_BYTES_BY_SHAPE = {"text: tokenize": 2**30}
CAP_BYTES = 3 * 2**30  # of address space, which threads and allocators reserve far ahead of their use


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with launch("up", write_model(tmp_path_factory.mktemp("largest")), "--handoff=always") as server:
        yield server


@pytest.fixture(scope="module")
def wide_server(tmp_path_factory):
    with launch("up", write_wide_model(tmp_path_factory.mktemp("wide")), "--handoff=always") as server:
        yield server


@pytest.mark.system
@pytest.mark.parametrize("name", SHAPES)
def test_the_largest_request_fits_the_memory_cap(request, name):
    shape = SHAPES[name]
    server = request.getfixturevalue("wide_server" if shape.is_wide else "server")
    requests = shape.requests(shape.largest)
    with MemoryGrowth(server, CAP_BYTES) as growth:
        status, reply = send(server, requests)
    assert status == 200 or (status == 400 and shape.refusal and shape.refusal.encode() in reply), reply[:500]
    assert growth.most_bytes() < MOST_GROWTH_BYTES_BY_SHAPE.get(name, MOST_GROWTH_BYTES)
    server.ok(COMPLETE, {"prompt": [7], "max_tokens": 1})
    assert "out of rotation" not in server.log


def test_mean_pooling_has_a_limit_for_each_prompt(wide_server):
    status, refusal = wide_server.call("/v1/embeddings", {"input": [[1], [1] * 16385], "pooling": "mean"})
    assert status == 400 and "limit of 16384 for mean pooling" in str(refusal)
    assert len(wide_server.ok("/v1/embeddings", {"input": [[1] * 300] * 8, "pooling": "mean"})["data"]) == 8


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: chat(HI, calls(500_000)), limits.MAX_JSON_NODES),
        (lambda: chat(HI, **{f"k{at}": 0 for at in range(10**6)}), limits.MAX_BODY_FIELDS),
        (lambda: chat(HI, chat_template_kwargs={"a": [[]] * 4_000_000}), limits.MAX_JSON_NODES),
        (lambda: chat(HI, chat_template_kwargs={"a": [0] * 5_000_000}), limits.MAX_JSON_VALUES),
        (lambda: chat(HI, chat_template_kwargs={"a": [0] * 1_000_000}), limits.MAX_OTHER_VALUES),
    ],
    ids=["tool calls", "unknown keys", "empty lists", "numbers", "numbers outside a prompt"],
)
def test_a_body_that_would_be_slow_to_parse_is_refused(server, make, limit):
    body = json.dumps(make(), separators=(",", ":")).encode()
    for status, reply in together(lambda each: each.call(CHAT, body), [server, server.worker("decode")]):
        assert status == 400 and f"limit of {limit}" in reply["error"]["message"]


def test_one_key_takes_only_its_share_of_the_memory_for_bodies():
    code = "import baton.runtime.machine as m; m.available_memory_bytes = lambda: 0; import baton.cli; baton.cli.main()"
    router = Server("route", "--api-key=alice,bob", command=(sys.executable, "-c", code))
    alice, bob = Endpoint(router.url, "alice"), Endpoint(router.url, "bob")
    body = json.dumps({"other": [0] * 4_000_000}).encode()
    unfinished = ExitStack()

    def is_refused_beside_an_unfinished_body():
        """Of two bodies that arrive together, either may be the one to be refused."""
        connection = unfinished.enter_context(socket.create_connection(("127.0.0.1", router.port)))
        with suppress(ConnectionError):
            connection.sendall(b"POST /open_session HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer alice\r\n")
            connection.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body[:-1]))
        return alice.call("/open_session", body)[0] == 503

    try:
        wait_until(lambda: "routing at" in router.log, 60)
        with unfinished:
            wait_until(is_refused_beside_an_unfinished_body, 30)
            assert [bob.call("/open_session", body)[0], alice.call("/open_session", {})[0]] == [200, 200]
        wait_until(lambda: alice.call("/open_session", body)[0] == 200, 30)
    finally:
        router.__exit__()
