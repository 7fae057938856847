"""Workers of several ranks, as real processes, against one plain worker."""

import os
import signal
import subprocess
from collections import deque
from contextlib import ExitStack
from functools import cache

import psutil
import pytest

import baton
from baton.backends.cpu import _native
from tests.engine.answers import CASES, ask, ask_all, assert_near, bits, total
from tests.servers import BATON, PLAIN_FLAGS, Pair, Server, serve, together, up, wait_until

pytestmark = pytest.mark.slow

SMALL = ("--chunked-prefill-size=50", "--max-total-tokens=2048")
SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
LONG = {"max_new_tokens": 1000, "ignore_eos": True, "sampling_seed": 1}


@pytest.fixture(scope="module")
def plain_of(tiny_family):
    with ExitStack() as servers:
        yield cache(lambda family: servers.enter_context(serve(tiny_family(family), *PLAIN_FLAGS)))


@pytest.fixture(scope="module")
def expected_of(plain_of):
    return cache(lambda family: bits(ask(plain_of(family), case) for case in CASES))


def followers_of(pid):
    return psutil.Process(pid).children()


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.system
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_next", "--prefill-tp-size=2"),
        ("deepseek_v2", "--prefill-tp-size=2"),
        ("gemma3", "--decode-tp-size=2"),
        ("qwen3_next", "--decode-tp-size=2 --ep-size=1 --disaggregation-transfer-backend=tcp"),
        ("qwen3", "--decode-tp-size=4"),
        ("mistral", "--prefill-tp-size=4 --decode-tp-size=2"),
        ("qwen3_next", "--prefill-pp-size=2 --decode-tp-size=2"),
        ("gpt2", "--prefill-pp-size=2 --decode-tp-size=2"),
        ("deepseek_v3", "--tp-size=2 --ep-size=2 --dp-size=2 --enable-dp-attention"),
        ("qwen3_moe", "--ep-size=2 --decode-pp-size=2"),
        ("gemma3", "--prefill-pp-size=2"),
        ("nemotron_h", "--prefill-tp-size=2"),
        ("qwen3_next", "--pp-size=3 --decode-pp-size=2"),
        ("deepseek_v3", "--dp-size=2"),
    ],
)
def test_unlike_layouts_hand_over(tiny_family, expected_of, family, flags):
    with up(tiny_family(family), *SMALL, *flags.split()) as server:
        cold = ask_all(server)
        assert bits(cold) == expected_of(family)
        assert total(cold, "transferred_tokens") > 150
        assert bits(ask(server, case) for case in CASES) == bits(cold)  # alone and cached
        wait_until(lambda: server.worker("prefill").is_idle() and server.worker("decode").is_idle())


def test_every_kind_of_parallelism_at_once(tiny_family, expected_of):
    flags = ("--tp-size=4", "--dp-size=2", "--enable-dp-attention", "--ep-size=2", "--pp-size=2")
    with serve(tiny_family("qwen3_next"), *SMALL, *flags) as server:
        assert len(followers_of(server.process.pid)) == 7
        assert bits(ask_all(server)) == expected_of("qwen3_next")


def test_ranks_of_the_torch_backend_stay_near(tiny_family, plain_of):
    flags = ("--ep-size=2", "--dp-size=2", "--enable-dp-attention", "--backend=torch")
    with Pair(tiny_family("deepseek_v3"), [*SMALL, *flags], [*SMALL, "--pp-size=2"]) as pair, pair.router() as router:
        assert_near(ask_all(router), plain_of("deepseek_v3"))


@pytest.mark.parametrize("is_portable_first", [False, True])
def test_a_stream_goes_on_at_another_instruction_set_and_rank_count(tiny_family, plain_of, is_portable_first):
    model, body = tiny_family("qwen3_next"), {"input_ids": CASES[4][0], "return_logprob": True}
    body["sampling_params"] = LONG | {"max_new_tokens": 300}
    portable = {"env": os.environ | {"BATON_CPU_ISA": "portable"}}
    workers = [serve(model, *SMALL, "--tp-size=2", "--ep-size=2"), serve(model, *SMALL, **portable)]
    first, second = workers[::-1] if is_portable_first else workers
    with first, second, Server("route", "--worker-urls", first.url) as router:
        infos = [worker.ok("/server_info") for worker in workers]
        assert [info["instruction_set"] for info in infos] == [next(iter(_native.instruction_sets())), "portable"]
        assert infos[0]["numerics_id"] == infos[1]["numerics_id"]
        events = router.events("/generate", body)
        next(events), next(events)
        first.ok("/pause_generation", {"mode": "in_place"})
        router.ok("/workers", {"url": second.url})
        wait_until(lambda: [worker["healthy"] for worker in router.ok("/workers")["workers"]] == [True, True])
        first.process.kill()
        resumed = deque(events, maxlen=1)
        assert "is to be resumed" in router.log
    assert bits(resumed) == bits([plain_of("qwen3_next").ok("/generate", body)])


def test_replicas_are_chosen_by_name_or_by_room(tiny_model):
    def computed(worker):
        return [state["computed_tokens"] for state in worker.ok("/server_info")["internal_states"]]

    with Pair(tiny_model, ["--dp-size=2"], ["--dp-size=3"]) as pair:
        for fields, prefill, decode in [
            ({"bootstrap_room": 5}, [0, 3], [0, 0, 3]),
            ({"bootstrap_room": 7, "data_parallel_rank": 0}, [3, 3], [3, 0, 3]),
        ]:
            assert pair.call_both("/generate", SHORT | fields)[1][1]["meta_info"]["transferred_tokens"] == 3
            assert (computed(pair.prefill), computed(pair.decode)) == (prefill, decode)

        body = SHORT | pair.fields()
        calls = [
            (pair.prefill, {"routed_dp_rank": 1}),
            (pair.decode, {"routed_dp_rank": 1, "disagg_prefill_dp_rank": 1}),
        ]
        together(lambda call: call[0].ok("/generate", body | call[1]), calls)
        assert (computed(pair.prefill), computed(pair.decode)) == ([3, 6], [3, 3, 3])

        status, reply = pair.decode.call("/generate", SHORT | {"data_parallel_rank": 3})
        assert status == 400 and reply["error"]["param"] == "data_parallel_rank"
        assert [load["dp_rank"] for load in pair.decode.ok("/v1/loads")["loads"]] == [0, 1, 2]
        assert 'dp_rank="2"' in pair.decode.ok("/metrics")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_ends_its_worker_and_the_router_carries_on(tiny_model, fault):
    body = {"input_ids": [5, 6, 7], "sampling_params": LONG, "return_logprob": True}
    with up(tiny_model, "--decode=2", "--tp-size=2", "--max-total-tokens=2048", patient=False) as server:
        events = server.events("/generate", body)
        next(events)
        leader = psutil.Process(max(server.workers("decode"), key=lambda worker: worker["load"])["pid"])
        [follower] = followers_of(leader.pid)
        follower.send_signal(fault)
        wait_until(lambda: is_gone(leader) and is_gone(follower), 8)
        assert bits(deque(events, maxlen=1)) == bits([server.ok("/generate", body)])
        assert "is to be resumed" in server.log and "rank 1" in server.log


def test_a_batch_is_spread_over_the_replicas(tiny_model):
    with serve(tiny_model, "--dp-size=2") as server:
        server.ok(
            "/generate", {"input_ids": [[n, 6, 7] for n in range(6)], "sampling_params": {"max_new_tokens": 1, "n": 2}}
        )
        assert [state["computed_tokens"] for state in server.ok("/server_info")["internal_states"]] == [18, 18]


def test_sigterm_to_every_process_still_drains(tiny_model):
    with serve(tiny_model, "--tp-size=2") as server:
        events = server.events("/generate", {"input_ids": [5], "sampling_params": LONG | {"max_new_tokens": 300}})
        next(events)
        for process in [*followers_of(server.process.pid), server.process]:
            process.terminate()
        assert list(events)[-1]["meta_info"]["completion_tokens"] == 300
        assert server.process.wait(20) == 0


def test_followers_end_with_their_leader(tiny_model):
    with serve(tiny_model, "--tp-size=2", "--pp-size=2") as server:
        followers = followers_of(server.process.pid)
        os.kill(server.process.pid, signal.SIGKILL)
        assert len(followers) == 3 and wait_until(lambda: all(map(is_gone, followers)))


def test_an_engine_with_ranks(tiny_family, plain_of):
    before = set(followers_of(os.getpid())) | {psutil.Process(plain_of("qwen2").process.pid)}
    with baton.Engine(tiny_family("qwen2"), pp_size=2, backend="cpu") as engine:
        assert engine.generate(**SHORT)["text"] == plain_of("qwen2").ok("/generate", SHORT)["text"]
    assert set(followers_of(os.getpid())) <= before


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("qwen2", "--tp-size=3", "--tp-size 3 cannot share out the model's 2 heads; pass 1, 2 or 4"),
        ("qwen3_next", "--tp-size=4", "pass 1 or 2"),
        ("gemma3", "--pp-size=5", "--pp-size 5 cannot share out the model's 4 layers; pass 1 to 4"),
        (
            "mixtral",
            "--ep-size=8 --dp-size=8 --enable-dp-attention",
            "--ep-size 8 cannot share out the model's 4 experts",
        ),
        ("mixtral", "--tp-size=2 --ep-size=4", "--ep-size 4 does not divide --tp-size 2"),
        ("qwen2", "--ep-size=2", "--ep-size is for models with experts"),
        ("qwen2", "--tp-size=2 --nnodes=2", "--nnodes and --dist-init-addr go together"),
        ("qwen2", "--tp-size=2 --nnodes=3 --dist-init-addr=127.0.0.1:1", "does not divide the 2 ranks; pass 1 or 2"),
        ("qwen2", "--tp-size=2 --nnodes=2 --dist-init-addr=somewhere", "write it like 10.0.0.1:5000"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_with_those_that_would(tiny_family, family, flags, message):
    command = [*BATON, "serve", "--port=0", "--model-path", tiny_family(family), *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    [line] = done.stderr.splitlines()
    assert done.returncode and message in line
