"""Weights that change, and memory that is given back, under running workers."""

import base64
import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Event

import psutil
import pytest
import torch
from safetensors.torch import load_file, save, save_file
from transformers import AutoModelForCausalLM

from baton import Engine
from baton.engine.ranks.weights import RankWeights
from baton.errors import RequestError
from tests.adapters import write_adapter
from tests.checkpoints import write_tiny, write_tiny_llama
from tests.servers import Pair, free_port, serve, wait_until
from tests.system.loopback import library_under_test

pytestmark = pytest.mark.slow

PROMPT, NORM, EMBEDDING = list(range(1000, 1070)), "model.norm.weight", "model.embed_tokens.weight"
ASK = {"input_ids": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 12}, "return_logprob": True}
ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1500, "ignore_eos": True}}
GROUP = {"master_address": "127.0.0.1", "rank_offset": 1, "timeout": 90}
SMALL = {"backend": "cpu", "threads": 1, "max_total_tokens": 2048}
FLAGS = ("--threads=1", "--max-total-tokens=2048")


def bits(answer):
    return [tuple(entry[:2]) for entry in answer["meta_info"]["output_token_logprobs"]]


def version(answer):
    return answer["meta_info"]["weight_version"]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def weights_id(info):
    return info["fingerprint"]["weights"]


@cache
def fresh(folder, **options):
    """The answer and the weights id of a worker that starts with these weights."""
    with Engine(folder, **SMALL | options) as engine:
        return bits(engine.generate(**ASK)), weights_id(engine.get_server_info())


def state(worker):
    if isinstance(worker, Engine):
        return bits(worker.generate(**ASK)), weights_id(worker.get_server_info())
    return bits(worker.ok("/generate", ASK)), weights_id(worker.ok("/server_info"))


def push(server, content, query=""):
    content = content if isinstance(content, bytes) else save(content)
    headers = {"Content-Type": "application/octet-stream"}
    return server.call(f"/update_weights_from_tensor{query}", content, headers=headers)


def load(server, folder, **fields):
    return server.ok("/update_weights_from_disk", {"model_path": str(folder), **fields})


def refusal(reply):
    status, body = reply
    assert status == 400 and body["success"] is False, reply
    return body["message"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("old"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("new"), max_position_embeddings=2048, seed=1)


@pytest.fixture(scope="module")
def pipeline_server(old):
    with serve(old, *FLAGS, "--pp-size=2") as server:
        yield server


@pytest.fixture
def worker(pipeline_server, old):
    """Two pipeline stages, with the old weights."""
    pipeline_server.ok("/continue_generation", {})
    load(pipeline_server, old, weight_version="old", abort_all_requests=True)
    pipeline_server.ok("/resume_memory_occupation", {})
    return pipeline_server


def test_under_load_each_answer_is_wholly_of_the_version_that_it_names(worker, old, new):
    expected, seen, done = {"old": fresh(old)[0], "new": fresh(new)[0]}, [], Event()
    assert expected["old"] != expected["new"]

    def keep_asking():
        while not done.is_set():
            answer = worker.ok("/generate", ASK)
            assert bits(answer) == expected[version(answer)]
            seen.append(version(answer))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for _ in range(3):
                assert push(worker, tensors_of(new), "?weight_version=new")[0] == 200
                wait_until(lambda: seen[-4:] == ["new"] * 4)
                load(worker, old, weight_version="old")
                wait_until(lambda: seen[-4:] == ["old"] * 4)
        finally:
            done.set()
            for client in clients:
                client.result()


def test_what_a_worker_says_of_its_weights(worker, new):
    updated, info = load(worker, new), worker.ok("/server_info")
    assert state(worker) == fresh(new)
    assert (info["weights_path"], info["rank_count"], info["released_memory"]) == (str(new), 2, [])
    assert updated["success"] and updated["weight_version"] == info["weight_version"] == weights_id(info)[:16]
    text = base64.b64encode(save({NORM: tensors_of(new)[NORM]})).decode()
    worker.ok("/update_weights_from_tensor", {"serialized_named_tensors": [text, text], "weight_version": "7"})
    assert state(worker) == fresh(new) and worker.ok("/server_info")["weights_path"] is None
    assert worker.ok("/model_info")["weight_version"] == "7"
    assert worker.ok("/v1/completions", {"prompt": "a", "max_tokens": 1})["metadata"] == {"weight_version": "7"}
    assert worker.ok(f"/get_weights_by_name?name={NORM}&truncate_size=3") == tensors_of(new)[NORM][:3].tolist()
    assert worker.ok("/get_weights_by_name", {"name": "lm_head.weight"}) == tensors_of(new)[EMBEDDING][:100].tolist()


def test_bad_input_leaves_the_old_weights_serving(worker, old, new, tmp_path):
    good, last = tensors_of(new), "model.layers.1.mlp.up_proj.weight"
    for content, named in [
        (good | {last: good[last][1:]}, last),
        (good | {NORM: good[NORM].long()}, NORM),
        (good | {"model.extra.weight": torch.ones(2)}, "model.extra.weight"),
        (good | {"lm_head.weight": good[EMBEDDING] * 2}, "lm_head.weight"),
        (save(good)[:-1], "safetensors"),
        (pickle.dumps([(NORM, [1.0])]), "pickle"),
        (b"", "safetensors"),
        ({}, "no tensors"),
    ]:
        assert named in refusal(push(worker, content))
    assert "abort_all_requests" in refusal(push(worker, {NORM: good[NORM]}, "?abort_all_requests=perhaps"))
    assert "base64" in refusal(worker.call("/update_weights_from_tensor", {"serialized_named_tensors": "é"}))
    too_long = {"Content-Type": "application/octet-stream", "Content-Length": str(2**40)}
    assert worker.call("/update_weights_from_tensor", b"", headers=too_long)[0] == 413

    def refusal_of(folder):
        return refusal(worker.call("/update_weights_from_disk", {"model_path": str(folder)}))

    assert "no folder" in refusal_of(tmp_path / "missing")
    folder = shutil.copytree(new, tmp_path / "copy")
    save_file({name: good[name] for name in good.keys() - {last}}, folder / "model.safetensors")
    assert last in refusal_of(folder)
    save_file(good, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert "rms_norm_eps" in refusal_of(folder)
    assert "nothing" in refusal(worker.call("/get_weights_by_name", {"name": "nothing"}))
    assert "tags" in refusal(worker.call("/release_memory_occupation", {"tags": ["all"]}))
    assert state(worker) == fresh(old) and worker.ok("/model_info")["weight_version"] == "old"


@pytest.mark.parametrize("is_paused", [False, True])
def test_requests_that_cannot_finish_are_aborted(worker, new, is_paused):
    with ThreadPoolExecutor(2) as pool:
        begun = worker.events("/generate", ENDLESS)
        next(begun)
        if is_paused:
            worker.ok("/pause_generation", {"mode": "in_place"})
            queued = pool.submit(worker.ok, "/generate", ASK)
            wait_until(lambda: worker.stats()["waiting_requests"])
        reply = load(worker, new, weight_version="new", abort_all_requests=not is_paused)
        *_, end = begun
        assert (end["meta_info"]["finish_reason"]["type"], version(end)) == ("abort", "old")
        assert reply["num_paused_requests"] == is_paused
        if is_paused:
            worker.ok("/continue_generation", {})
            assert (bits(queued.result()), version(queued.result())) == (fresh(new)[0], "new")


def test_a_released_worker_says_so_and_takes_updates(worker, new):
    assert worker.ok("/release_memory_occupation", {}) is None
    assert worker.ok("/server_info")["released_memory"] == ["kv_cache", "weights"]
    for status, body in (worker.call("/generate", ASK), worker.call("/health")):
        assert status == 503 and "/resume_memory_occupation" in body["error"]["message"]
    tensors = tensors_of(new)
    assert push(worker, {NORM: tensors.pop(NORM)})[0] == 200
    worker.ok("/resume_memory_occupation?tags=weights")
    assert push(worker, tensors)[0] == 200
    assert worker.call("/generate", ASK)[0] == 503
    worker.ok("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    assert worker.is_healthy() and state(worker) == fresh(new)


def test_a_checkpoint_that_has_changed_on_disk_is_noticed(worker, old, new, tmp_path):
    folder = shutil.copytree(new, tmp_path / "copy")
    load(worker, folder)
    worker.ok("/release_memory_occupation", {})
    shutil.copy(new / "model.safetensors", folder)  # the same values
    worker.ok("/resume_memory_occupation", {})
    shutil.copy(old / "model.safetensors", folder)
    assert "has changed" in refusal(push(worker, {NORM: tensors_of(old)[NORM]}))
    assert state(worker) == fresh(new)
    worker.ok("/release_memory_occupation", {"tags": ["weights"]})
    assert "has changed" in refusal(worker.call("/resume_memory_occupation", {}))
    load(worker, folder)
    worker.ok("/resume_memory_occupation", {})
    assert state(worker) == fresh(old)


@contextmanager
def trainer_of(worker, folder, rank_count):
    """Gives a function that broadcasts some of the folder's tensors, with fields that may say otherwise."""
    port, tensors = free_port(), tensors_of(folder)

    def broadcast(sent, file=folder / "model.safetensors", **fields):
        with suppress(BrokenPipeError):
            trainer.stdin.write(json.dumps([str(file), sent]).encode() + b"\n")
        dtypes, shapes = [str(tensors[name].dtype) for name in sent], [tensors[name].shape for name in sent]
        return worker.call(
            "/update_weights_from_distributed", {"names": sent, "dtypes": dtypes, "shapes": shapes} | fields
        )

    command = [sys.executable, "-m", "tests.trainer", str(port), str(rank_count + 1)]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, cwd=Path(__file__).parents[3]) as trainer:
        try:
            worker.ok("/init_weights_update_group", GROUP | {"master_port": port, "world_size": rank_count + 1})
            yield broadcast
        finally:
            trainer.kill()


def test_a_trainer_process_broadcasts_to_every_rank(worker, old, new, tmp_path):
    save_file({NORM: tensors_of(new)[NORM] * torch.nan}, damaged := tmp_path / "damaged.safetensors")
    names, group = list(tensors_of(new)), GROUP | {"master_port": free_port(), "world_size": 3}
    assert "world_size" in refusal(worker.call("/init_weights_update_group", group | {"world_size": 2}))
    assert "gloo" in refusal(worker.call("/init_weights_update_group", group | {"backend": "nccl"}))
    with trainer_of(worker, new, rank_count=2) as broadcast:
        assert "in use" in refusal(worker.call("/init_weights_update_group", group))
        assert "model.wrong" in refusal(broadcast([NORM], names=["model.wrong"]))
        assert f"{NORM} has values that are not finite" in refusal(broadcast([NORM], damaged))
        assert state(worker) == fresh(old)
        for bucket in (names[:5], names[5:]):
            assert broadcast(bucket)[0] == 200
        assert NORM in refusal(broadcast([NORM], dtypes=["float32"]))
    assert "group_name" in refusal(worker.call("/destroy_weights_update_group", {}))
    assert state(worker) == fresh(new)


def test_a_worker_outlives_a_trainer_that_sends_too_much_or_never_comes(old, new):
    with serve(old, *FLAGS) as worker:
        with trainer_of(worker, new, rank_count=1) as broadcast:
            assert "broadcast failed" in refusal(broadcast([NORM], shapes=[[2]]))
        group = GROUP | {"master_port": free_port(), "world_size": 2, "timeout": 0.2}
        assert "master_port" in refusal(worker.call("/init_weights_update_group", group))
        assert state(worker) == fresh(old) and not psutil.Process(worker.process.pid).children()


def test_workers_with_unlike_weights_refuse_a_handoff(old, new):
    library = library_under_test()
    flags = *FLAGS, f"--disaggregation-transfer-backend={library or 'auto'}"
    with Pair(old, flags, flags) as pair:
        assert bits(pair.call_both("/generate", ASK)[1][1]) == fresh(old)[0]
        for first, second, folder in [(pair.prefill, pair.decode, new), (pair.decode, pair.prefill, old)]:
            load(first, folder)
            for status, body in pair.call_both("/generate", ASK):
                assert status == 502 and "weights is" in body["error"]["message"]
            load(second, folder)
            assert bits(pair.call_both("/generate", ASK)[1][1]) == fresh(folder)[0]
        for each in (pair.prefill, pair.decode):
            if library:
                assert library in refusal(each.call("/release_memory_occupation", {}))
            each.ok("/release_memory_occupation", {"tags": ["weights"] if library else None})
            assert [status for status, _ in pair.call_both("/generate", ASK)] == [503, 503]
            each.ok("/resume_memory_occupation", {})
            assert bits(pair.call_both("/generate", ASK)[1][1]) == fresh(old)[0]


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_no_tier_serves_kv_of_other_weights(old, new, tmp_path, policy):
    tiers = {"enable_hierarchical_cache": True, "hicache_storage_path": str(tmp_path), "hicache_write_policy": policy}
    options = (
        SMALL
        | tiers
        | {"hicache_storage_prefetch_policy": "wait_complete", "hicache_ratio": 8, "max_total_tokens": 256}
    )
    with Engine(old, **options) as engine:
        for folder, cached_tokens in [(old, 0), (new, 0), (old, 64), (new, 64)]:
            engine.update_weights_from_disk(folder)
            assert engine.get_server_info()["tiers"]["host"]["used_bytes"] == 0
            answer = engine.generate(**ASK)
            assert (bits(answer), answer["meta_info"]["cached_tokens"]) == (fresh(folder)[0], cached_tokens)
            engine.generate(input_ids=[7] * 250, sampling_params={"max_new_tokens": 1})  # which crowds it out


@pytest.mark.parametrize("options", [{"tp_size": 2}, {"backend": "torch"}, {"quantization": "int8"}], ids=str)
def test_an_engine_updates_releases_and_resumes(old, new, options):
    with Engine(old, **SMALL | options) as engine:
        before = state(engine)
        engine.update_weights_from_tensor(AutoModelForCausalLM.from_pretrained(new).state_dict())
        engine.release_memory_occupation()
        with pytest.raises(RequestError, match="released"):
            engine.generate(**ASK)
        engine.resume_memory_occupation()
        assert state(engine) == fresh(new, **options) != before
        engine.update_weights_from_disk(old)
        assert state(engine) == before


def test_adapters_stay_through_an_update_and_a_release(old, new, tmp_path):
    adapter = write_adapter(old, tmp_path)
    with Engine(new, **SMALL) as reference, Engine(old, **SMALL) as engine:
        for each in (reference, engine):
            assert each.load_lora_adapter("a", adapter)["loaded_adapters"] == {"a": str(adapter)}
        engine.update_weights_from_disk(new)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        answers = [bits(each.generate(**ASK, lora_path="a")) for each in (reference, engine)]
        assert answers[0] == answers[1] != fresh(new)[0]
        assert engine.unload_lora_adapter("a")["loaded_adapters"] == {}


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_state_dict_replaces_made_up_weights_under_any_spelling(tmp_path, family):
    folder = write_tiny(family, tmp_path)
    with Engine(folder, load_format="dummy", **SMALL) as engine:
        engine.update_weights_from_tensor(AutoModelForCausalLM.from_pretrained(folder).state_dict().items())
        assert state(engine) == fresh(folder)


def test_ranks_on_other_hosts_are_sent_the_file_and_old_files_go(old, new, monkeypatch):
    async def not_here(self, path):
        return False

    def open_files():
        names = []
        for link in Path("/proc/self/fd").glob("*"):
            with suppress(OSError):
                names.append(str(link.readlink()))
        return sum(name.endswith("(deleted)") and "memfd" not in name for name in names)

    monkeypatch.setattr(RankWeights, "open_push", not_here)
    monkeypatch.setattr("baton.engine.ranks.weights._MAX_FILES", 4)
    before = open_files()
    with Engine(old, **SMALL) as engine:
        engine.update_weights_from_tensor({NORM: tensors_of(old)[NORM].float().numpy()})
        for pair in tensors_of(new).items():
            engine.update_weights_from_tensor([pair])
            assert open_files() <= before + 4
        assert state(engine) == fresh(new)
    assert open_files() == before


def test_released_memory_goes_back_to_the_system(tmp_path):
    folder = write_tiny_llama(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    shape = {"hidden_size": 512, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    (folder / "config.json").write_text(json.dumps(config | shape))
    weight_bytes, kv_bytes = 2 * config["vocab_size"] * 512, 1800 * config["num_hidden_layers"] * 2 * 16 * 128 * 2
    with serve(folder, *FLAGS, "--load-format=dummy") as server:
        for token in range(9):
            server.generate([token] * 200, max_new_tokens=1)
        for tag, size_bytes in [("kv_cache", kv_bytes), ("weights", weight_bytes)]:
            before_bytes = psutil.Process(server.process.pid).memory_info().rss
            server.ok("/release_memory_occupation", {"tags": [tag]})
            assert before_bytes - psutil.Process(server.process.pid).memory_info().rss > 0.9 * size_bytes
