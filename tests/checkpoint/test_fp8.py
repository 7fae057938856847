"""A block-scaled FP8 checkpoint runs as the float32 one that holds its values times their scales."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from baton.backends.cpu.packing import packed_bytes
from baton.checkpoint.checkpoint import open_checkpoint
from baton.errors import SetupError
from baton.ops.trace import weights_of
from tests.checkpoint.fp8 import quantize
from tests.models.reference import (
    assert_near,
    baton_logprobs,
    edit_config,
    load_reference,
    reference_logprobs,
    weights_id,
)

BLOCK = (16, 24)  # leaves short blocks at the last rows and columns
SCALES = "model.layers.0.self_attn.o_proj.weight_scale_inv"


def write_pair(original, folder, block=BLOCK):
    """As in published checkpoints, embeddings, norms and routers stay as they are."""
    quantized, plain = (load_file(original / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if "_proj" in name]:
        if plain[name].dim() == 2:
            quantized[name], quantized[f"{name}_scale_inv"], plain[name] = quantize(plain[name], block)
        else:
            by_expert = zip(*(quantize(matrix, block) for matrix in plain[name]), strict=True)
            quantized[name], quantized[f"{name}_scale_inv"], plain[name] = map(torch.stack, by_expert)
    for name, tensors in {"fp8": quantized, "plain": plain}.items():
        save_file(tensors, shutil.copytree(original, folder / name) / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_config(folder / "fp8", quantization_config=settings)
    return folder / "fp8", folder / "plain"


@pytest.fixture
def folder(tiny, tmp_path):
    return write_pair(tiny("llama"), tmp_path)[0]


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_logprobs_match_transformers(tiny, tmp_path, family):
    """Blocks that no kernel has are widened to 16 bits."""
    quantized, plain = write_pair(tiny(family), tmp_path, block=(16, 20))
    assert_near(baton_logprobs("torch", quantized), reference_logprobs(load_reference(plain)))
    assert_near(baton_logprobs("cpu", quantized), baton_logprobs("cpu", plain), limit=0)
    assert open_checkpoint(str(quantized)).weight_bytes == open_checkpoint(str(plain)).weight_bytes


def test_blocks_of_whole_groups_stay_at_8_bits(tiny, tmp_path):
    quantized, plain = write_pair(tiny("qwen3_moe"), tmp_path, block=(16, 64))
    assert_near(baton_logprobs("cpu", quantized), reference_logprobs(load_reference(plain)))
    checkpoint = open_checkpoint(str(quantized))
    [query] = [weight for weight in weights_of(checkpoint.model) if weight.name.endswith("0.self_attn.q_proj.weight")]
    assert packed_bytes(checkpoint.reader(), query) == 128 * (64 + 4)


def test_fused_experts(tiny, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny("mixtral")).save_pretrained(
        tmp_path / "fused", save_original_format=False
    )
    quantized, plain = write_pair(tmp_path / "fused", tmp_path, block=(8, 24))
    assert_near(baton_logprobs("torch", quantized), reference_logprobs(load_reference(plain)))


def test_scales_are_part_of_the_weights_id(folder):
    before = weights_id(folder)
    edit_tensors(folder, lambda tensors: tensors[SCALES][-1, -1].mul_(2))
    assert weights_id(folder) != before


def test_missing_scales(folder):
    edit_tensors(folder, lambda tensors: tensors.pop(SCALES))
    with pytest.raises(SetupError, match=f"lack the tensor {SCALES}"):
        open_checkpoint(str(folder))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "has the dtype F8_E4M3.*quantization_config"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, r"scale_inv has the shape \[4, 3\].*\[1, 1\]"),
    ],
)
def test_a_config_that_does_not_describe_the_scales(folder, settings, message):
    edit_config(folder, quantization_config=settings)
    with pytest.raises(SetupError, match=message):
        open_checkpoint(str(folder))


def test_one_scale_for_each_matrix(tiny, tmp_path):
    quantized, plain = write_pair(tiny("ministral3"), tmp_path, block=(1000, 1000))
    tensors = load_file(quantized / "model.safetensors")
    save_file({name: each.squeeze() for name, each in tensors.items()}, quantized / "model.safetensors")
    edit_config(quantized, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert_near(baton_logprobs("cpu", quantized), reference_logprobs(load_reference(plain)))
