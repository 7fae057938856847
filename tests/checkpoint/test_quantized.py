"""AWQ, GPTQ and compressed-tensors checkpoints run as their dequantized weights do, at their own size."""

import shutil

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from baton.backends.cpu.packing import packed_bytes
from baton.backends.cpu.quantization import quantizing
from baton.checkpoint.checkpoint import open_checkpoint
from baton.checkpoint.overlay import TensorIndex
from baton.errors import RequestError, SetupError
from baton.ops.trace import weights_of
from tests.checkpoints import write_weights
from tests.models.reference import (
    VOCAB_SIZE,
    assert_near,
    assert_near_with_int8_inputs,
    baton_logprobs,
    edit_config,
    load_reference,
    reference_logprobs,
)
from tests.packed_files import write_packed

SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj"
INT4, FP4 = {"num_bits": 4, "strategy": "group", "group_size": 128}, {"num_bits": 4, "type": "float"}
SCHEMES = {
    "int4": ("pack-quantized", INT4),
    "int4 with zero points": ("pack-quantized", INT4 | {"group_size": 32, "symmetric": False}),
    "int6": ("pack-quantized", INT4 | {"num_bits": 6}),
    "int8, packed": ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "FP8 by tensor": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
    "FP8 by channel": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    "MXFP4": ("mxfp4-pack-quantized", FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}),
    "NVFP4": (
        "nvfp4-pack-quantized",
        FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_weights("llama", tmp_path_factory.mktemp("original"), **SIZES)


@pytest.fixture
def plain(original, tmp_path):
    return shutil.copytree(original, tmp_path / "plain")


def assert_keeps_its_size(folder):
    checkpoint = open_checkpoint(str(folder))
    projections = [weight for weight in weights_of(checkpoint.model) if "_proj" in weight.name]
    stored = sum(part.size_bytes for weight in projections for part in checkpoint.tensors[weight.name].parts.values())
    assert sum(packed_bytes(checkpoint.reader(), weight) for weight in projections) < 1.05 * stored


def write_compressed(plain, target, name):
    """The package rounds and packs, and `plain` gets what it unpacks."""
    layout, settings = SCHEMES[name]
    arguments, compressor = QuantizationArgs(**settings), BaseCompressor.get_value_from_registry(layout)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    weights, packed = load_file(plain / "model.safetensors"), {}
    for key, weight in weights.items():
        if "_proj" not in key:
            packed[key] = weight
            continue
        groups = (
            weight.reshape(1, -1)
            if arguments.strategy == "tensor"
            else weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        )
        whole = {"global_scale": generate_gparam(weight.min(), weight.max())} if name == "NVFP4" else {}
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, **whole)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        state = compressor.compress(state | {f"weight_{leaf}": each for leaf, each in whole.items()}, scheme)
        packed |= {key.removesuffix("weight") + leaf: each.contiguous() for leaf, each in state.items()}
        if state["weight_scale"].dtype == torch.bfloat16:  # or the package would round its results to that
            state["weight_scale"] = state["weight_scale"].float()
        weights[key] = compressor.decompress(state, scheme)["weight"].float().contiguous()
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(packed, shutil.copytree(plain, target) / "model.safetensors")
    groups = {"group_0": scheme.model_dump(mode="json")}
    edit_config(
        target, quantization_config={"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    )
    return target


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(plain, tmp_path, name):
    folder = write_compressed(plain, tmp_path / "packed", name)
    checkpoint, expected = open_checkpoint(str(folder)), load_file(plain / "model.safetensors")
    for weight in weights_of(checkpoint.model):
        found = checkpoint.reader().read(weight).astype(np.float32)
        # The package gives NVFP4's values in bfloat16.
        np.testing.assert_allclose(found, expected[weight.name].float(), rtol=2**-8 if name == "NVFP4" else 0)
    if "FP8" in name:
        assert_near(baton_logprobs("cpu", folder), reference_logprobs(load_reference(plain)))
    else:
        assert_near_with_int8_inputs(baton_logprobs("cpu", folder), load_reference(plain))
    assert_keeps_its_size(folder)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("awq", {"group_size": 128, "version": "gemm", "zero_point": True}),
        ("gptq", {"group_size": 128, "dynamic": {"-:.*lm_head": {}, "model.embed_tokens": {}}}),
        ("gptq", {"desc_act": True}),
        ("gptq", {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("gptq", {"bits": 3, "group_size": 96}),
        ("gptq", {"bits": 2, "group_size": 16}),
    ],
)
def test_awq_and_gptq(plain, tmp_path, method, settings):
    folder, reference = write_packed(plain, tmp_path / "packed", method, **settings), load_reference(plain)
    assert_near(baton_logprobs("torch", folder), reference_logprobs(reference))
    assert_near_with_int8_inputs(baton_logprobs("cpu", folder), reference)
    if settings.get("bits", 4) >= 4:
        assert_keeps_its_size(folder)


def test_awq_is_read_as_the_compressed_tensors_package_reads_it(plain, tmp_path):
    folder = write_packed(plain, tmp_path / "packed", "awq")
    stored, converter = load_file(folder / "model.safetensors"), AutoAWQConverter(group_size=32)
    converted = converter.process({name: each for name, each in stored.items() if name.startswith(DOWN)})
    state = {name.removeprefix(f"{DOWN}."): each for name, each in converted.items()}
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**SCHEMES["int4 with zero points"][1]))
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    expected = compressor.decompress(state | {"weight_scale": state["weight_scale"].float()}, scheme)["weight"]
    np.testing.assert_array_equal(open_checkpoint(str(folder)).tensors[f"{DOWN}.weight"].values(), expected)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "qwen3_next"])
def test_experts_and_fused_projections_in_act_order(tiny_copy, tmp_path, family):
    plain = tiny_copy(family)
    folder, reference = write_packed(plain, tmp_path / "packed", "gptq", desc_act=True), load_reference(plain)
    assert_near(baton_logprobs("torch", folder), reference_logprobs(reference), limit=1e-3)
    assert_near_with_int8_inputs(baton_logprobs("cpu", folder), reference)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"desc_act": False}, "g_idx does not fit group_size and desc_act"),
        ({"group_size": 64}, r"qzeros has the shape \[8, 32\], but config.json implies \[4, 32\]"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format 'marlin', which Baton does not support"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv', which Baton does not support"),
        ({"quant_method": "compressed-tensors", "transform_config": {"groups": 1}}, "has transform_config"),
    ],
)
def test_settings_that_do_not_describe_the_tensors_are_refused(plain, tmp_path, settings, message):
    folder = write_packed(plain, tmp_path / "packed", "gptq", desc_act=True)
    edit_config(folder, quantization_config={"quant_method": "gptq", "group_size": 32, "desc_act": True} | settings)
    with pytest.raises(SetupError, match=message):
        baton_logprobs("cpu", folder)


def test_a_push_of_quantized_tensors_is_refused_and_not_dropped(plain, tmp_path):
    folder = write_packed(plain, tmp_path / "packed", "awq")
    with pytest.raises(RequestError, match=r"_proj\.\w+ is part of a quantized matrix"):
        TensorIndex(open_checkpoint(str(folder))).check(folder / "model.safetensors")


def test_int4_runs_as_its_rounded_weights_do(plain):
    checkpoint, weights = open_checkpoint(str(plain)), load_file(plain / "model.safetensors")
    found, reader = baton_logprobs("cpu", plain, quantization="int4"), quantizing(checkpoint.reader(), "int4")
    on_torch = baton_logprobs("torch", plain, quantization="int4")
    for weight in [each for each in weights_of(checkpoint.model) if len(each.shape) == 2]:
        exact, weights[weight.name] = weights[weight.name].float(), torch.from_numpy(reader.read(weight))
        # Of normal values, Q4_K's error is 0.072 and Q5_K's 0.037.
        limit = 0.037 if reader.format_of(weight).codes == "uint5" else 0.075
        assert (weights[weight.name] - exact).norm() / exact.norm() < limit
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    assert_near(on_torch, reference_logprobs(load_reference(plain)))
    assert_near_with_int8_inputs(found, load_reference(plain))
