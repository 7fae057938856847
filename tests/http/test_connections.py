"""Clients that send nothing, read nothing, or come in greater numbers than there are descriptors."""

import http.client
import json
import resource
import select
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import grpc
import psutil
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from baton.http import frames
from tests.servers import Server, free_port, serve, up, wait_until

pytestmark = pytest.mark.slow

TIMEOUT_S = 2
IMPATIENT = (
    *(sys.executable, "-c"),
    f"from baton import limits; limits.MAX_SILENCE_SECONDS = limits.MAX_UNREAD_SECONDS = {TIMEOUT_S}\n"
    "from baton.cli import main; main()",
)
HOARDING = (
    *(sys.executable, "-c"),
    """
import contextlib, os, signal
from baton.cli import main
hoard = []
def take_all_descriptors(*_):
    with contextlib.suppress(OSError):
        while True:
            hoard.append(open(os.devnull))
    print("took them all", flush=True)
signal.signal(signal.SIGUSR1, take_all_descriptors)
signal.signal(signal.SIGUSR2, lambda *_: hoard.clear())
main()
""",
)
SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 2}}
SCORED = {"input_ids": [5, 6, 7], "return_logprob": True, "top_logprobs_num": 100}
LONG = SCORED | {"sampling_params": {"max_new_tokens": 200, "ignore_eos": True}, "stream": True}
HALF_HEAD = b"POST /generate HTTP/1.1\r\nHost: localhost\r\n"
HALF_BODY = HALF_HEAD + b"Content-Length: 100\r\n\r\n{"


def limit_descriptors():
    """As `ulimit -n 256`, with a soft limit that is lower still."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 256))


def connect(port):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.settimeout(20)
    sock.connect(("127.0.0.1", port))
    return sock


def send(port, body, path="/generate", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.sock = connect(port)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers or {})
    return connection


def is_closed(sock, timeout_s=0):
    """By the server, found out without reading."""
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(1000 * timeout_s))


def outlast_the_timeouts(server):
    with connect(server.port) as silent:
        assert is_closed(silent, 20)
    time.sleep(TIMEOUT_S / 2)


@contextmanager
def flood(port, first_bytes, count=260):
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(connect(port)).sendall(first_bytes)
        yield


@pytest.fixture(scope="module")
def bootstrap_port():
    return free_port()


@pytest.fixture(scope="module")
def impatient(tiny_model, bootstrap_port):
    """A split whose processes time out in seconds."""
    role = ("--disaggregation-bootstrap-port", bootstrap_port, "--disaggregation-mode")
    with ExitStack() as stack:
        servers = {name: serve(tiny_model, *role, name, command=IMPATIENT) for name in ("prefill", "decode")}
        for server in servers.values():
            stack.callback(server.stop)
        workers = [f"--{name}={stack.enter_context(server).url}" for name, server in servers.items()]
        yield servers | {
            "router": stack.enter_context(Server("route", *workers, "--handoff=always", command=IMPATIENT))
        }


@pytest.fixture(scope="module")
def cramped(tiny_model):
    with up(tiny_model, preexec_fn=limit_descriptors) as server:
        yield server


def test_silent_half_sent_and_trickled_heads_time_out(impatient, bootstrap_port):
    with ExitStack() as stack:
        silent, half_sent, trickling = [], [], []
        for port in (impatient["router"].port, impatient["decode"].port, bootstrap_port):
            used = stack.enter_context(closing(send(port, None, "/health")))
            used.getresponse().read()
            silent.append(stack.enter_context(connect(port)))
            half_sent.append(stack.enter_context(connect(port)))
            trickling += [stack.enter_context(connect(port)), used.sock]
        for sock in half_sent + trickling:
            sock.sendall(HALF_HEAD + b"X-Slow: ")

        def all_are_closed():
            for sock in trickling:
                with suppress(OSError):
                    sock.send(b"a")
            return all(map(is_closed, silent + half_sent + trickling))

        wait_until(all_are_closed, 20)
        assert {sock.recv(12) for sock in silent} == {b""}
        assert {sock.recv(12) for sock in half_sent} == {b"HTTP/1.1 408"}


def test_a_pooled_connection_and_a_waiting_request_outlast_the_timeouts(impatient):
    decode = impatient["decode"]
    with closing(send(decode.port, SHORT)) as pooled:
        pooled.getresponse().read()
        decode.ok("/pause_generation", {"mode": "in_place"})
        with closing(send(decode.port, SHORT)) as waiting:
            outlast_the_timeouts(decode)
            decode.ok("/continue_generation", {})
            assert waiting.getresponse().status == 200
        pooled.request("POST", "/generate", json.dumps(SHORT))
        assert pooled.getresponse().status == 200


def test_clients_that_read_nothing_are_dropped_and_their_requests_end(impatient):
    whole = LONG | {"stream": False}
    with ExitStack() as stack:
        clients = [
            stack.enter_context(closing(send(impatient[name].port, body)))
            for name in ("router", "decode")
            for body in (LONG, whole)
        ]
        for client in clients:
            assert is_closed(client.sock, 60)
            with pytest.raises((ConnectionResetError, http.client.IncompleteRead)):
                client.getresponse().read()
    for name in ("router", "decode"):
        assert "read none of its reply for 2 s" in impatient[name].log
    wait_until(lambda: not impatient["decode"].ok("/server_info")["active_calls"])
    impatient["decode"].wait_until_idle()


def test_a_slow_client_and_a_router_are_not_dropped(impatient):
    body = LONG | {"sampling_params": {"max_new_tokens": 30, "ignore_eos": True}}
    with (
        closing(send(impatient["router"].port, body)) as slow,
        closing(send(impatient["decode"].port, body, headers={"Accept": frames.CONTENT_TYPE})) as router,
        closing(send(impatient["decode"].port, body)) as stuck,
    ):
        reply = slow.getresponse()
        for _ in range(20):
            assert reply.read(8192)
            time.sleep(TIMEOUT_S / 10)
        assert is_closed(stuck.sock, 20)
        assert reply.read().endswith(b"data: [DONE]\n\n")
        assert b"[DONE]" in router.getresponse().read()


def test_grpc_drops_silent_connections_and_clients_that_read_nothing(tiny_model):
    server = serve(tiny_model, "--grpc-mode", command=IMPATIENT, preexec_fn=limit_descriptors)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    request = pb.GenerateRequest(tokenized={"input_ids": [5]}, stream=True, return_logprob=True, top_logprobs_num=100)
    request.sampling_params.max_new_tokens, request.sampling_params.ignore_eos = 200, True
    try:
        wait_until(lambda: "grpc://" in server.log, 120)
        with ExitStack() as stack:
            silent = [stack.enter_context(connect(server.port)) for _ in range(260)]
            assert psutil.Process(server.process.pid).num_fds() < 200
            wait_until(lambda: all(map(is_closed, silent)), 20)
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", small_window) as channel:
            stub = SglangSchedulerStub(channel)
            unread = stub.Generate(request, wait_for_ready=True)
            wait_until(lambda: "read none of its reply" in server.log, 20)
            with pytest.raises(grpc.RpcError):
                list(unread)
            assert len(list(stub.Generate(request))[-1].complete.output_ids) == 200
    finally:
        server.__exit__()


def test_the_descriptor_limit_is_raised(cramped):
    router = psutil.Process(cramped.process.pid)
    assert [process.rlimit(psutil.RLIMIT_NOFILE) for process in (router, *router.children())] == [(256, 256)] * 3


@pytest.mark.parametrize("first_bytes", [b"", HALF_HEAD, HALF_BODY], ids=["silent", "half a head", "half a body"])
def test_a_flood_on_every_port_makes_way_for_real_clients(cramped, first_bytes):
    router = psutil.Process(cramped.process.pid)
    ports = [
        connection.laddr.port
        for process in (router, *router.children())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(ports) == 5  # three APIs, the bootstrap service and the transfer port
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    servers = [cramped, cramped.worker("prefill"), cramped.worker("decode")]
    with ExitStack() as stack:
        for port in ports:
            stack.enter_context(flood(port, first_bytes))
        assert all(server.is_healthy() for server in servers)  # by when they have accepted the whole flood
        time.sleep(0.3)  # so that its last connections count as silent
        assert cramped.ok("/generate", SHORT)["meta_info"]["completion_tokens"] == 2
        assert all(process.num_fds() < 240 for process in (router, *router.children()))
    assert "has its limit of 64 connections" in cramped.log
    assert "too many open files" not in cramped.log.lower()


def test_a_full_server_answers_503_and_its_probes_and_then_recovers(cramped):
    decode = cramped.worker("decode")
    port = int(decode.url.rpartition(":")[2])
    decode.ok("/pause_generation", {"mode": "in_place"})
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(send(port, SHORT))) for _ in range(100)]
        wait_until(lambda: sum(is_closed(client.sock) for client in clients) >= 100 - 56)
        status, content = decode.call("/generate", SHORT)
        assert status == 503 and "ulimit -n" in content["error"]["message"]
        assert {client.getresponse().status for client in clients if is_closed(client.sock)} == {503}
        assert decode.call("/server_info")[0] == 200
    wait_until(lambda: decode.call("/continue_generation", {})[0] == 200)
    assert 1 <= cramped.log.count(f"refused a request on port {port}") <= 5
    wait_until(lambda: cramped.call("/generate", SHORT)[0] == 200)


def test_a_process_with_no_descriptor_left_answers_503_and_recovers(tiny_model):
    with serve(tiny_model, command=HOARDING, preexec_fn=limit_descriptors) as server:
        wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) == 1)
        server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: "took them all" in server.log)
        try:
            for _ in range(3):
                assert server.call("/generate", SHORT)[0] == 503
            assert server.is_healthy()
            assert server.log.count("too many open files") == 1
        finally:
            server.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: server.call("/generate", SHORT)[0] == 200)
