"""Serving LoRA adapters: loading and unloading, choosing one, and the same bits however it is served."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from baton.engine.admin.adapters import MAX_ADAPTERS
from tests.adapters import write_adapter
from tests.hub import Hub
from tests.servers import serve, together, up, wait_until

RANKS = {"small": 2, "medium": 8, "large": 19}
NAMES = [None, *RANKS]
PROMPT = list(range(1000, 1040))
FLAGS = ("--served-model-name", "base", "--max-total-tokens", 2048, "--threads", 1)


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {
        name: write_adapter(tiny_model, tmp_path_factory.mktemp(name), rank=rank, seed=rank)
        for name, rank in RANKS.items()
    }


@pytest.fixture(scope="module")
def flags(folders):
    return (*FLAGS, "--lora-paths", *(f"{name}={folder}" for name, folder in folders.items()))


@pytest.fixture(scope="module")
def hub(folders, tmp_path_factory):
    files = {path.name: path.read_bytes() for path in folders["small"].iterdir()} | {"adapter_model.bin": b"pickle"}
    with Hub(files, tmp_path_factory.mktemp("hub")) as hub:
        yield hub


@pytest.fixture(scope="module")
def worker(tiny_model, flags, hub):
    with serve(tiny_model, *flags, env=hub.environment()) as server:
        yield server


@pytest.fixture(scope="module")
def alone(worker):
    return {name: bits(ask(worker, name)) for name in NAMES}


def body_for(name):
    params = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": params, "lora_path": name, "return_logprob": True}


def ask(server, name):
    return server.ok("/generate", body_for(name))


def bits(answer):
    return answer["meta_info"]["output_token_logprobs"]


def in_one_batch(server):
    answers = server.ok("/generate", body_for(NAMES) | {"input_ids": [PROMPT] * len(NAMES), "cache_salt": "batch"})
    return dict(zip(NAMES, map(bits, answers), strict=True))


def load(server, name, path):
    return server.call("/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})


def unload(server, name):
    return server.ok("/unload_lora_adapter", {"lora_name": name})


def model_ids(server):
    return [card["id"] for card in server.ok("/v1/models")["data"]]


def test_a_mixed_batch_gives_the_bits_of_each_alone(worker, alone):
    assert len({str(each) for each in alone.values()}) == len(NAMES)
    assert in_one_batch(worker) == alone


def test_the_split_gives_the_same_bits(tiny_model, flags, alone):
    with up(tiny_model, *flags) as split:
        answers = together(lambda name: ask(split, name), NAMES)
    assert list(map(bits, answers)) == list(alone.values())
    assert [answer["meta_info"]["transferred_tokens"] for answer in answers] == [len(PROMPT)] * len(NAMES)


def test_pipeline_stages_give_the_same_bits_with_one_adapter_to_a_batch(tiny_model, flags, alone):
    with serve(tiny_model, *flags, "--pp-size", 2, "--max-loras-per-batch", 1) as server:
        assert in_one_batch(server) == alone


def test_tensor_ranks_load_together_and_agree_with_one_rank(tiny_model, folders, alone, tmp_path):
    with serve(tiny_model, *FLAGS, "--tp-size", 2) as server:
        file = shutil.copytree(folders["small"], tmp_path / "huge") / "adapter_model.safetensors"
        tensors = {name: values.copy() for name, values in load_file(file).items()}
        tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"][-1] = 1e6  # only the second rank has it
        save_file(tensors, file)
        status, reply = load(server, "small", file.parent)
        assert (status, reply["loaded_adapters"]) == (400, {}) and "layers.1.mlp.up_proj" in reply["error_message"]
        assert [load(server, name, folder)[0] for name, folder in folders.items()] == [200] * len(RANKS)
        assert in_one_batch(server) == alone
        before = bits(ask(server, "large"))
        unload(server, "small")
        assert bits(ask(server, "large")) == before


def test_an_adapter_is_an_openai_model(worker, alone):
    assert model_ids(worker) == ["base", *RANKS]
    for model, name in [("base", None), ("medium", "medium"), ("base:large", "large")]:
        reply = worker.ok("/v1/completions", {"model": model, "prompt": PROMPT, "temperature": 0, "logprobs": 0})
        assert reply["model"] == model
        assert reply["choices"][0]["logprobs"]["token_logprobs"][:12] == [entry[0] for entry in alone[name]]
    assert worker.call("/v1/completions", {"model": "absent", "prompt": PROMPT})[0] == 404
    assert worker.call("/generate", body_for("absent"))[0] == 400


def test_the_cache_follows_the_content_and_not_the_name(worker, folders, alone, tmp_path):
    def cached_tokens(name):
        answer = worker.ok("/generate", body_for(name) | {"cache_salt": "content"})
        return answer["meta_info"]["cached_tokens"], bits(answer)

    assert cached_tokens("small") == (0, alone["small"])
    for content, hit in [("small", 32), ("large", 0)]:
        load(worker, "own", shutil.copytree(folders[content], tmp_path / "own", dirs_exist_ok=True))
        assert cached_tokens("own") == (hit, alone[content])
        unload(worker, "own")


def test_a_name_is_loaded_again_only_with_its_content(worker, folders, alone):
    paths = {name: str(folder) for name, folder in folders.items()}
    assert load(worker, "small", folders["small"]) == (
        200,
        {"success": True, "error_message": "", "loaded_adapters": paths, "revision": None},
    )
    status, reply = load(worker, "small", folders["large"])
    assert (status, reply["success"], reply["loaded_adapters"]) == (400, False, paths)
    assert "unload it first" in reply["error_message"]
    assert bits(ask(worker, "small")) == alone["small"]


def test_an_adapter_comes_from_the_hub_once_and_without_its_pickle(worker, hub, alone):
    assert load(worker, "remote", "owner/tiny")[0] == 200
    assert bits(ask(worker, "remote")) == alone["small"]
    unload(worker, "remote")
    asked = list(hub.paths)
    assert load(worker, "remote", "owner/tiny")[0] == 200
    unload(worker, "remote")
    assert hub.paths == [*asked, "/api/models/owner/tiny/revision/main"]
    assert not any(path.endswith(".bin") for path in asked)
    assert "owner/absent is neither" in load(worker, "remote", "owner/absent")[1]["error_message"]


def test_unloading_takes_the_name_at_once_and_waits_for_its_requests(worker, folders, alone):
    load(worker, "leaving", folders["medium"])
    worker.ok("/pause_generation", {"mode": "in_place"})
    with ThreadPoolExecutor() as pool:
        try:
            answer = pool.submit(ask, worker, "leaving")
            wait_until(lambda: not worker.is_idle())
            unloading = pool.submit(unload, worker, "leaving")
            wait_until(lambda: "leaving" not in model_ids(worker))
            assert worker.call("/generate", body_for("leaving"))[0] == 400
            assert load(worker, "leaving", folders["large"])[0] == 200
            assert not unloading.done()
        finally:
            worker.ok("/continue_generation", {})
        assert bits(answer.result()) == alone["medium"] and unloading.result()["success"]
    assert bits(ask(worker, "leaving")) == alone["large"]
    unload(worker, "leaving")


def test_answers_under_way_keep_their_bits_while_the_adapters_fill_up(worker, folders, alone):
    extra = [f"extra {number}" for number in range(MAX_ADAPTERS - len(RANKS))]
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: [load(worker, name, folders["small"])[0] for name in extra])
        while not loading.done():
            assert in_one_batch(worker) == alone
    assert set(loading.result()) == {200}
    assert "limit of 64" in load(worker, "one more", folders["small"])[1]["error_message"]
    together(lambda name: unload(worker, name), extra)
    assert in_one_batch(worker) == alone


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/load_lora_adapter", {"lora_name": "a"}, "lora_path is required"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "/no/such/folder"}, "no folder"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "a\0b"}, "no folder"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "a" * 4000}, "Cannot open"),
        ("/load_lora_adapter", {"lora_name": "", "lora_path": ""}, "printable"),
        ("/load_lora_adapter", {"lora_name": "a\nb", "lora_path": ""}, "printable"),
        ("/load_lora_adapter", {"lora_name": "base", "lora_path": ""}, "clashes"),
        ("/load_lora_adapter", {"lora_name": "base:small", "lora_path": ""}, "clashes"),
        ("/unload_lora_adapter", {"lora_name": "absent"}, "not loaded"),
    ],
)
def test_bad_input_changes_nothing(worker, path, body, message):
    status, reply = worker.call(path, body)
    assert (status, reply["success"], list(reply["loaded_adapters"])) == (400, False, list(RANKS))
    assert message in reply["error_message"]


def test_a_bad_adapter_stops_the_launch(tiny_model, tmp_path):
    server = serve(tiny_model, *FLAGS, "--lora-paths", tmp_path)
    assert server.process.wait(120) != 0
    assert f"--lora-paths: {tmp_path} has no adapter_config.json" in server.log and "Traceback" not in server.log
