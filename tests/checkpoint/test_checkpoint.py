"""What a checkpoint reports, and the one line that each kind of damage gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.checkpoint.checkpoint import open_checkpoint
from baton.errors import SetupError
from baton.layout import AttentionState
from tests.checkpoints import write_tiny_llama

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=100, sharded=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard_of_norm(folder):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][NORM]


def assert_refused(path, message):
    with pytest.raises(SetupError, match=message) as refusal:
        open_checkpoint(str(path))
    assert "\n" not in str(refusal.value)


def test_attributes(folder):
    edit(
        folder / "generation_config.json",
        eos_token_id=[7, 8],
        temperature=1,
        top_k=20,
        top_p=None,
        num_beams=4,
    )
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.path, checkpoint.architecture, checkpoint.model_type) == (
        folder,
        "LlamaForCausalLM",
        "llama",
    )
    assert (checkpoint.vocab_size, checkpoint.context_length) == (100, 2048)
    assert checkpoint.layer_states == (AttentionState(2, 16),) * 2
    assert checkpoint.weight_bytes == json.loads((folder / INDEX).read_text())["metadata"]["total_size"]
    assert checkpoint.shape["intermediate_size"] == 136
    assert checkpoint.stop_token_ids == {2, 7, 8}
    assert checkpoint.generation_defaults == {"temperature": 1.0, "top_k": 20}


def test_a_tilde_a_byte_order_mark_and_no_generation_config_are_fine(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    (folder / "generation_config.json").unlink()
    assert open_checkpoint("~/model").stop_token_ids == {2}


def test_wrong_paths(folder):
    assert_refused(folder / "absent", "There is no folder")
    assert_refused("", "There is no folder")
    assert_refused(folder / "config.json", "is a file")
    assert_refused(folder.parent, "has no config.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["T5Model"]}, "architecture 'T5Model'.*LlamaForCausalLM"),
        ({"architectures": None, "model_type": "mamba"}, "architecture 'mamba'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method 'bitsandbytes'"),
        ({"quantization_config": {"bits": 4}}, "quant_method 'unnamed'"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt 'e5m2'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}}, "two positive integers"),
        ({"is_causal": False}, "is_causal False"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type 'dynamic'.*'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "one kind of rotary"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "rope_theta": 1}}, "rope_theta is 1 but must be above 1"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "must be a positive integer"),
        ({"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ({"head_dim": 15}, "head_dim 15"),
        ({"eos_token_id": "</s>"}, "must be a token id"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[136, 64\].*\[128, 64\]"),
    ],
)
def test_bad_configs(folder, changes, message):
    edit(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize(("content", "message"), [(b"{", "valid JSON"), (b"\xff", "valid JSON"), (b"[]", "object")])
def test_bad_json(folder, name, content, message):
    (folder / name).write_bytes(content)
    assert_refused(folder, f"{name}.*{message}")


def test_a_bad_generation_default(folder):
    edit(folder / "generation_config.json", top_k=0.5)
    assert_refused(folder, "top_k is 0.5 but must be an integer")


@pytest.mark.parametrize("kept_bytes", [0, 20, -1])
def test_a_shard_cut_short(folder, kept_bytes):
    shard = shard_of_norm(folder)
    shard.write_bytes(shard.read_bytes()[:kept_bytes])
    assert_refused(folder, f"{shard.name} is damaged or cut short")


def test_a_missing_shard(folder):
    shard_of_norm(folder).unlink()
    assert_refused(folder, f"Cannot read .*{shard_of_norm(folder).name}")


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", 3])
def test_a_shard_outside_the_folder(folder, name):
    edit(folder / INDEX, weight_map={NORM: name})
    assert_refused(folder, "not a safetensors file beside it")


def test_an_integer_tensor(folder):
    shard = shard_of_norm(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    save_file(tensors | {NORM: torch.ones(64, dtype=torch.int8)}, shard)
    assert_refused(folder, f"{NORM} has the dtype I8")


def test_only_pickled_weights(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").touch()
    assert_refused(folder, r"does not read \.bin")
