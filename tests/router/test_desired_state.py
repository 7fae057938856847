"""A worker that `baton up` restarts, or that was frozen, comes back into the deployment's current state."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from tests.adapters import write_adapter
from tests.checkpoints import write_tiny_llama
from tests.fleets import ASK, GREEDY, SMALL, answer, problems, status_code, wait_for_standby
from tests.hub import COMMIT, Hub, files_of
from tests.servers import Endpoint, Server, up, wait_until

pytestmark = pytest.mark.slow


def kill(router, role, index=0):
    """Returns once the worker's next process has answered."""
    os.kill(pid := router.workers(role)[index]["pid"], signal.SIGKILL)
    wait_until(lambda: router.workers(role)[index]["pid"] != pid, 60)


@pytest.fixture(scope="module")
def deployment(tiny_model):
    with up(tiny_model, *SMALL, patient=False) as router:
        yield router


@pytest.fixture
def router(deployment):
    deployment.ok("/continue_generation", {})
    wait_until(lambda: not any(problems(deployment)), 30)
    return deployment


def test_a_worker_that_was_frozen_through_a_continue_goes_on(router):
    expected, [decode] = answer(router), router.workers("decode")
    router.ok("/pause_generation", {"mode": "in_place"})
    os.kill(decode["pid"], signal.SIGSTOP)
    try:
        wait_until(lambda: not router.is_healthy())
        assert status_code(router.url) == 1
        router.ok("/continue_generation", {})
    finally:
        os.kill(decode["pid"], signal.SIGCONT)
    assert answer(router) == expected


def test_a_worker_that_restarts_during_a_pause_is_paused(router):
    expected = answer(router)
    router.ok("/pause_generation", {})
    kill(router, "decode")
    wait_until(lambda: not any(problems(router)))
    assert router.worker("decode").stats()["is_paused"] and status_code(router.url) == 3
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(answer, router)
        wait_until(lambda: router.workers("decode")[0]["load"])
        router.ok("/continue_generation", {})
        assert waiting.result() == expected


def test_a_bad_pause_changes_nothing(router):
    assert router.call("/pause_generation", {"mode": "soon"})[1]["error"]["param"] == "mode"
    assert answer(router)


def test_a_pause_aborts_a_stream_whose_client_is_not_reading(router):
    body = ASK | {"stream": True, "top_logprobs_num": 20, "sampling_params": GREEDY | {"max_new_tokens": 1500}}
    with router.send_only("/generate", body):
        wait_until(lambda: router.worker("decode").stats()["running_requests"])
        before = router.worker("decode").stats()["computed_tokens"]
        wait_until(lambda: router.worker("decode").stats()["computed_tokens"] > before + 200, 30)
        router.ok("/pause_generation", {"mode": "abort"})
        wait_until(lambda: "dropped since the client was not reading" in router.log)
        wait_until(lambda: not any(worker["load"] for worker in router.ok("/workers")["workers"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_router_out_of_descriptors_blames_no_worker(router, host):
    url = router.worker("decode").url.replace("127.0.0.1", host)
    with Server("route", "--worker-urls", url) as poor, closing(HTTPConnection("127.0.0.1", poor.port)) as client:

        def call(method, path, body=None):
            client.request(method, path, body)
            reply = client.getresponse()
            return reply.status, reply.read().decode()

        assert call("GET", "/health")[0] == 200
        process = psutil.Process(poor.process.pid)
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        # No descriptor is free, and the listener, which admits a quarter of the limit, still takes one request.
        process.rlimit(resource.RLIMIT_NOFILE, (4, limits[1]))
        status, text = call("POST", "/generate", '{"input_ids": [5]}')
        assert status == 503 and "the router cannot open a connection" in text
        assert '"healthy":true' in call("GET", "/workers")[1]
        process.rlimit(resource.RLIMIT_NOFILE, limits)
        assert answer(poor) == answer(router)
        assert poor.log.count("too many open files; raise") >= 1 and "out of rotation" not in poor.log


def test_a_restart_needs_no_file_that_the_deployment_has_left_behind(tiny_model, tmp_path):
    first, second = shutil.copytree(tiny_model, tmp_path / "first"), write_tiny_llama(tmp_path / "second", seed=1)
    gone, kept = (write_adapter(tiny_model, tmp_path / str(seed), seed=seed) for seed in range(2))
    with up(first, *SMALL[:4], "--lora-paths", f"gone={gone}", f"kept={kept}") as router:
        router.ok("/unload_lora_adapter", {"lora_name": "gone"})
        shutil.rmtree(gone)
        expected = answer(router, "kept")
        kill(router, "decode")
        assert answer(router, "kept") == expected

        router.ok("/update_weights_from_disk", {"model_path": str(second)})
        (first / "model.safetensors").unlink()
        expected = answer(router, "kept")
        kill(router, "prefill")
        assert answer(router, "kept") == expected
        assert [card["id"] for card in router.worker("prefill").ok("/v1/models")["data"]] == [str(first), "kept"]


def test_all_workers_and_restarts_keep_one_commit_while_the_branch_moves(tiny_model, tmp_path):
    def files(seed):
        """The repository holds an adapter too."""
        model = write_tiny_llama(tmp_path / f"model{seed}", seed=seed)
        return files_of(model) | files_of(write_adapter(tiny_model, tmp_path / f"adapter{seed}", seed=seed))

    def commits(reply):
        return {worker["revision"] for worker in reply["workers"]}

    def restart_changes_nothing(*adapters):
        expected = [answer(router, name) for name in adapters]
        kill(router, "decode")
        wait_until(lambda: not any(problems(router)), 30)
        assert [answer(router, name) for name in adapters] == expected

    second, third = "2" * 40, "3" * 40
    with Hub(files(1), tmp_path / "home") as hub:
        hub.commits |= {second: files(2), third: files(3)}
        hub.later_refs = {"main": second}  # as soon as one process has asked
        with up("owner/tiny", *SMALL, "--lora-paths", "given=owner/tiny", env=hub.environment()) as router:
            assert router.ok("/server_info")["revision"] == COMMIT
            hub.refs["main"], hub.later_refs = third, {}
            restart_changes_nothing("given")

            hub.refs["main"], hub.later_refs = second, {"main": third}
            assert len(commits(router.ok("/update_weights_from_disk", {"model_path": "owner/tiny"}))) == 1
            hub.refs["main"] = second
            assert len(commits(router.ok("/load_lora_adapter", {"lora_name": "a", "lora_path": "owner/tiny"}))) == 1
            hub.refs["main"], hub.later_refs = COMMIT, {}
            restart_changes_nothing("a")


def test_a_checkpoint_that_is_replaced_on_disk_takes_over_with_the_last_restart(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with Server("up", "--model-path", folder, *SMALL) as router:
        old = answer(router)
        (write_tiny_llama(tmp_path / "new", seed=1) / "model.safetensors").replace(folder / "model.safetensors")
        kill(router, "decode")
        assert "its weights is" in wait_for_standby(router, url := router.workers("decode")[0]["url"])
        assert answer(router) == old != (new := answer(Endpoint(url)))
        kill(router, "prefill")
        assert answer(router) == new and problems(router) == [None, None]
