"""gpt-oss as it is published, with its experts in MXFP4."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.checkpoint.checkpoint import open_checkpoint
from baton.errors import SetupError
from baton.ops.trace import weights_of
from tests.models.reference import (
    assert_near,
    assert_near_with_int8_inputs,
    baton_logprobs,
    edit_config,
    load_reference,
    reference_logprobs,
)


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    """Random blocks, and the same model with the values that transformers unpacks from them."""
    folders = [shutil.copytree(tiny("gpt_oss"), tmp_path_factory.mktemp("gpt_oss") / "model") for _ in range(2)]
    packed, plain = (load_file(folder / "model.safetensors") for folder in folders)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(122, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    for folder, tensors in zip(folders, (packed, plain), strict=True):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folders[0], quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return folders


def test_both_backends_match_transformers(pair):
    packed, reference = pair[0], load_reference(pair[1])
    assert_near(baton_logprobs("torch", packed), reference_logprobs(reference))
    assert_near_with_int8_inputs(baton_logprobs("cpu", packed), reference)


def test_the_experts_stay_in_four_bits(pair):
    checkpoint = open_checkpoint(str(pair[0]))
    matrices = [each for each in weights_of(checkpoint.model) if ".experts." in each.name and len(each.shape) == 2]
    assert len(matrices) == 2 * 8 * 3
    assert {checkpoint.reader().format_of(each).name for each in matrices} == {"MXFP4"}


def test_blocks_without_their_settings_are_refused(pair, tmp_path):
    folder = shutil.copytree(pair[0], tmp_path / "model")
    edit_config(folder, quantization_config=None)
    with pytest.raises(SetupError, match=r"lack the tensor .*gate_up_proj.weight"):
        open_checkpoint(str(folder))
