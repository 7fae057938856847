"""SGLang's own routers in front of Baton's workers, and the requests that every one of them must get right."""

import http.client
import json
import os
import sys
import time
from contextlib import closing

import numpy as np
import psutil

from baton.checkpoint.hub import find_folder
from tests.features import CHAT, CITY, COMPLETE, GENERATE, comparable, from_stream
from tests.servers import REAL_MODEL, Pair, Server, free_port, wait_until

SGLANG_ROUTER, SMG, MINI_BALANCER = "sglang-router", "smg", "mini balancer"

# Both packages install a command named `smg`, so only the module says which one starts.
_LAUNCHERS = {
    SGLANG_ROUTER: ("sglang_router.launch_router",),
    SMG: ("smg.launch_router",),
    MINI_BALANCER: ("sglang_router.launch_router", "--mini-lb"),
}
_JSON = {"Content-Type": "application/json"}  # Baton reads a body without it, and these routers do not
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}


class Router(Server):
    """Listens on loopback alone, where these routers would take every address."""

    def __init__(self, kind, prefill_url, bootstrap_port, decode_url, *flags, prefix=()):
        self.kind = kind
        super().__init__(
            *_LAUNCHERS[kind],
            *("--pd-disaggregation", "--prefill", prefill_url, bootstrap_port, "--decode", decode_url),
            *flags,
            *("--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *("--worker-startup-check-interval", 1, "--shutdown-grace-period-secs", 1),
            command=(*prefix, sys.executable, "-m"),
            env=os.environ | _OFFLINE,
        )

    def open(self, path, body=None, method=None, headers=None):
        return super().open(path, body, method, _JSON | (headers or {}))

    def ok(self, path, body=None, **options):
        """sglang-router drops the content type from a reply whose scores it has merged."""
        content = super().ok(path, body, **options)
        return json.loads(content) if isinstance(content, str) else content

    def send_only(self, path, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, json.dumps(body), _JSON)
        return closing(connection)

    def is_healthy(self):
        try:
            return self.call("/health" if self.kind == MINI_BALANCER else "/readiness")[0] == 200
        except OSError:
            return False

    def ready(self):
        super().ready()
        sockets = psutil.Process(self.process.pid).net_connections()
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        return self


def local_model():
    """The model and its flags. Over HTTP, the Rust routers would look up a worker's hub name on the hub."""
    return find_folder(REAL_MODEL), "--served-model-name", REAL_MODEL


def local_pair():
    folder, *flags = local_model()
    return Pair(folder, flags, flags)


def in_front_of(pair, kind):
    return Router(kind, pair.prefill.url, pair.bootstrap_port, pair.decode.url)


# The Rust routers round floats to 32 bits, so these have none that would change.
_SAMPLED = {"temperature": 0.75, "max_new_tokens": 6, "sampling_seed": 5}
_OPENAI = {"model": REAL_MODEL, "temperature": 0.75, "max_tokens": 6, "seed": 3}
_ASK = _OPENAI | {"messages": [{"role": "user", "content": "Name a city."}]}
_SCORES = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
REQUESTS = {
    "chat": (CHAT, _ASK),
    "chat samples": (CHAT, _ASK | {"n": 2, "logprobs": True, "top_logprobs": 2}),
    "chat schema": (
        CHAT,
        _ASK | {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
    ),
    "completion": (COMPLETE, _OPENAI | {"prompt": "Once upon a time"}),
    "completion samples": (COMPLETE, _OPENAI | {"prompt": "Once upon a time", "n": 2}),
    "completion batch": (COMPLETE, _OPENAI | {"prompt": ["Once", "Twice upon"], "n": 2}),
    "completion scores": (COMPLETE, _OPENAI | {"prompt": "The cat sat on", "logprobs": 1, "echo": True}),
    "generate": (GENERATE, {"text": "The cat sat on the mat. " * 5, "sampling_params": _SAMPLED}),
    "generate samples": (GENERATE, {"text": "A b c", "sampling_params": _SAMPLED | {"n": 2}}),
    "generate batch": (GENERATE, {"input_ids": [[3000, 3001], [4000, 4001, 4002]], "sampling_params": _SAMPLED}),
    "generate scores": (GENERATE, {"text": "The cat sat on", "sampling_params": _SAMPLED} | _SCORES),
}
ENDLESS = {"model": REAL_MODEL, "text": "Once", "sampling_params": {"max_new_tokens": 8000, "ignore_eos": True}}
TOO_LONG = {"model": REAL_MODEL, "text": "Once", "sampling_params": {"max_new_tokens": 100_000}}


def as_float32(value):
    """Baton's scores have 32 bits. The Rust routers keep those, but may print the digits beyond them otherwise."""
    if isinstance(value, dict):
        return {key: as_float32(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_float32, value))
    return np.float32(value) if isinstance(value, float) else value


def answer(endpoint, path, body, stream):
    return from_stream(path, list(endpoint.events(path, body))) if stream else endpoint.ok(path, body)


def check_answer(router, decode, plain, name, stream):
    """The plain worker's answer, from a decode worker that computed none of the prompt."""
    path, body = REQUESTS[name]
    decode.ok("/flush_cache?timeout=5")
    before = decode.stats()["computed_tokens"]
    got, expected = answer(router, path, body, stream), answer(plain, path, body, stream)
    assert as_float32(comparable(got)) == as_float32(comparable(expected))
    if path == GENERATE:
        counts = [each["meta_info"] for each in (got if isinstance(got, list) else [got])]
        assert all(each["transferred_tokens"] == each["prompt_tokens"] for each in counts)
    elif not stream:
        assert decode.stats()["computed_tokens"] - before == got["usage"]["completion_tokens"] - len(got["choices"])


def check_bad_request(router, pair):
    started = time.monotonic()
    status, reply = router.call(GENERATE, TOO_LONG)
    assert status == 400 and "context length" in str(reply) and time.monotonic() - started < 2
    wait_until(lambda: pair.prefill.is_idle() and pair.decode.is_idle(), 2)


def check_leaving(router, pair, stream):
    before = pair.decode.stats()["computed_tokens"]
    with router.send_only(GENERATE, ENDLESS | {"stream": stream}):
        wait_until(lambda: pair.decode.stats()["computed_tokens"] > before + 2)
    wait_until(lambda: pair.prefill.is_idle() and pair.decode.is_idle(), 5)
