"""The options that an operator brings: templates, tokenizers, seeds, TLS, logs and the router's metrics."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import urllib.request

import grpc
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

import baton
from baton.cli import make_parser
from baton.errors import RequestError
from baton.http.client import Client
from baton.runtime.tls import load_client_tls, load_tls
from tests.servers import BATON, Endpoint, Server, free_port, serve, up, wait_until

pytestmark = pytest.mark.slow

TEMPLATE = "{% for message in messages %}\n<{{ message.role }}>{{ message.content }}\n{% endfor %}\n"
SAMPLED = {"text": "Once", "sampling_params": {"max_new_tokens": 8, "ignore_eos": True}}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority")
    authority.private_key_pem.write_to_path(folder / "other key")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "certificate")
    certificate.private_key_pem.write_to_path(folder / "key")
    for name, signer in (("client", authority), ("stranger", trustme.CA())):
        signer.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(folder / name)
    return folder


def mutual_tls(pem):
    return "--ssl-certfile", pem / "certificate", "--ssl-keyfile", pem / "key", "--ssl-ca-certs", pem / "authority"


def as_client(pem, name="client"):
    return "--client-cert-path", pem / name, "--client-key-path", pem / name, "--ca-cert-path", pem / "authority"


def run(*words, **options):
    return subprocess.run([*BATON, *words], capture_output=True, text=True, timeout=60, **options)


@pytest.fixture(scope="module")
def deployment(tiny_model):
    flags = ("--log-format=json", "--log-requests", "--random-seed=7", "--trust-remote-code", "--dtype=bfloat16")
    with up(tiny_model, *flags, "--prometheus-port", port := free_port(), "--decode-tp-size=2") as server:
        server.first_answers = [server.ok("/generate", SAMPLED)["output_ids"] for _ in range(2)]
        server.metrics_port = port
        yield server


def entries(server):
    return [json.loads(line) for line in server.log.splitlines() if not line.startswith("Baton is ready")]


def metric(server, name, **labels):
    samples = (sample for family in text_string_to_metric_families(server.ok("/metrics")) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and each.labels.items() >= labels.items())


def test_a_flag_with_no_effect_is_logged_once(deployment):
    notes = [entry["message"].split()[0] for entry in entries(deployment) if "has no effect" in entry["message"]]
    assert notes == ["--trust-remote-code", "--dtype"]


def test_a_random_seed_gives_a_deployment_and_an_engine_the_same_samples(deployment, tiny_model):
    with baton.Engine(tiny_model, random_seed=7, max_total_tokens=256) as engine:
        answers = [engine.generate(**SAMPLED)["output_ids"] for _ in range(2)]
    assert answers == deployment.first_answers and answers[0] != answers[1]


def test_the_log_has_a_requests_text_once_and_on_one_line(deployment):
    text = "one\ntwo \x1b[2J"
    answer = deployment.ok("/generate", SAMPLED | {"text": text}, headers={"X-Request-ID": "texts"})
    [entry] = wait_until(lambda: [each for each in entries(deployment) if each.get("prompt") == text])
    assert (entry["request_id"], entry["answer"], entry["process"]) == ("texts", answer["text"], "decode")
    assert entry["message"].isprintable() and re.match(r"\d{4}-\d\d-\d\dT", entry["timestamp"])


@pytest.mark.parametrize(
    ("path", "body", "status", "reason"),
    [
        ("/nowhere", None, 404, "Not Found: GET /nowhere"),
        ("/generate", b"{", 400, "not valid JSON"),
        ("/generate", {"text": ""}, 400, "text is empty"),
        ("/tokenize", {"prompt": 5}, 400, "prompt is not valid"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "/absent/a"}, 400, "There is no folder"),
    ],
)
def test_each_failure_is_logged_once_with_its_reason_and_counted(deployment, path, body, status, reason):
    labels, own_id = {"path": path.replace("/nowhere", "other"), "status": str(status)}, f"id{free_port()}"
    before = metric(deployment, "smg_http_requests_total", **labels)
    assert deployment.call(path, body, headers={"X-Request-ID": own_id})[0] == status
    [entry] = (each for each in entries(deployment) if (each.get("request_id"), each["process"]) == (own_id, "router"))
    assert reason in entry["message"] and entry["status"] == status
    assert metric(deployment, "smg_http_requests_total", **labels) == before + 1


def test_the_metrics_port_serves_nothing_else(deployment):
    port = Endpoint(f"http://127.0.0.1:{deployment.metrics_port}")
    assert metric(port, "baton:router_handoffs_total") >= 2 and metric(port, "smg_router_ttft_seconds_count") >= 2
    assert metric(port, "sglang:num_requests_total") >= 2 and port.call("/workers")[0] == 404


def test_the_router_counts_a_failover_and_reports_the_dead_worker(tiny_model):
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 200, "ignore_eos": True}}
    with (
        serve(tiny_model) as one,
        serve(tiny_model) as other,
        Server("route", "--worker-urls", one.url, other.url) as router,
    ):
        wait_until(lambda: metric(router, "smg_worker_health") == 2)
        router.ok("/pause_generation", {"mode": "in_place"})
        with router.send_only("/generate", body) as connection:
            [lost] = wait_until(
                lambda: [
                    each for each in (one, other) if each.stats()["waiting_requests"] + each.stats()["running_requests"]
                ]
            )
            os.kill(lost.process.pid, signal.SIGKILL)
            wait_until(lambda: metric(router, "smg_worker_health", worker=lost.url) == 0)
            router.call("/continue_generation", b"")
            assert len(json.load(connection.getresponse())["output_ids"]) == 200
        assert metric(router, "smg_worker_retries_total") >= metric(router, "baton:router_failovers_total") == 1
        assert metric(router, "baton:worker_outages_total", worker=lost.url) == 1
        assert f'smg_worker_health{{worker="{lost.url}",worker_type="unified"}} 0.0' in router.ok("/metrics")
        assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d router ", router.log)


def test_a_router_and_its_worker_speak_tls(tiny_model, pem):
    trusting = os.environ | {"SSL_CERT_FILE": str(pem / "authority")}
    worker = serve(tiny_model, *mutual_tls(pem))
    worker_url = f"https://127.0.0.1:{worker.port}"
    router = Server("route", "--worker-urls", worker_url, *mutual_tls(pem)[:4], *as_client(pem))
    try:
        wait_until(lambda: worker_url in worker.log and "routing at https" in router.log, 120)
        url, context = f"https://127.0.0.1:{router.port}", ssl.create_default_context(cafile=pem / "authority")
        with socket.create_connection(("127.0.0.1", router.port)):  # which never begins its handshake
            assert not router.is_healthy()  # in plain HTTP
            chat = [*BATON, "chat", "--url", url, "--max-tokens=3", "Hello"]
            wait_until(lambda: subprocess.run(chat, env=trusting, capture_output=True).returncode == 0, 60)
            with urllib.request.urlopen(f"{url}/generate", json.dumps(SAMPLED).encode(), context=context) as reply:
                assert len(json.load(reply)["output_ids"]) == 8
        assert "SSL_CERT_FILE" in subprocess.run(chat, capture_output=True, text=True).stderr
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(f"{url}/workers", json.dumps({"url": worker.url}).encode(), context=context)
        assert b"give an https:// URL" in refusal.value.read()

        assert run("chat", "Hello", "--max-tokens=3", "--url", worker_url, *as_client(pem)).returncode == 0
        assert "pass a --client-cert-path" in run("status", "--url", worker_url, env=trusting).stderr
        with pytest.raises(RequestError, match="pass a --client-cert-path"):
            stranger = str(pem / "stranger")
            Client(worker_url, tls=load_client_tls(stranger, stranger, (str(pem / "authority"),))).check("/health")
        assert "a TLS handshake on port" in worker.log
    finally:
        worker.stop()
        router.__exit__()
        worker.__exit__()


def test_grpcs_health_check_makes_a_token_over_tls(tiny_model, pem):
    server = serve(tiny_model, "--grpc-mode", *mutual_tls(pem))
    authority, client = (pem / "authority").read_bytes(), (pem / "client").read_bytes()
    credentials, anonymous = (
        grpc.ssl_channel_credentials(authority, client, client),
        grpc.ssl_channel_credentials(authority),
    )
    try:
        wait_until(lambda: "grpcs://" in server.log, 120)
        with grpc.secure_channel(f"127.0.0.1:{server.port}", credentials) as channel:
            stub = SglangSchedulerStub(channel)
            before = stub.GetServerInfo(pb.GetServerInfoRequest()).scheduler_info["computed_tokens"]
            assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
            assert stub.GetServerInfo(pb.GetServerInfoRequest()).scheduler_info["computed_tokens"] == before + 1
        with grpc.secure_channel(f"127.0.0.1:{server.port}", anonymous) as channel, pytest.raises(grpc.RpcError):
            SglangSchedulerStub(channel).HealthCheck(pb.HealthCheckRequest())
    finally:
        server.__exit__()


@pytest.mark.parametrize(
    ("key", "message"), [(None, "go together"), ("absent", "cannot read .*absent"), ("other key", "a matching pair")]
)
def test_a_wrong_key_is_named(pem, key, message):
    with pytest.raises(baton.SetupError, match=message):
        load_tls(str(pem / "certificate"), key and str(pem / key))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("route --ssl-ca-certs authority", "give --ssl-certfile and --ssl-keyfile too"),
        ("route --client-cert-path client", "--client-cert-path and --client-key-path go together"),
        ("route --ca-cert-paths authority key", "key holds no certificate"),
        ("route --ca-cert-path authority --decode http://127.0.0.1:1", "give an https:// URL"),
        ("status --ca-cert-path authority", "give an https:// URL"),
    ],
)
def test_certificates_that_would_go_unused_are_refused(pem, monkeypatch, line, message):
    monkeypatch.chdir(pem)
    monkeypatch.setattr("baton.cli.route.defer_garbage_collection", lambda: None)
    arguments = make_parser().parse_args(line.split())
    with pytest.raises(baton.SetupError, match=message):
        arguments.run(arguments)


def test_a_model_with_no_tokenizer_takes_one_and_a_template_from_elsewhere(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("token*"))
    (template := tmp_path / "mine.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(baton.SetupError, match="pass --tokenizer-path"):
        baton.Engine(model, max_total_tokens=256)
    with baton.Engine(model, tokenizer_path=tiny_model, chat_template=template, max_total_tokens=256) as engine:
        chat = engine.chat([{"role": "user", "content": "Hi"}], max_tokens=4, temperature=0)
        raw = engine.generate("<user>Hi\n", {"max_new_tokens": 4, "temperature": 0})
    assert chat["usage"]["prompt_tokens"] == raw["meta_info"]["prompt_tokens"]
    assert chat["choices"][0]["message"]["content"].strip() == raw["text"].strip()


def test_a_plain_checkpoint_is_not_served_as_if_it_were_quantized(tiny_model):
    done = subprocess.run(
        [*BATON, "serve", tiny_model, "--quantization=fp8", "--port=0"], capture_output=True, text=True
    )
    assert done.returncode and "is not quantized; pass --quantization int8" in done.stderr
