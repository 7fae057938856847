"""A cluster that changes while it serves: policies, shortcuts, membership, drains and roles."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from urllib.parse import quote

import pytest

from tests.servers import BATON, Endpoint, Pair, Server, serve, together, up, wait_until

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
_fresh = count(1000)


def fresh(length):
    return [next(_fresh)] * length


def transferred(server, prompt):
    return server.generate(prompt, **GREEDY)["meta_info"]["transferred_tokens"]


@pytest.fixture(scope="module")
def replicas(tiny_model):
    with serve(tiny_model) as first, serve(tiny_model) as second:
        yield first, second


@contextmanager
def routed(replicas, *flags):
    """A router, and a function that tells how many tokens each replica has computed since it was last asked."""
    last = [replica.stats()["computed_tokens"] for replica in replicas]

    def computed():
        before, last[:] = last.copy(), [replica.stats()["computed_tokens"] for replica in replicas]
        return [now - then for now, then in zip(last, before, strict=True)]

    with Server("route", "--worker-urls", *(replica.url for replica in replicas), *flags) as router:
        wait_until(lambda: all(worker["healthy"] for worker in router.workers("unified")))
        yield router, computed


@contextmanager
def under_load(server, reference):
    """Requests run for the length of the block, and every one must get its right answer."""
    stop = threading.Event()

    def ask_until_stopped():
        while not stop.is_set():
            prompt = fresh(50)
            assert server.generate(prompt, **GREEDY)["output_ids"] == reference.generate(prompt, **GREEDY)["output_ids"]

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(ask_until_stopped) for _ in range(4)]
        try:
            yield
        finally:
            stop.set()
        for client in clients:
            client.result()


@pytest.mark.parametrize("policy", ["round_robin", "random"])
def test_blind_policies_spread_requests(replicas, policy):
    with routed(replicas, "--policy", policy) as (router, computed):
        together(lambda _: router.generate([5], max_new_tokens=1), range(40))
        served = computed()
    assert served == [20, 20] if policy == "round_robin" else sum(served) == 40 and min(served) > 0


@pytest.mark.parametrize("policy", ["power_of_two", "po2"])
def test_power_of_two_avoids_a_worker_that_others_keep_busy(replicas, policy):
    busy = replicas[0]
    with routed(replicas, "--policy", policy) as (router, computed):
        busy.ok("/pause_generation", b"")
        with busy.send_only("/generate", {"input_ids": [5]}):
            wait_until(lambda: router.workers("unified")[0]["load"] == 1)
            for _ in range(10):
                router.generate([5], max_new_tokens=1)
            assert computed() == [0, 10]
        busy.ok("/continue_generation", b"")


def test_cache_aware_is_the_default_and_keeps_each_prefix_on_one_worker(replicas):
    with routed(replicas, "--log-interval", 0.05, "--timeout", 60) as (router, computed):
        prefixes = [fresh(160) for _ in range(4)]
        for prefix in prefixes:
            router.generate(prefix, max_new_tokens=1)
        assert computed() == [320, 320]
        for prefix in prefixes[1:] * 3:
            assert router.generate(prefix + fresh(5), max_new_tokens=1)["meta_info"]["cached_tokens"] == 160
        wait_until(lambda: f"loads: unified {replicas[0].url} 0" in router.log)


def test_cache_aware_gives_way_to_balance(replicas):
    with routed(replicas, "--balance-abs-threshold", 2) as (router, _), ThreadPoolExecutor(10) as pool:
        router.ok("/pause_generation", b"")
        answers = [pool.submit(router.generate, [7] * 99, max_new_tokens=1) for _ in range(10)]
        wait_until(lambda: sum(replica.stats()["waiting_requests"] for replica in replicas) == 10)
        waiting = sorted(replica.stats()["waiting_requests"] for replica in replicas)
        router.ok("/continue_generation", b"")
    assert waiting == [5, 5] and all(answer.result() for answer in answers)


def test_workers_join_drain_and_leave_under_load(replicas):
    first, second = replicas
    router = Server("route", "--policy", "round_robin")
    try:
        wait_until(lambda: "routing at" in router.log)
        assert "none has been added" in router.call("/health")[1]["error"]["message"]
        assert router.ok("/workers", {"url": first.url})["healthy"]
        assert [router.call("/workers", {"url": url})[0] for url in (first.url, "nonsense")] == [409, 400]
        with under_load(router, first):
            before = second.stats()["computed_tokens"]
            router.ok(f"/add_worker?url={second.url}", b"")
            wait_until(lambda: second.stats()["computed_tokens"] > before)
            assert router.ok("/drain", {"url": second.url})["problem"] == "it is draining"
            assert not second.is_healthy()
            wait_until(second.is_idle)
            assert router.ok("/undrain", {"url": second.url})["healthy"]
            router.ok(f"/workers/{quote(first.url, safe='')}", method="DELETE")
        assert [worker["url"] for worker in router.workers("unified")] == [second.url]
        assert router.call("/remove_worker", {"url": first.url})[0] == 404
    finally:
        router.__exit__()


def test_two_workers_swap_roles_under_load(tiny_model, replicas):
    with Server("up", "--model", tiny_model, "--max-total-tokens", 160, "--handoff-threshold=32") as server:
        old_prefill, old_decode = server.worker("prefill"), server.worker("decode")
        with under_load(server, replicas[0]):
            for worker, role in [(old_prefill, "decode"), (old_decode, "prefill")] * 2:
                computed = old_prefill.stats()["computed_tokens"]
                wait_until(lambda: old_prefill.stats()["computed_tokens"] > computed)  # noqa: B023
                assert server.ok("/set_role", {"url": worker.url, "role": role})["role"] == role
        assert server.worker("prefill").url == old_decode.url
        assert transferred(server, fresh(50)) == 50


def test_auto_splits_only_above_a_given_threshold_and_serves_with_one_role(tiny_model):
    with Pair(tiny_model) as pair:
        flags = (
            "--prefill",
            pair.prefill.url,
            "--prefill-bootstrap-ports",
            pair.bootstrap_port,
            "--decode",
            pair.decode.url,
        )
        with (
            Server(
                "route", *flags, "--handoff-threshold=32", "--prefill-policy", "po2", "--decode-policy", "random"
            ) as auto,
            pair.router() as always,
        ):
            wait_until(lambda: all(worker["healthy"] for worker in auto.ok("/workers")["workers"]))
            long = fresh(160)
            assert [transferred(auto, prompt) for prompt in (fresh(32), fresh(33), long, long + fresh(9))] == [
                0,
                33,
                160,
                0,
            ]
            assert transferred(always, fresh(1)) == 1

            for role, worker in (("prefill", pair.prefill), ("decode", pair.decode)):
                worker.process.kill()
                assert transferred(auto, fresh(99)) == 0
                wait_until(lambda: not always.is_healthy())
                flags = ("--disaggregation-mode", role, "--disaggregation-bootstrap-port", pair.bootstrap_port)
                setattr(pair, role, serve(tiny_model, *flags, port=worker.port).ready())
                wait_until(lambda: always.is_healthy() and transferred(auto, fresh(99)) == 99, 20)


@pytest.mark.parametrize("launch", [serve, up])
def test_sigterm_lets_requests_finish(tiny_model, launch):
    body = {"text": "Go", "sampling_params": {"max_new_tokens": 200, "ignore_eos": True}}
    with launch(tiny_model) as server, ThreadPoolExecutor(1) as pool:
        server.ok("/pause_generation", b"")  # so that the request outlasts the checks of the drain
        events = pool.submit(list, server.events("/generate", body))
        wait_until(lambda: not server.is_idle())
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.call("/health")[0] == 503)
        assert "draining" in server.call("/generate", {"text": "Late"})[1]["error"]["message"]
        server.ok("/continue_generation", b"")
        assert events.result()[-1]["meta_info"]["completion_tokens"] == 200
        assert server.process.wait(10) == 0


def test_status_shows_roles_queues_pages_and_transport(split):
    def status(url, *flags):
        return subprocess.run(
            [*BATON, "status", "--url", url, *flags], capture_output=True, text=True, check=True
        ).stdout

    wait_until(lambda: all(worker["transports"] for worker in split.ok("/workers")["workers"]))
    header, *rows = status(split.url).splitlines()
    assert header.split()[:5] == ["WORKER", "ROLE", "PID", "RUNNING", "WAITING"]
    assert [(row.split()[1], *row.split()[-2:]) for row in rows] == [
        ("prefill", "shm", "serving"),
        ("decode", "shm", "serving"),
    ]
    [worker] = json.loads(status(split.worker("decode").url, "--json"))["workers"]
    assert worker["state"]["total_pages"] == Endpoint(worker["url"]).stats()["total_pages"]
