"""Losing a worker in the middle of an answer changes nothing that the client sees."""

import asyncio
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest

from baton.router.fleet.worker_handle import WorkerHandle
from tests.features import ASK, CHAT, COMPLETE, FEATURES, GENERATE, SCORES, comparable, from_stream
from tests.servers import REAL_MODEL, Endpoint, Server, together, up, wait_until

pytestmark = pytest.mark.slow

LONG_STEP_S = 4  # longer than the timeout of a health check, and the wait for the next check
SLOW_START_S = 6  # longer than a new request waits for a worker
LONG = {"max_new_tokens": 40, "ignore_eos": True, "sampling_seed": 1, "repetition_penalty": 1.2}
CASES = {
    **{name: FEATURES[name] for name in ("chat samples", "chat schema", "chat tools", "prompt list", "batch")},
    "scored": (GENERATE, {"text": "Once upon", "sampling_params": LONG, "logprob_start_len": 0} | SCORES),
    "hidden states": (GENERATE, {"text": "Once", "sampling_params": LONG, "return_hidden_states": True}),
    "held text": (
        COMPLETE,
        {"prompt": "1, 2,", "temperature": 0, "max_tokens": 90, "stop": ", 3, 4, 5, 6, 7, 8, 9, 11"},
    ),
    "reasoning": (CHAT, ASK | {"regex": r"<think>[a-z😀 ]{20}</think>[é😀]{9}", "max_tokens": 90}),
}


@pytest.fixture(scope="module")
def cluster():
    with up(REAL_MODEL, "--prefill", 2, "--decode", 2, "--policy", "round_robin", patient=False) as server:
        yield server


def all_back(server):
    def is_back(worker):
        return worker["healthy"] and Endpoint(worker["url"]).is_healthy()

    return wait_until(
        lambda: (workers := server.ok("/workers")["workers"]) and all(map(is_back, workers)) and workers, 60
    )


def workers_of(server):
    return psutil.Process(server.process.pid).children()


def at_work(server, role):
    """The worker of this role with the most sequences, once any has one."""

    def busiest():
        counts = {worker["pid"]: Endpoint(worker["url"]).stats()["running_requests"] for worker in server.workers(role)}
        return max(counts, key=counts.get) if any(counts.values()) else None

    return wait_until(busiest)


def test_every_kind_of_stream_survives_the_loss_of_every_decode_worker(cluster, plain):
    for worker in all_back(cluster):  # a worker's first grammar is slow, and the other answers would end meanwhile
        Endpoint(worker["url"]).generate("a", regex="a")
    expected = [comparable(plain.ok(*case)) for case in CASES.values()]
    cluster.ok("/pause_generation", {"mode": "in_place"})
    with ThreadPoolExecutor(len(CASES)) as pool:
        seen = [[] for _ in CASES]

        def read(events, path, body):
            for event in cluster.events(path, body | {"stream_options": {"include_usage": True}}):
                events.append(event)

        readers = [pool.submit(read, events, *case) for events, case in zip(seen, CASES.values(), strict=True)]
        wait_until(lambda: sum(worker["load"] for worker in cluster.workers("decode")) >= len(CASES))
        cluster.ok("/continue_generation", b"")
        wait_until(lambda: all(len(events) >= 3 for events in seen), 60)
        earlier = set(workers_of(cluster))
        for worker in cluster.workers("decode"):
            os.kill(worker["pid"], signal.SIGKILL)
        wait_until(lambda: len(set(workers_of(cluster)) - earlier) == 2)
        for process in (restarted := set(workers_of(cluster)) - earlier):
            process.suspend()
        time.sleep(SLOW_START_S)
        for process in restarted:
            process.resume()
        for reader in readers:
            reader.result()
    assert cluster.log.count("is to be resumed") >= 5
    for (path, _), events, answer in zip(CASES.values(), seen, expected, strict=True):
        assert len({(event.get("id"), event.get("created")) for event in events}) == 1, events[-1]
        assert comparable(from_stream(path, events)) == answer


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_answer_that_is_not_streamed_survives_too(cluster, plain, role, fault):
    all_back(cluster)
    prompt = [5000 + fault + len(role) * 100] * (600 if role == "prefill" else 5)
    params = LONG | {"max_new_tokens": 100 if role == "decode" else 3}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(cluster.generate, prompt, **params)
        os.kill(pid := at_work(cluster, role), fault)
        started_s = time.monotonic()
        wait_until(lambda: not all(worker["healthy"] for worker in cluster.workers(role)))
        assert time.monotonic() - started_s < 5
        assert answer.result(60)["meta_info"]["transferred_tokens"] == len(prompt)
    if fault == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    assert comparable(answer.result()) == comparable(plain.generate(prompt, **params))
    for worker in all_back(cluster):
        Endpoint(worker["url"]).wait_until_idle()


def test_an_unseeded_answer_and_its_session_go_on(cluster):
    all_back(cluster)
    session = {"session_params": {"id": cluster.ok("/open_session", {})}, "return_prompt_token_ids": True}
    events = cluster.events(
        GENERATE, {"text": "Go", "sampling_params": {"max_new_tokens": 60, "ignore_eos": True}} | session
    )
    first = next(events)
    os.kill(at_work(cluster, "decode"), signal.SIGKILL)
    later = list(events)
    assert [len(event["output_ids"]) for event in (first, *later)] == list(range(1, 61))
    assert later[-1]["text"].startswith(first["text"])
    turn = cluster.ok(GENERATE, {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}} | session)
    assert turn["prompt_token_ids"] == [*first["prompt_token_ids"], *later[-1]["output_ids"], 5]


def test_a_request_that_keeps_ending_workers_is_failed():
    stuck = ("--watchdog-timeout", 1, "--chunked-prefill-size", -1, "--threads", 1)
    with Server("up", "--model", REAL_MODEL, "--unified", 3, "--retry-max-retries", 1, *stuck) as server:
        status, reply = server.call(GENERATE, {"input_ids": [5] * 8000})
        assert status == 500 and "--watchdog-timeout" in reply["error"]["message"]
        wait_until(lambda: server.log.count("restarting it") == 2)
        assert all(together(lambda _: server.generate([5], max_new_tokens=1), range(3)))
        all_back(server)


def test_a_begun_answer_moves_to_a_worker_whose_queue_is_full():
    small = ("--max-running-requests", 1, "--max-queued-requests", 1)
    with Server("up", "--model", REAL_MODEL, "--unified", 2, *small) as server:
        events = server.events(GENERATE, {"text": "Go", "sampling_params": LONG | {"max_new_tokens": 150}})
        next(events)
        pid = at_work(server, "unified")
        [survivor] = (Endpoint(worker["url"]) for worker in server.workers("unified") if worker["pid"] != pid)
        survivor.ok("/pause_generation", b"")
        with survivor.send_only(COMPLETE, {"prompt": "a", "n": 2}):
            wait_until(lambda: survivor.stats()["waiting_requests"] == 2)
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: survivor.stats()["waiting_requests"] == 3)
        survivor.ok("/continue_generation", b"")
        assert list(events)[-1]["meta_info"]["completion_tokens"] == 150


def test_a_frozen_worker_costs_no_try_and_no_other_route(tiny_model):
    flags = ("--prefill", 2, "--decode", 2, "--retry-max-retries", 0, "--policy", "round_robin")
    with up(tiny_model, *flags, patient=False) as server:
        for role in ("prefill", "decode"):
            os.kill(pid := all_back(server) and server.workers(role)[0]["pid"], signal.SIGSTOP)
            try:
                asks = [(GENERATE, {"text": "Go"})] * 4 + [("/v1/models",), ("/server_info",)]
                assert [status for status, _ in together(lambda ask: server.call(*ask), asks)] == [200] * 6
            finally:
                os.kill(pid, signal.SIGCONT)


def test_an_abort_that_a_frozen_worker_misses_is_not_resumed(cluster):
    all_back(cluster)
    events = cluster.events(GENERATE, {"text": "Go", "rid": "job", "sampling_params": LONG | {"max_new_tokens": 4000}})
    next(events)
    os.kill(pid := at_work(cluster, "decode"), signal.SIGSTOP)
    try:
        cluster.ok("/abort_request", {"rid": "job"})
        assert list(events)[-1]["error"]["message"] == "the request was aborted"
    finally:
        os.kill(pid, signal.SIGCONT)


def cpu_seconds_by_thread(process):
    return Counter({thread.id: thread.user_time + thread.system_time for thread in process.threads()})


def test_a_long_step_is_not_taken_for_death_and_the_timeout_is_final():
    with up(REAL_MODEL, "--chunked-prefill-size", -1, "--threads", 1, patient=False) as server:
        prefill = psutil.Process(server.workers("prefill")[0]["pid"])
        step_s, tokens = 0, 1500
        # Each prompt is one step on one thread, so that thread's CPU time is a lower bound on the step's length.
        while step_s <= LONG_STEP_S:
            assert tokens < 8192, f"the longest step took only {step_s} s, which proves nothing"
            before = cpu_seconds_by_thread(prefill)
            assert server.generate([tokens] * tokens, max_new_tokens=1)["meta_info"]["transferred_tokens"] == tokens
            step_s, tokens = max((cpu_seconds_by_thread(prefill) - before).values()), tokens * 3 // 2
        assert "WARNING" not in server.log
        with Server("route", "--worker-urls", server.worker("decode").url, "--timeout", 0.5) as impatient:
            server.ok("/pause_generation", b"")
            status, reply = impatient.call(GENERATE, {"text": "Go"})
            assert status == 504 and "--request-timeout-secs" in reply["error"]["message"]
            assert "resumed" not in impatient.log


def test_a_worker_that_keeps_dying_is_restarted_ever_more_slowly(tiny_model):
    with Server("up", "--model", tiny_model, "--unified", 1) as server:
        for delay in ("0.1", "0.2", "0.4"):
            os.kill(all_back(server)[0]["pid"], signal.SIGKILL)
            wait_until(lambda: f"restarting it in {delay} s" in server.log)  # noqa: B023


def test_the_other_role_serves_as_soon_as_the_last_decode_worker_drains(tiny_model):
    """The router hears of the drain from a refusal, before its next look at the worker."""
    with Server("up", "--model-path", tiny_model) as server:
        decode = server.worker("decode")
        for _ in range(3):
            wait_until(lambda: server.workers("decode")[0]["healthy"])
            decode.ok("/drain", b"")
            assert server.generate([5] * 50, max_new_tokens=2)["meta_info"]["completion_tokens"] == 2
            decode.ok("/undrain", b"")


def test_a_probe_from_before_a_failure_does_not_bring_the_worker_back(plain):
    async def health_after_each_probe():
        worker = WorkerHandle(plain.url, None)
        async with aiohttp.ClientSession() as http:
            earlier = asyncio.create_task(worker.probe(http, {}))
            await asyncio.sleep(0)
            worker.mark_down("it failed a request")
            await earlier
            was_up = worker.is_up
            await worker.probe(http, {})
        return was_up, worker.is_up

    assert asyncio.run(health_after_each_probe()) == (False, True)
