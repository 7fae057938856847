"""One worker on two hosts, started by hand."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.checkpoints import write_tiny_llama
from tests.engine.answers import ask_all, bits, total
from tests.namespaces import launch, two_hosts
from tests.servers import BATON, PLAIN_FLAGS, free_port, serve, wait_until

pytestmark = pytest.mark.system

KEY = ("--cluster-key", "a-secret-key")


@contextmanager
def second_node(host, *flags, number=1):
    command = [*host.prefix, *BATON, *map(str, flags), f"--node-rank={number}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as node:
        try:
            yield node
        finally:
            node.kill()


def flags_of(model, first, *flags):
    nodes = ("--nnodes=2", f"--dist-init-addr={first.address}:5000")
    return "serve", "--model-path", model, "--backend=cpu", "--max-total-tokens=2048", *nodes, *flags


@pytest.mark.parametrize("size", ["--tp-size=2", "--ep-size=2", "--pp-size=2"])
def test_each_node_of_a_prefill_worker_sends_its_own_part(tiny_family, size):
    model = tiny_family("qwen3_next")
    with two_hosts() as (first, second), first.entered():
        role = ("--disaggregation-bootstrap-port", free_port(), "--disaggregation-mode")
        flags = flags_of(model, first, *KEY, size, *role, "prefill")
        with (
            second_node(second, *flags) as node,
            launch(first, *flags) as prefill,
            launch(first, "serve", "--model-path", model, *KEY, *role, "decode") as decode,
            launch(
                first, "route", "--prefill", prefill.url, "--decode", decode.url, "--handoff=always", *KEY
            ) as router,
            serve(model, *PLAIN_FLAGS) as plain,
        ):
            answers = ask_all(router)
            assert total(answers, "transferred_tokens") > 150
            assert decode.ok("/server_info")["transports"] == ["shm", "tcp"]
            assert bits(answers) == bits(ask_all(plain))
            prefill.stop()
            assert node.wait(10) == 0


def test_a_draft_model_runs_on_the_first_node(tiny_model):
    with two_hosts() as (first, second), first.entered():
        flags = flags_of(tiny_model, first, *KEY, "--tp-size=2", "--speculative-draft-model-path", tiny_model)
        with second_node(second, *flags), launch(first, *flags) as worker, serve(tiny_model, *PLAIN_FLAGS) as plain:
            assert bits(ask_all(worker)) == bits(ask_all(plain))


def test_a_cut_between_the_nodes_ends_both(tiny_model):
    with two_hosts() as (first, second), first.entered():
        flags = flags_of(tiny_model, first, *KEY, "--tp-size=2")
        with second_node(second, *flags) as node, launch(first, *flags) as worker:
            events = worker.events(
                "/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 1500, "ignore_eos": True}}
            )
            next(events)
            second.cut()
            assert "lost rank 1" in list(events)[-1]["error"]["message"]
            assert worker.process.wait(10) == 1
            assert node.wait(10) == 1 and "has lost node 0" in node.stderr.read()


def test_a_node_that_disagrees_is_turned_away(tiny_model, tmp_path):
    with two_hosts() as (first, second), first.entered():
        worker = launch(first, *flags_of(tiny_model, first, *KEY, "--tp-size=2"))
        try:
            for flags, reason in [
                ((*KEY, "--pp-size=2"), "the parallel sizes"),
                (("--cluster-key=another", "--tp-size=2"), "different values of --cluster-key"),
                ((*KEY, "--tp-size=2", "--model-path", write_tiny_llama(tmp_path, seed=1)), "a sample of the weights"),
                (("--tp-size=2",), "give every node a --cluster-key"),
            ]:
                with second_node(second, *flags_of(tiny_model, first, *flags)) as node:
                    assert node.wait(60) == 1 and reason in node.stderr.read()
            wait_until(lambda: worker.log.count("turned a node away") == 3)
        finally:
            worker.stop()


def test_a_node_may_be_stopped_and_started_again_while_the_others_gather(tiny_family):
    with two_hosts() as (first, second), first.entered():
        flags = flags_of(tiny_family("gemma3"), first, *KEY, "--pp-size=3", "--nnodes=3")
        worker = launch(first, *flags)
        try:
            wait_until(lambda: "waiting for the other nodes" in worker.log, 60)
            with second_node(second, *flags) as node:
                assert "waiting for node 0" in node.stderr.readline()
                wait_until(lambda: "rank 1 has come" in worker.log)
                node.terminate()
                assert node.wait(10) == 0
            with second_node(second, *flags), second_node(second, *flags, number=2):
                assert worker.ready().generate([5, 6, 7], max_new_tokens=2)["meta_info"]["completion_tokens"] == 2
        finally:
            worker.stop()
