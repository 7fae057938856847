"""The real hub client against a hub on loopback, in subprocesses because it reads settings at import."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.checkpoints import write_tiny_llama

COMMIT = "c0ffee00" * 5
OPEN_CHECKPOINT = """
import sys
from baton.errors import SetupError
from baton.models.checkpoint import open_checkpoint
try:
    print(*sorted(path.name for path in open_checkpoint(sys.argv[1]).folder.iterdir()))
except SetupError as error:
    print(error)
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/")
        files = self.server.files
        if name == "gated":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif name != "tiny":
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif rest[:1] == ["tree"]:
            entries = [
                {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for file, data in files.items()
            ]
            self.reply(200, json.dumps(entries).encode(), {})
        elif rest[:1] != ["resolve"]:
            siblings = [{"rfilename": file} for file in files]
            summary = {"id": "owner/tiny", "sha": self.server.listed_commit, "siblings": siblings}
            self.reply(200, json.dumps(summary).encode(), {})
        elif rest[-1] in files:
            self.reply(200, files[rest[-1]], {"ETag": hashlib.sha1(files[rest[-1]]).hexdigest()})
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, files, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.home, self.paths = files, home, []
        self.listed_commit = COMMIT

    def open(self, name, **settings):
        """The files of the opened checkpoint, or the refusal."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        endpoint = f"http://127.0.0.1:{self.server_port}"
        environment |= {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(self.home),
            "no_proxy": "127.0.0.1",
            **settings,
        }
        command = [sys.executable, "-c", OPEN_CHECKPOINT, name]
        [line] = subprocess.check_output(command, env=environment, text=True).splitlines()
        return line


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=100, sharded=True)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path):
    with Hub(files | {"pytorch_model.bin": b"1", "consolidated.safetensors": b"2"}, tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_needed_files_are_fetched_and_only_once(hub, files):
    assert hub.open("owner/tiny").split() == sorted(files)
    hub.paths.clear()
    assert hub.open("owner/tiny").split() == sorted(files)
    assert hub.paths == ["/api/models/owner/tiny/revision/main"]


def test_all_files_come_from_one_commit_though_the_branch_moves(hub, files):
    hub.listed_commit = "deadbeef" * 5
    assert hub.open("owner/tiny").split() == sorted(files)
    assert [folder.name for folder in hub.home.glob("hub/*/snapshots/*")] == [COMMIT]


def test_an_interrupted_download_is_completed(hub, files):
    hub.open("owner/tiny")
    next(hub.home.glob("hub/*/snapshots/*/model-*.safetensors")).unlink()
    assert hub.open("owner/tiny").split() == sorted(files)


def test_an_unsupported_architecture_is_refused_before_its_weights(hub):
    hub.files["config.json"] = b'{"architectures": ["BertModel"]}'
    assert "architecture 'BertModel'" in hub.open("owner/tiny")
    assert not any("safetensors" in path for path in hub.paths)


@pytest.mark.parametrize(("prefix", "message"), [("config", "has no config.json"), ("model", "not read .bin")])
def test_a_repository_that_lacks_files(hub, prefix, message):
    hub.files = {name: data for name, data in hub.files.items() if not name.startswith(prefix)}
    assert message in hub.open("owner/tiny")


@pytest.mark.parametrize(("name", "message"), [("owner/typo", "Check the spelling"), ("owner/gated", "is gated")])
def test_a_repository_that_is_not_given_out(hub, name, message):
    assert message in hub.open(name)


def test_no_network(hub):
    assert "the hub cannot be reached" in hub.open("owner/tiny", HF_HUB_OFFLINE="1")
