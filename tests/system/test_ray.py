"""`baton up --ray-address` on a real Ray cluster."""

import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from baton.checkpoint.hub import find_folder
from tests.features import GENERATE, comparable, from_stream
from tests.servers import BATON, REAL_MODEL, Endpoint, Server, free_port, wait_until
from tests.system.ray_nodes import HEAD_CPUS, ray_cluster

pytestmark = pytest.mark.system

PARAMS = {"max_new_tokens": 12, "ignore_eos": True, "sampling_seed": 1}
SHORT = {"text": "Once upon a time, " * 12, "sampling_params": PARAMS, "return_logprob": True}
LONG = {"text": "In the beginning", "sampling_params": PARAMS | {"max_new_tokens": 200}, "return_logprob": True}


@pytest.fixture(scope="module")
def model():
    """A folder, since the hub cannot be reached from the namespace."""
    return find_folder(REAL_MODEL)


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as cluster:
        yield cluster


@contextmanager
def up_on(cluster, model, *flags):
    arguments = ("up", "--model-path", model, "--ray-address", cluster.address, "--handoff-threshold=32", *flags)
    with cluster.host.entered(), Server(*arguments, env=cluster.environment, patient=False) as server:
        try:
            yield server
        finally:
            print(server.log)  # shown if the test fails


def refusal(cluster, model, *flags, **variables):
    command = [*cluster.host.prefix, *BATON, "up", "--model-path", model, "--port=0", "--ray-timeout=1", *flags]
    done = subprocess.run(command, env=cluster.environment | variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    line, *others = (done.stdout + done.stderr).splitlines()
    assert not others, done.stdout + done.stderr
    return line


def check_split_answer(server, expected):
    answer = server.ok(GENERATE, SHORT)
    assert answer["meta_info"]["transferred_tokens"] == answer["meta_info"]["prompt_tokens"]
    assert comparable(answer) == comparable(expected)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def check_nothing_is_left(cluster, server, ending):
    pids = cluster.ask("workloads")
    assert {worker["pid"] for worker in server.ok("/workers")["workers"]} < set(pids)
    processes = list(map(psutil.Process, pids))
    server.process.send_signal(ending)
    assert server.process.wait(20) == (-ending if ending == signal.SIGKILL else 0), server.log
    wait_until(lambda: not any(map(is_running, processes)) and not cluster.ask("groups"), 30)


def test_split_across_nodes_behind_keys_until_up_is_killed(cluster, model, plain):
    expected = plain.ok(GENERATE, SHORT)
    with cluster.node(cpus=HEAD_CPUS), up_on(cluster, model, "--handoff", "always", "--threads", 1) as server:
        [[first_node], [second_node]] = cluster.ask("groups")
        assert first_node != second_node
        check_split_answer(server, expected)
        server.ok("/flush_cache")
        for worker in server.ok("/workers")["workers"]:
            assert Endpoint(worker["url"]).call(GENERATE, SHORT)[0] == 401
            assert Endpoint(worker["url"]).call("/flush_cache")[0] == 401
            process = psutil.Process(worker["pid"])
            for name in ("BATON_API_KEY", "BATON_ADMIN_API_KEY", "BATON_CLUSTER_KEY"):
                assert process.environ()[name] not in " ".join([*process.cmdline(), server.log])
        assert "restarting" not in server.log
        check_nothing_is_left(cluster, server, signal.SIGKILL)


def test_a_stream_outlives_its_node_and_the_worker_comes_back(cluster, model, plain):
    expected_stream, expected = plain.ok(GENERATE, LONG), plain.ok(GENERATE, SHORT)
    with cluster.node(cpus=1) as node, up_on(cluster, model, "--threads", 1) as server:
        [lost] = server.workers("decode")
        assert "127.0.0.2" in lost["url"]
        stream = server.events(GENERATE, LONG)
        events = [next(stream) for _ in range(3)]
        server.ok("/pause_generation", {"mode": "in_place"})
        assert "restarting" not in server.log
        cluster.ask("lose", node)
        wait_until(lambda: "is to be resumed" in server.log)
        server.ok("/continue_generation", b"")
        assert comparable(from_stream(GENERATE, [*events, *stream])) == comparable(expected_stream)

        wait_until(lambda: (back := server.workers("decode")[0])["healthy"] and back["pid"] != lost["pid"], 90)
        assert "127.0.0.1" in server.workers("decode")[0]["url"]
        check_split_answer(server, expected)
        check_nothing_is_left(cluster, server, signal.SIGTERM)


def test_a_worker_spans_nodes_and_waits_for_room_when_one_is_lost(cluster, model, plain):
    """Prefill's two ranks fill the head, and decode's have a node of one CPU each."""
    expected = plain.ok(GENERATE, SHORT)
    flags = ("--pp-size", 2, "--threads", 1, "--handoff", "always", "--ray-timeout", 3)
    with cluster.node(cpus=1), cluster.node(cpus=1) as node, up_on(cluster, model, *flags) as server:
        assert sorted(len(set(nodes)) for nodes in cluster.ask("groups")) == [1, 2]
        check_split_answer(server, expected)
        [prefill], [decode] = server.workers("prefill"), server.workers("decode")
        assert "restarting" not in server.log
        cluster.ask("lose", node)
        wait_until(lambda: "no room in 3 s for the decode worker" in server.log, 60)
        assert server.workers("prefill")[0]["healthy"] and not server.workers("decode")[0]["healthy"]
        with cluster.node(cpus=1):
            wait_until(lambda: server.workers("decode")[0]["healthy"], 90)
            assert server.workers("prefill")[0]["pid"] == prefill["pid"]
            assert server.workers("decode")[0]["pid"] != decode["pid"]
            server.ok("/flush_cache")
            check_split_answer(server, expected)
            check_nothing_is_left(cluster, server, signal.SIGINT)


def test_a_worker_does_not_outlive_the_ray_of_its_node(cluster, model):
    flags = ("--unified", 1, "--threads", HEAD_CPUS + 1)  # too many for the head
    with cluster.node(cpus=HEAD_CPUS + 1) as node, up_on(cluster, model, *flags):
        processes = list(map(psutil.Process, cluster.ask("workloads")))
        assert len(processes) == 2
        cluster.ask("lose", node, False)
        wait_until(lambda: not any(map(is_running, processes)), 20)


def test_what_cannot_be_done_is_refused_in_a_line(cluster, model):
    nowhere, here = f"--ray-address=127.0.0.1:{free_port()}", f"--ray-address={cluster.address}"
    assert "cannot reach a Ray cluster" in refusal(cluster, model, nowhere)
    assert "write it like" in refusal(cluster, model, "--ray-address=local")
    assert "RAY_AUTH_TOKEN" in refusal(cluster, model, here, RAY_AUTH_TOKEN="another")
    assert "no room in 1 s for the prefill worker (1 x 64 CPUs)" in refusal(cluster, model, here, "--threads=64")
    assert "Every node must be able to open" in refusal(cluster, REAL_MODEL, here, HF_HUB_CACHE=HF_HUB_CACHE)
    assert not cluster.ask("groups")
