"""Two workers and the ways in which their pairing can go wrong."""

import copy
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.api.routing_fields import RoutingFields
from tests.checkpoints import write_tiny_llama
from tests.servers import REAL_MODEL, Endpoint, Pair, Server, serve, wait_until

pytestmark = pytest.mark.slow

SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
LONG = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def pair(tiny_model):
    with Pair(tiny_model, ["--max-total-tokens", 256], ["--context-length", 200]) as pair:
        yield pair


def test_the_bootstrap_service(pair):
    service = Endpoint(f"http://127.0.0.1:{pair.bootstrap_port}")
    rank = "/route?engine_rank={}&target_dp_group={}&target_pp_rank={}".format
    assert service.ok("/health") == "OK"
    assert service.ok(rank(-1, -1, -1))["prefill_attn_tp_size"] == 1
    assert service.ok(rank(0, 0, 0))["rank_ip"] == "127.0.0.1"
    assert [service.call(rank(1, 0, 0))[0], service.call("/route")[0]] == [404, 400]
    address = {"rank_ip": "127.0.0.1", "rank_port": 1}
    assert service.ok("/route", {"role": "Prefill", "attn_tp_rank": 1, **address}, method="PUT") == "OK"
    assert service.ok(rank(1, 0, 0)) == address


@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_either_worker_may_get_the_request_first(pair, first):
    body = SHORT | pair.fields() | {"bootstrap_port": None}
    early, late = (pair.prefill, pair.decode) if first == "prefill" else (pair.decode, pair.prefill)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(early.ok, "/generate", body)
        wait_until(lambda: not early.is_idle())
        answers = {late: late.ok("/generate", body), early: waiting.result()}
    assert answers[pair.decode]["meta_info"]["transferred_tokens"] == 3
    assert answers[pair.prefill]["output_ids"] == answers[pair.decode]["output_ids"][:1]


def test_a_refusal_by_decode_reaches_prefill(pair):
    for status, reply in pair.call_both("/generate", {"input_ids": [5] * 220}):
        assert status == 400 and "context length of 200" in reply["error"]["message"]
    assert pair.prefill.is_idle() and pair.decode.is_idle()


def test_a_refusal_by_prefill_reaches_decode(tiny_model):
    with Pair(tiny_model, ["--max-total-tokens", 32]) as pair:
        for status, reply in pair.call_both("/generate", {"input_ids": [5] * 40}):
            assert status == 400 and "KV pool of 32 tokens" in reply["error"]["message"]


def test_handoffs_reuse_one_connection(pair):
    pair.call_both("/generate", SHORT)
    process = psutil.Process(pair.decode.process.pid)
    before = process.num_fds()
    assert all(status == 200 for _ in range(30) for status, _ in pair.call_both("/generate", SHORT))
    wait_until(lambda: process.num_fds() <= before)


def test_the_no_peer_marker_skips_the_transfer():
    assert RoutingFields(bootstrap_host="2.2.2.2", bootstrap_room=1).bootstrap_infos(1, "decode") == []


@pytest.mark.parametrize(
    ("flags", "other_model", "expected"),
    [
        (["--page-size", 32], None, "page_size is 16 on prefill and 32 on decode"),
        (["--kv-cache-dtype", "float32"], None, "kv_cache_dtype is 'float16' on prefill and 'float32' on decode"),
        (["--quantization", "int8"], None, "quantization is 'none' on prefill and 'int8' on decode"),
        ([], {"seed": 1}, "weights is '"),
        ([], {"num_hidden_layers": 3}, "model num_hidden_layers is 2 on prefill and 3 on decode"),
    ],
)
def test_workers_that_disagree_are_refused_at_pairing(pair, tiny_model, tmp_path, flags, other_model, expected):
    model = write_tiny_llama(tmp_path, **other_model) if other_model else tiny_model
    pair = copy.copy(pair)  # which shares the module's prefill worker
    with serve(model, "--disaggregation-mode=decode", *flags) as pair.decode:
        for status, reply in pair.call_both("/generate", SHORT):
            assert status == 502 and expected in reply["error"]["message"]
        router = pair.router()
        try:
            wait_until(lambda: "routing at" in router.log and expected in str(router.call("/health")))
            assert router.call("/generate", SHORT)[0] == 503
            assert expected in router.workers("decode")[0]["problem"]
        finally:
            router.stop()


def test_a_dead_decode_worker_ends_its_streams_with_an_error():
    with Pair(REAL_MODEL) as pair, pair.router() as router:
        events = router.events("/generate", LONG)
        next(events)
        pair.decode.process.kill()
        killed = time.monotonic()
        *_, last = events
        assert "lost the decode worker" in last["error"]["message"] and time.monotonic() - killed < 10
        assert not router.is_healthy()
        wait_until(pair.prefill.is_idle)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_prefill_worker_fails_only_unfinished_handoffs(fault):
    pair = Pair(REAL_MODEL, ["--chunked-prefill-size=64"], patient=False)
    with pair, pair.router(patient=False) as router, ThreadPoolExecutor(1) as pool:
        running = router.events("/generate", LONG | {"sampling_params": {"max_new_tokens": 100, "ignore_eos": True}})
        next(running)
        caught = pool.submit(router.call, "/generate", {"input_ids": [9] * 6000})
        wait_until(lambda: pair.prefill.stats()["computed_tokens"] > 3 * 64)  # some chunks are sent, and most are not
        pair.prefill.process.send_signal(fault)
        status, reply = caught.result(timeout=10)
        assert status == 502 and "lost the prefill worker" in reply["error"]["message"]
        assert list(running)[-1]["meta_info"]["completion_tokens"] == 100
        wait_until(pair.decode.is_idle)
        assert pair.decode.is_healthy()


def test_a_router_given_the_wrong_bootstrap_port_says_so(pair):
    router = Server("route", "--prefill", pair.prefill.url, 1, "--decode", pair.decode.url, "--handoff=always")
    try:
        expected = f"its bootstrap port is {pair.bootstrap_port}, and 1 does not answer"
        wait_until(lambda: "routing at" in router.log and expected in str(router.call("/health")))
    finally:
        router.stop()
