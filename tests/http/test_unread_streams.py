"""A client that stops reading holds nobody up once its request is aborted."""

import json
import socket
import time
from contextlib import contextmanager

import pytest

from tests.servers import serve, up, wait_until

# Each event repeats the answer so far, so this outgrows the buffers of any connection.
LONG = {
    "text": "a",
    "sampling_params": {"max_new_tokens": 1500, "ignore_eos": True},
    "return_logprob": True,
    "stream": True,
}
DROPPED = "dropped since the client was not reading"


@pytest.fixture(scope="module", params=[serve, up])
def server(request, tiny_model):
    with request.param(tiny_model, "--threads=1", "--max-total-tokens=4096") as server:
        yield server


@contextmanager
def unread_stream(server):
    body = json.dumps(LONG).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", server.port))
        client.sendall(
            b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        client.recv(1)
        server.wait_until_idle(60)
        time.sleep(0.5)  # for the buffers to fill
        yield


@pytest.mark.parametrize("path", ["/abort_request", "/pause_generation"])
def test_an_abort_ends_a_blocked_write(server, path):
    drops = server.log.count(DROPPED)
    with unread_stream(server):
        server.ok(path, {"abort_all": True})
        wait_until(lambda: server.log.count(DROPPED) == drops + 1)
        wait_until(lambda: server.ok("/server_info")["active_calls"] == 0)
    server.ok("/continue_generation", b"")


def test_an_update_that_aborts_does_not_wait_for_the_client(server, tiny_model):
    with unread_stream(server):
        update = {"model_path": str(tiny_model), "abort_all_requests": True, "weight_version": "2"}
        assert server.ok("/update_weights_from_disk", update)["success"]
        assert server.generate("a", max_new_tokens=1)["meta_info"]["weight_version"] == "2"
