"""Real Baton processes for tests, and ways to talk to them."""

import http.client
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

from baton.core.worker import sum_stats
from tests.checkpoints import REAL_MODEL as REAL_MODEL

BATON = (sys.executable, "-m", "baton")
# The reference: one worker on one thread that takes one whole request at a time and reuses nothing.
PLAIN_FLAGS = (
    *("--threads=1", "--max-running-requests=1", "--chunked-prefill-size=-1", "--max-total-tokens=8192"),
    *("--disable-radix-cache", "--disable-overlap-schedule", "--speculative-algorithm=NONE"),
)
# Tests run side by side, so a healthy process may wait for a core for longer than the product's timeouts allow.
_PATIENT_WORKER, _PATIENT_ROUTER = "--heartbeat-timeout=60", "--health-check-timeout-secs=60"
_PATIENT_FLAGS = {"serve": [_PATIENT_WORKER], "route": [_PATIENT_ROUTER], "up": [_PATIENT_WORKER, _PATIENT_ROUTER]}


def _own_ports():
    """A server binds its port a while after we choose it, and nobody else may take it meanwhile.

    So these lie below the kernel's ephemeral range, and each xdist worker has its own.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20000 + worker, 32768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    return random.Random().sample(ports, len(ports))


_PORTS = itertools.cycle(_own_ports())


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with suppress(OSError), socket.socket() as sock:
            sock.bind(("127.0.0.1", port))
            return port
    raise OSError("found no free port on 127.0.0.1")


def wait_until(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def together(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


class Endpoint:
    def __init__(self, url, key=None):
        self.url = url
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def open(self, path, body=None, method=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self._headers | (headers or {}), method=method)
        try:
            return urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def send_only(self, path, body):
        """A connection on which the request has gone out. Closing it is a client that leaves."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        connection.request("POST", path, json.dumps(body), self._headers)
        return closing(connection)

    def call(self, path, body=None, **options):
        """The status, and the body as JSON if it is."""
        with self.open(path, body, **options) as reply:
            content = reply.read()
            return reply.status, json.loads(content) if "json" in reply.headers.get_content_type() else content.decode()

    def ok(self, path, body=None, **options):
        status, content = self.call(path, body, **options)
        assert status == 200, content
        return content

    def events(self, path, body):
        with self.open(path, {**body, "stream": True}) as reply:
            assert reply.status == 200, reply.read()
            for line in reply:
                if line == b"data: [DONE]\n":
                    return
                if line.strip() and not line.startswith(b":"):  # a ping
                    yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError("the stream ended without [DONE]")

    def generate(self, prompt, **params):
        key = "text" if isinstance(prompt, str) else "input_ids"
        return self.ok("/generate", {key: prompt, "sampling_params": params, "return_logprob": True})

    def is_healthy(self):
        try:
            return self.call("/health")[0] == 200
        except OSError:
            return False

    @property
    def client(self):
        import openai  # `make gpu-check` does without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def stats(self):
        return sum_stats(self.ok("/server_info")["internal_states"])

    def is_idle(self):
        stats = self.stats()
        busy = ("running_requests", "waiting_requests", "sending_handoffs", "receiving_handoffs")
        return not any(stats[name] for name in (*busy, "used_pages", "used_tail_pages", "tier_copies"))

    def wait_until_idle(self, timeout_s=5):
        try:
            wait_until(self.is_idle, timeout_s)
        except AssertionError as error:
            error.add_note(str(self.ok("/server_info")))
            raise

    def workers(self, role):
        return [entry for entry in self.ok("/workers")["workers"] if entry["role"] == role]

    def worker(self, role):
        return Endpoint(self.workers(role)[0]["url"])


class Server(Endpoint):
    """One `baton` command. As a context manager, it is ready on entry and gone on exit.

    A test that waits for a frozen process to be noticed passes `patient=False`, and gets the product's timeouts.
    """

    def __init__(self, verb, *arguments, port=None, command=BATON, patient=True, **popen_options):
        timeouts = _PATIENT_FLAGS.get(verb, []) if patient else []
        if verb == "route" or any(isinstance(model, Path) for model in arguments[1:2]):
            # It needs no hub, and aiohttp would spend a tenth of the imports' time on the system's certificates.
            popen_options.setdefault("env", os.environ | {"SSL_CERT_FILE": ""})
        self.port = port or free_port()
        super().__init__(f"http://127.0.0.1:{self.port}")
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, verb, *timeouts, *map(str, arguments), "--port", str(self.port)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            **popen_options,
        )
        self._is_up = verb == "up"

    @property
    def log(self):
        with open(self._log.name, errors="replace") as log:  # noqa: PTH123
            return log.read()

    def ready(self):
        def answers():
            assert self.process.poll() is None, self.log
            return "is ready at" in self.log if self._is_up else self.is_healthy()

        wait_until(answers, 240)
        return self

    def stop(self):
        if self.process.poll() is None:
            psutil.Process(self.process.pid).resume()
            self.process.terminate()
            try:
                self.process.wait(20)
            finally:
                self.process.kill()

    def __enter__(self):
        try:
            return self.ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *exception):
        self.stop()
        log = self.log
        self._log.close()
        assert "Traceback" not in log, log[max(log.find("Traceback") - 500, 0) :][:3000]


def serve(model, *flags, **options):
    return Server("serve", "--model-path", model, "--backend", "cpu", *flags, **options)


def up(model, *flags, **options):
    return Server("up", "--model-path", model, "--backend", "cpu", "--handoff", "always", *flags, **options)


class Pair:
    """A prefill and a decode worker with no router, so that a test can play the router's part."""

    def __init__(self, model, prefill_flags=(), decode_flags=(), patient=True):
        self.bootstrap_port = free_port()
        role = ("--disaggregation-bootstrap-port", self.bootstrap_port, "--disaggregation-mode")
        self.prefill = serve(model, *role, "prefill", *prefill_flags, patient=patient)
        self.decode = serve(model, *role, "decode", *decode_flags, patient=patient)

    def fields(self):
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port, "bootstrap_room": time.time_ns()}

    def call_both(self, path, body):
        body = self.fields() | body
        return together(lambda worker: worker.call(path, body), [self.prefill, self.decode])

    def router(self, *flags, patient=True):
        workers = ("--prefill", self.prefill.url, "--decode", self.decode.url)
        return Server("route", *workers, "--handoff", "always", *flags, patient=patient)

    def __enter__(self):
        try:
            self.prefill.ready(), self.decode.ready()
        except BaseException:
            self.prefill.stop(), self.decode.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.decode.stop()
        self.prefill.__exit__()
        self.decode.__exit__()
