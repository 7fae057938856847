"""Pushed tensors never have a name in TMPDIR, and their bodies are read in pieces."""

import base64
import http.client
import os
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from tests.servers import serve, wait_until

EMBEDDING, BYTES = "model.embed_tokens.weight", {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("temporary")


@pytest.fixture(scope="module")
def worker(tiny_model, temporary):
    with serve(tiny_model, "--threads=1", "--max-total-tokens=512", env=os.environ | {"TMPDIR": str(temporary)}) as one:
        yield one


def push(worker, text):
    return worker.call("/update_weights_from_tensor", {"serialized_named_tensors": text})


def test_base64_of_many_pieces(worker):
    values = torch.arange(49152 * 64).remainder(251).reshape(-1, 64).half()
    assert push(worker, base64.b64encode(save({EMBEDDING: values})).decode())[0] == 200
    assert worker.ok("/get_weights_by_name", {"name": EMBEDDING, "truncate_size": 49152}) == values.tolist()
    assert "not base64" in push(worker, "A" * (2**20 - 1) + "=AAAA")[1]["message"]


def test_a_header_that_the_model_cannot_need_is_not_parsed(worker):
    content = save({EMBEDDING: torch.ones(1)}, metadata={"padding": "x" * 2**21})
    assert "header is over" in worker.call("/update_weights_from_tensor", content, headers=BYTES)[1]["message"]


def test_a_worker_that_is_killed_during_a_push_leaves_nothing(worker, temporary):
    def upload_count():
        links = Path(f"/proc/{worker.process.pid}/fd").iterdir()
        return sum(os.path.realpath(link).startswith(str(temporary)) for link in links)

    before = upload_count()
    with closing(http.client.HTTPConnection("127.0.0.1", worker.port)) as connection:
        connection.request("POST", "/update_weights_from_tensor", bytes(2**16), BYTES | {"Content-Length": str(2**20)})
        wait_until(lambda: upload_count() > before)
        worker.process.kill()
        worker.process.wait()
    assert list(temporary.iterdir()) == []
