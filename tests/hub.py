"""A model hub on loopback, with the one repository owner/tiny."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee00" * 5
OPEN_CHECKPOINT = """
import sys
from baton.errors import SetupError
from baton.checkpoint.checkpoint import open_checkpoint
try:
    checkpoint = open_checkpoint(sys.argv[1], "auto", sys.argv[2] or None)
    print(eval(sys.argv[3]))
except SetupError as error:
    print(error)
"""
FILE_NAMES = "' '.join(sorted(str(each.relative_to(checkpoint.path)) for each in checkpoint.path.rglob('*.*')))"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.paths.append(self.path)
        hub.tokens.add(self.headers["Authorization"])
        _, name, *rest = map(unquote, self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/"))
        kind, revision, *file_path = rest or ["revision", "main"]
        self.commit = hub.refs.get(revision, revision)
        files, file = hub.commits.get(self.commit), "/".join(file_path)
        if hub.fault == "hang":
            hub.closing.wait()
        elif hub.fault:
            self.reply(hub.fault, b"<html>", {})
        elif name == "gated":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif name != "tiny":
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif files is None:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif kind == "tree":
            entries = [
                {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for file, data in files.items()
            ]
            self.reply(200, json.dumps(entries).encode(), {})
        elif kind != "resolve":
            summary = {"id": "owner/tiny", "sha": self.commit, "siblings": [{"rfilename": file} for file in files]}
            hub.refs |= hub.later_refs
            self.reply(200, json.dumps(summary).encode(), {})
        elif file in files:
            self.reply(200, files[file], {"ETag": hashlib.sha1(files[file]).hexdigest()})
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "X-Repo-Commit": self.commit, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, files, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commits, self.refs, self.home = {COMMIT: files}, {"main": COMMIT}, home
        self.later_refs = {}  # take effect once a revision has been resolved
        self.fault = None  # "hang", or the status of every reply
        self.paths, self.tokens, self.closing = [], set(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def environment(self, **settings):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        endpoint = f"http://127.0.0.1:{self.server_port}"
        return environment | {"HF_ENDPOINT": endpoint, "HF_HOME": str(self.home), "no_proxy": "127.0.0.1", **settings}

    def open(self, name, revision="", show=FILE_NAMES, **settings):
        """The value of `show`, or the refusal. In a subprocess, because the client reads its settings at import."""
        command = [sys.executable, "-c", OPEN_CHECKPOINT, name, revision, show]
        [line] = subprocess.check_output(command, env=self.environment(**settings), text=True).splitlines()
        return line
