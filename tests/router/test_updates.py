"""Weights, adapters and memory, changed through the router on every worker at once."""

import http.client
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from baton.router.fleet.affinity import prompt_chunks
from tests.adapters import write_adapter
from tests.checkpoints import write_tiny_llama
from tests.servers import Endpoint, Server, free_port, serve, up, wait_until

pytestmark = pytest.mark.slow

KEY = "admin-key"
RAW = {"Content-Type": "application/octet-stream"}
GREEDY = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
PROMPT = list(range(100, 170))
ENDLESS = {"input_ids": [1], "sampling_params": GREEDY | {"max_new_tokens": 2000, "n": 32}}
ROOT = Path(__file__).parents[2]
NORM = "model.norm.weight"
SMALL = ("--threads", 1, "--max-total-tokens", 4096, "--admin-api-key", KEY)


def answer(server, adapter=None):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY, "return_logprob": True, "lora_path": adapter}
    info = server.ok("/generate", body)["meta_info"]
    return info["output_token_logprobs"], info["weight_version"]


def push(server, tensors, version):
    return server.call(f"/update_weights_from_tensor?weight_version={version}", tensors, headers=RAW)


def norm_of(value):
    import safetensors.torch
    import torch

    return safetensors.torch.save({NORM: torch.full([64], value, dtype=torch.bfloat16)})


def load(server, name, folder):
    return server.ok("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})


def problems(router):
    return [worker["problem"] for worker in router.ok("/workers")["workers"]]


@contextmanager
def under_load(ask):
    """Gives the list to which four clients add their answers."""
    stop, answers = threading.Event(), []

    def keep_asking():
        while not stop.is_set():
            answers.append(ask())

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            wait_until(lambda: answers)
            yield answers
        finally:
            stop.set()
            for client in clients:
                client.result()


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return write_adapter(tiny_model, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def deployment(tiny_model, other_model, tmp_path_factory):
    """A split deployment, and a worker apart to which the `apart` fixture gives the other model's weights."""
    flags = (*SMALL, "--served-model-name", "tiny")
    apart = serve(tiny_model, *flags)
    with up(tiny_model, *flags, "--profile-dir", tmp_path_factory.mktemp("profiles")) as router, apart:
        yield Endpoint(router.url, KEY), Endpoint(apart.url, KEY)


@pytest.fixture
def fleet(deployment, tiny_model):
    router, _ = deployment
    router.ok("/update_weights_from_disk", {"model_path": str(tiny_model), "weight_version": "old"})
    yield router
    for name in router.ok("/server_info")["loaded_adapters"]:
        router.ok("/unload_lora_adapter", {"lora_name": name})


@pytest.fixture
def apart(deployment, other_model):
    router, worker = deployment
    worker.ok("/update_weights_from_disk", {"model_path": str(other_model), "weight_version": "new"})
    yield worker
    router.call("/remove_worker", {"url": worker.url})
    for name in worker.ok("/server_info")["loaded_adapters"]:
        worker.ok("/unload_lora_adapter", {"lora_name": name})


def test_under_load_every_answer_is_wholly_old_or_wholly_new(fleet, apart, tiny_model, other_model):
    old, new = answer(fleet), answer(apart)
    assert old[0] != new[0]
    with under_load(lambda: answer(fleet)) as answers:
        for _ in range(2):
            status, reply = push(fleet, (other_model / "model.safetensors").read_bytes(), "new")
            assert status == 200, reply
            assert answer(fleet) == new
            wait_until(lambda: answers[-1] == new)
            fleet.ok("/update_weights_from_disk", {"model_path": str(tiny_model), "weight_version": "old"})
            wait_until(lambda: answers[-1] == old)
    assert all(each in (old, new) for each in answers)
    assert reply["success"]
    assert [(each["role"], each["status"]) for each in reply["workers"]] == [("prefill", 200), ("decode", 200)]


def test_unloading_fails_no_request_that_has_begun(fleet, adapter):
    assert load(fleet, "a", adapter)["loaded_adapters"] == {"a": str(adapter)}
    body = {"model": "a", "prompt": PROMPT, "max_tokens": 24, "temperature": 0}
    text = fleet.ok("/v1/completions", body)["choices"][0]["text"]
    assert text != fleet.ok("/v1/completions", body | {"model": "tiny"})["choices"][0]["text"]

    def ask():
        events = fleet.open("/v1/completions", body)
        with events:
            return json.load(events)["choices"][0]["text"] if events.status == 200 else events.status

    with under_load(ask) as answers:
        fleet.ok("/unload_lora_adapter", {"lora_name": "a"})
        wait_until(lambda: 404 in answers)
    assert set(answers) == {text, 404}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_killed_worker_comes_back_with_the_current_model(fleet, other_model, adapter, role):
    fleet.ok("/update_weights_from_disk", {"model_path": str(other_model)})
    encoded = {"serialized_named_tensors": [b64encode(norm_of(0.25)).decode()], "weight_version": "encoded"}
    updates = [lambda: fleet.ok("/update_weights_from_tensor", encoded), lambda: push(fleet, norm_of(2.0), "raw")]
    for update in updates if role == "prefill" else reversed(updates):
        update()
    load(fleet, "a", adapter)
    expected, [before] = (answer(fleet), answer(fleet, "a")), fleet.workers(role)
    assert expected[0][1] == ("raw" if role == "prefill" else "encoded")
    os.kill(before["pid"], signal.SIGKILL)
    wait_until(lambda: (now := fleet.workers(role)[0])["pid"] != before["pid"] and now["healthy"], 60)
    assert (answer(fleet), answer(fleet, "a")) == expected


def test_a_restart_that_the_router_has_not_seen_serves_nothing_stale(tiny_model, other_model, apart):
    first = serve(tiny_model, *SMALL)
    with Server("route", "--worker-urls", first.url, "--admin-api-key", KEY) as process, first:
        router = Endpoint(process.url, KEY)
        router.ok("/update_weights_from_disk", {"model_path": str(other_model), "weight_version": "new"})
        assert answer(router) == answer(apart)
        process.process.send_signal(signal.SIGSTOP)
        first.stop()
        with serve(tiny_model, *SMALL, port=first.port):
            body = {"input_ids": PROMPT, "sampling_params": GREEDY, "return_logprob": True}
            with router.send_only("/generate", body) as connection:
                process.process.send_signal(signal.SIGCONT)
                assert json.load(connection.getresponse())["meta_info"]["output_token_logprobs"] == answer(apart)[0]


def test_a_request_goes_only_to_workers_that_have_its_adapter(fleet, apart, adapter, tiny_model):
    load(apart, "own", adapter)
    apart.ok("/update_weights_from_disk", {"model_path": str(tiny_model)})
    urls = apart.url, fleet.workers("decode")[0]["url"]
    with Server("route", "--worker-urls", *urls, "--policy", "round_robin") as router:
        wait_until(lambda: problems(router) == [None, None])
        assert [answer(router, "own") for _ in range(2)] == [answer(apart, "own")] * 2


def test_bad_input_leaves_every_worker_serving(fleet, tmp_path):
    before = answer(fleet)
    for status, reply in [
        fleet.call("/update_weights_from_disk", {"model_path": str(tmp_path)}),
        fleet.call("/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path)}),
        push(fleet, b"not safetensors", "bad"),
    ]:
        assert (status, reply["success"]) == (400, False)
        assert [(each["status"], bool(each["message"])) for each in reply["workers"]] == [(400, True)] * 2
    group = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "world_size": 2}
    assert fleet.call("/init_weights_update_group", group)[1]["error"]["param"] == "world_size"
    assert Endpoint(fleet.url).call("/release_memory_occupation", {})[0] == 401
    assert problems(fleet) == [None, None]
    assert answer(fleet) == before


def test_a_bad_update_aborts_nothing(fleet, tmp_path):
    before = fleet.ok("/server_info")["fingerprint"]
    with ThreadPoolExecutor(1) as pool:
        fleet.ok("/pause_generation", {"mode": "in_place"})
        waiting = pool.submit(answer, fleet)
        wait_until(lambda: fleet.workers("decode")[0]["load"])
        update = {"model_path": str(tmp_path), "abort_all_requests": True}
        assert fleet.call("/update_weights_from_disk", update)[0] == 400
        assert push(fleet, b"not safetensors", "bad&abort_all_requests=true")[0] == 400
        assert push(fleet, norm_of(0.5), "unused&check_only=true")[0] == 200
        fleet.ok("/continue_generation", {})
        assert waiting.result() == answer(fleet)
    assert fleet.ok("/server_info")["fingerprint"] == before


def test_unloading_among_paused_requests_is_refused(fleet, adapter):
    load(fleet, "held", adapter)
    with ThreadPoolExecutor(1) as pool:
        fleet.ok("/pause_generation", {"mode": "in_place"})
        waiting = pool.submit(answer, fleet, "held")
        wait_until(lambda: fleet.workers("decode")[0]["load"])
        assert "paused" in fleet.call("/unload_lora_adapter", {"lora_name": "held"})[1]["error"]["message"]
        fleet.ok("/continue_generation", {})
        assert waiting.result() == answer(fleet, "held")
    fleet.ok("/unload_lora_adapter", {"lora_name": "held"})


def test_a_joiner_catches_up_or_stays_out(fleet, apart, adapter, tmp_path):
    load(fleet, "a", folder := shutil.copytree(adapter, tmp_path / "adapter"))
    expected = answer(fleet, "a")
    shutil.rmtree(folder)
    fleet.ok("/add_worker", {"url": apart.url})
    assert "'a'" in wait_until(lambda: "failed" in (problem := problems(fleet)[2]) and problem)
    shutil.copytree(adapter, folder)
    assert push(fleet, norm_of(1.0), "next")[0] == 200
    wait_until(lambda: problems(fleet) == [None] * 3)
    assert answer(apart, "a") == answer(fleet, "a") != expected


def test_an_adapter_that_one_worker_refuses_is_loaded_on_none(fleet, adapter, tiny_model, tmp_path):
    decode = Endpoint(fleet.workers("decode")[0]["url"], KEY)
    load(decode, "taken", write_adapter(tiny_model, tmp_path, seed=1))
    status, reply = fleet.call("/load_lora_adapter", {"lora_name": "taken", "lora_path": str(adapter)})
    assert (status, [each["success"] for each in reply["workers"]]) == (502, [True, False])
    assert [each["adapters"] for each in fleet.ok("/workers")["workers"]] == [[], ["taken"]]
    assert problems(fleet) == [None, None]
    prefill = Endpoint(fleet.workers("prefill")[0]["url"], KEY)
    load(prefill, "taken", adapter)
    assert fleet.call("/load_lora_adapter", {"lora_name": "taken", "lora_path": str(adapter)})[0] == 400
    assert "its adapter taken is" in problems(fleet)[0]
    prefill.ok("/unload_lora_adapter", {"lora_name": "taken"})  # it had the adapter before, so it still has
    decode.ok("/unload_lora_adapter", {"lora_name": "taken"})


def test_a_broadcast_reaches_the_group_and_leaves_the_rest_out(fleet, apart, tmp_path):
    port, update = free_port(), {"names": [NORM], "dtypes": ["bfloat16"], "shapes": [[64]], "weight_version": "sent"}
    assert fleet.ok("/server_info")["rank_count"] == 2
    (file := tmp_path / "norm.safetensors").write_bytes(norm_of(0.5))
    command = [sys.executable, "-m", "tests.trainer", str(port), "3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT, text=True) as trainer:
        print(json.dumps([str(file), [NORM]]), file=trainer.stdin, flush=True)
        try:
            group = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 3}
            fleet.ok("/init_weights_update_group", group | {"backend": "gloo"})
            fleet.ok("/add_worker", {"url": apart.url})
            status, reply = fleet.call("/update_weights_from_distributed", update)
            assert (status, [each["success"] for each in reply["workers"]]) == (502, [True, True, False])
            assert "only 2 of 3" in reply["message"]
            wait_until(lambda: "update all the weights again" in problems(fleet)[2])
            fleet.ok("/remove_worker", {"url": apart.url})
            fleet.ok("/destroy_weights_update_group", {})
        finally:
            trainer.kill()
    assert fleet.ok("/get_weights_by_name", {"name": NORM, "truncate_size": 2}) == [0.5, 0.5]
    assert answer(fleet)[1] == "sent"


def test_an_update_among_paused_requests(fleet, other_model):
    update = {"model_path": str(other_model), "weight_version": "new"}
    with ThreadPoolExecutor(1) as pool, fleet.open("/generate", ENDLESS | {"stream": True}) as stream:
        stream.readline()
        fleet.ok("/pause_generation", {"mode": "in_place"})
        rest = pool.submit(stream.read)
        assert "paused" in fleet.call("/update_weights_from_disk", update)[1]["error"]["message"]
        fleet.ok("/update_weights_from_disk", update | {"abort_all_requests": True})
        assert b"abort" in rest.result()
        waiting = pool.submit(answer, fleet)
        wait_until(lambda: fleet.workers("decode")[0]["load"])
        fleet.ok("/update_weights_from_disk", update | {"weight_version": "newer"})
        fleet.ok("/continue_generation", {})
        assert waiting.result() == (answer(fleet)[0], "newer")


def test_a_client_that_leaves_does_not_stop_its_update(fleet, other_model):
    with fleet.open("/generate", ENDLESS | {"stream": True}) as stream:
        stream.readline()
        connection = http.client.HTTPConnection(fleet.url.removeprefix("http://"))
        update = json.dumps({"model_path": str(other_model), "weight_version": "left"})
        connection.request("POST", "/update_weights_from_disk", update, {"Authorization": f"Bearer {KEY}"})
        fleet.ok("/server_info")  # by now the router has read the update, which waits for the stream
        connection.close()
    wait_until(lambda: {each["weight_version"] for each in fleet.ok("/workers")["workers"]} == {"left"}, 30)


def test_released_workers_are_out_until_they_resume(fleet):
    before, pids = answer(fleet), [each["pid"] for each in fleet.ok("/workers")["workers"]]
    fleet.ok("/release_memory_occupation?tags=kv_cache&tags=weights")
    assert all("released" in problem for problem in problems(fleet))
    assert fleet.ok("/model_info")["weight_version"] == "old"
    fleet.ok("/resume_memory_occupation", {"tags": ["kv_cache", "weights"]})
    assert answer(fleet) == before
    assert [each["pid"] for each in fleet.ok("/workers")["workers"]] == pids


def test_one_profile_id_names_every_trace(fleet):
    profile_id = fleet.ok("/start_profile", {})["profile_id"]
    answer(fleet)
    assert all(profile_id in each["message"] for each in fleet.ok("/stop_profile", {})["workers"])
    traces = Path(fleet.ok("/server_info")["profile_dir"]).rglob(f"*{profile_id}*")
    assert len(list(traces)) == 2


def test_expert_records_are_summed(tiny_family):
    with up(tiny_family("qwen3_moe"), "--threads", 1, "--max-total-tokens", 1024) as router:
        router.ok("/start_expert_distribution_record", {})
        answer(router)
        router.ok("/stop_expert_distribution_record", {})
        record = router.ok("/dump_expert_distribution_record", {})
    prefill, decode, both = (each["layers"][0]["expert_tokens"] for each in (*record["workers"], record))
    assert sum(prefill) == 3 * len(PROMPT)
    assert sum(decode) > 0
    assert both == [one + other for one, other in zip(prefill, decode, strict=True)]


def test_the_routes_are_in_the_document(fleet):
    operation = fleet.ok("/openapi.json")["paths"]["/update_weights_from_disk"]["post"]
    assert "requestBody" in operation
    assert "FleetResult" in json.dumps(operation["responses"]["200"])


def test_the_example_trainer(fleet, tiny_model, monkeypatch, capsys):
    before = answer(fleet)
    monkeypatch.setenv("BATON_ADMIN_API_KEY", KEY)
    monkeypatch.setattr(sys, "argv", ["", str(tiny_model), "--url", fleet.url, "--steps=2", "--learning-rate=0.01"])
    runpy.run_path(str(ROOT / "examples/train.py"), run_name="__main__")
    versions = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert versions == ["version old", "version step-1", "version step-2"]
    assert answer(fleet)[0] != before[0]


def test_affinity_tells_adapters_and_images_apart():
    def chat(image, question="What is it?"):
        parts = [{"image_url": {"url": f"data:image/png;base64,{image * 100_000}"}}, {"text": question}]
        return {"messages": [{"role": "user", "content": parts}]}

    usual = prompt_chunks(chat("A"))
    assert len(usual) < 4
    assert usual[0] == prompt_chunks(chat("A", "Whose is it?"))[0]
    assert usual[0] not in (prompt_chunks(chat("B"))[0], prompt_chunks(chat("A"), ["a"])[0])
    assert prompt_chunks({"text": "x", "image_data": "A"}) != prompt_chunks({"text": "x", "image_data": "B"})
