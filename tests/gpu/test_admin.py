"""Changes to a worker on the GPU path, against the cpu backend. Without a GPU, Triton interprets."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import baton
from baton.backends.torch.layer_loader import PendingLoads
from tests.engine.disagg.staged import DEVICE, assert_same
from tests.gpu.offline import write_offline
from tests.servers import wait_until

PROMPT, PAGE_TOKENS = list(range(20, 29)), 4
SIZES = {"page_size": PAGE_TOKENS, "max_total_tokens": 128, "kv_cache_dtype": "float32", "threads": 1}
ON_DEVICE = {"device": DEVICE, "attention_backend": "triton", "dtype": "float32", "max_running_requests": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_offline("llama", tmp_path_factory.mktemp("model"), 101)


@pytest.fixture(scope="module")
def engines(model):
    with baton.Engine(model, backend="cpu", **SIZES) as plain, baton.Engine(model, **SIZES, **ON_DEVICE) as on_device:
        yield plain, on_device


def ask(engine, prompt=PROMPT, new_tokens=2, **fields):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return engine.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True, **fields)


def test_memory_is_released_and_resumed(engines):
    plain, on_device = engines
    for tag in ("kv_cache", "weights"):
        before_bytes = torch.cuda.memory_allocated()
        on_device.release_memory_occupation([tag])
        assert DEVICE == "cpu" or torch.cuda.memory_allocated() < before_bytes
        on_device.resume_memory_occupation()
        assert_same(ask(on_device), ask(plain))


def test_new_weights_are_served(engines, model):
    name, before = "model.layers.0.mlp.up_proj.weight", ask(engines[0])
    for engine in engines:
        engine.update_weights_from_tensor({name: -load_file(model / "model.safetensors")[name]})
    assert_same(ask(engines[1]), after := ask(engines[0]))
    assert after["meta_info"]["output_token_logprobs"] != before["meta_info"]["output_token_logprobs"]


def test_an_adapter_is_served(engines, tmp_path):
    torch.manual_seed(0)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["o_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    factors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{name}.weight": torch.randint(-4, 5, shape) / 16
        for layer in range(2)
        for name, shape in (("A", (4, 64)), ("B", (64, 4)))
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    for engine in engines:
        engine.load_lora_adapter("mine", tmp_path)
    assert_same(ask(engines[1], lora_path="mine"), adapted := ask(engines[0], lora_path="mine"))
    assert adapted["meta_info"]["output_token_logprobs"] != ask(engines[0])["meta_info"]["output_token_logprobs"]


def test_drafts_change_no_token(model):
    prompt = [7, 8, 7, 8, 7]
    with baton.Engine(model, backend="cpu", **SIZES) as plain:
        expected = ask(plain, prompt, 4)
    drafter = {"speculative_draft_model_path": str(model), "speculative_draft_model_quantization": "int8"}
    with baton.Engine(model, **SIZES, **ON_DEVICE, **drafter, speculative_num_draft_tokens=4) as on_device:
        assert_same(ask(on_device, prompt, 4), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_step_starts_before_the_host_tier_s_later_layers_arrive(tmp_path, monkeypatch, family):
    def noting(pending, layer, await_layer=PendingLoads.await_layer):
        await_layer(pending, layer)
        late_layers.extend(
            (layer, [n for n, each in load.layers.items() if not each.is_complete]) for load in pending.loads
        )

    late_layers, tiers = [], {"enable_hierarchical_cache": True, "hicache_write_policy": "write_through"}
    monkeypatch.setattr(PendingLoads, "await_layer", noting)
    tiers |= {"hicache_storage_prefetch_policy": "wait_complete", "cuda_graph_max_bs": 1}
    with baton.Engine(write_offline(family, tmp_path, 101), **SIZES, **ON_DEVICE, **tiers) as engine:
        expected = ask(engine, [*PROMPT, 5], 1)
        wait_until(lambda: engine.get_server_info()["tiers"]["host"]["written_bytes"])
        engine.release_memory_occupation(["kv_cache"])
        engine.resume_memory_occupation()
        assert_same(answer := ask(engine, [*PROMPT, 5], 1), expected)
    assert answer["meta_info"]["cached_tokens"] == 2 * PAGE_TOKENS
    if DEVICE == "cpu":  # where a layer arrives as late as it may
        assert late_layers[0][0] == 0 and late_layers[0][1][0] == 1 and not late_layers[-1][1]
