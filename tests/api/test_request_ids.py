"""What a router and a worker do with a client's `rid`, before it is checked and when it is aborted."""

import json
import logging
import socket
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from baton import limits
from baton.http.access_log import log_request
from baton.http.routes import client_ids, shown_ids
from tests.fleets import SMALL
from tests.servers import up

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("rid", [[0.1] * 5000, [[0.1] * 5000], {"a": [0.1] * 5000}, ["r" * 5000] * 5000])
def test_an_unchecked_rid_is_never_walked_or_printed_whole(rid, caplog):
    ids = client_ids(rid, "own")
    assert len(ids) <= limits.MAX_CHOICES and max(map(len, ids)) <= limits.MAX_NAME_CHARS
    with caplog.at_level(logging.INFO, "baton"):
        log_request("/generate", "own", shown_ids(rid), 400, "400", 0)
    assert "0.1" not in caplog.messages[0] and len(caplog.messages[0]) < 1100


@pytest.mark.slow
def test_aborting_one_prompt_leaves_the_others_to_a_slow_client(tiny_model):
    # Each event repeats the answer so far, so this outgrows the buffers of any connection.
    params = {"max_new_tokens": 800, "ignore_eos": True}
    body = {"text": ["a", "b"], "rid": ["gone", "kept"], "sampling_params": params, "return_logprob": True}
    with up(tiny_model, *SMALL) as router, closing(HTTPConnection("127.0.0.1", router.port, timeout=60)) as client:
        client.connect()
        client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        client.request("POST", "/generate", json.dumps(body | {"stream": True}))
        reply = client.getresponse()
        router.ok("/abort_request", {"rid": "gone"})
        router.wait_until_idle(60)
        time.sleep(2)  # longer than an aborted request's client is given
        *_, last, done = filter(bytes.strip, reply)
        assert done == b"data: [DONE]\n"
        meta = json.loads(last.removeprefix(b"data: "))["meta_info"]
        assert (meta["id"], meta["completion_tokens"]) == ("kept", 800)
