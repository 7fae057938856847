"""Weights that are not finite, or that overflow the type that they are converted to."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.torch import load_file, save_file

from baton import Engine
from baton.checkpoint.finite import largest_magnitude
from baton.errors import RequestError, SetupError
from tests.adapters import write_adapter
from tests.models.reference import edit_config, weights_id

UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
SCALES = f"{UP}_scale_inv"
SMALL = {"threads": 1, "max_total_tokens": 256}


def replace_tensors(folder, tensors, file="model.safetensors"):
    save_file({name: each.clone() for name, each in load_file(folder / file).items()} | tensors, folder / file)


def with_value(folder, name, value, dtype=torch.bfloat16):
    tensor = load_file(folder / "model.safetensors")[name].to(dtype, copy=True)
    tensor.view(-1)[-1] = value
    return {name: tensor}


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, float8_e4m3fn])
def test_the_largest_magnitude_is_numpys(dtype):
    generator = np.random.default_rng(0)
    for count in [1, 2, 3, 70] * 200:
        values = np.frombuffer(generator.bytes(count * np.dtype(dtype).itemsize), dtype)
        with np.errstate(invalid="ignore"):
            np.testing.assert_equal(largest_magnitude(values), np.abs(values.astype(np.float64)).max())


@pytest.mark.parametrize(
    ("name", "value", "dtype", "options", "cause"),
    [
        (UP, torch.nan, torch.bfloat16, {"backend": "cpu"}, "not finite"),
        (NORM, -torch.inf, torch.float16, {"backend": "cpu"}, "not finite"),
        (UP, 3.4e38, torch.float32, {"backend": "cpu"}, "at most"),
        (UP, 1e8, torch.bfloat16, {"backend": "cpu", "quantization": "int8"}, "at most"),
        (UP, torch.inf, torch.float32, {"backend": "torch"}, "not finite"),
        (UP, -1e5, torch.bfloat16, {"backend": "torch", "dtype": "float16"}, "at most 65504"),
    ],
)
def test_refused_at_start_and_in_updates(tiny, tiny_copy, name, value, dtype, options, cause):
    folder = tiny_copy("llama")
    replace_tensors(folder, bad := with_value(folder, name, value, dtype))
    with pytest.raises(SetupError, match=f"{name} .*{cause}"):
        Engine(folder, **options, **SMALL)
    with Engine(tiny("llama"), **options, **SMALL) as engine:
        ask = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
        before = engine.generate(**ask)["output_ids"]
        with pytest.raises(RequestError, match=f"{name} .*{cause}"):
            engine.update_weights_from_disk(folder)
        for check_only in (True, False):
            with pytest.raises(RequestError, match=f"{name} .*{cause}"):
                engine.update_weights_from_tensor(bad, check_only=check_only)
        assert engine.generate(**ask)["output_ids"] == before


@pytest.mark.parametrize(
    ("code", "scales", "named"),
    [(torch.nan, [1, 1], UP), (1, [1, torch.nan], SCALES), (448, [1e37, 1], UP), (448, [1, 1e37], None)],
)
def test_fp8_values_and_scales(tiny_copy, code, scales, named):
    folder, codes = tiny_copy("llama"), torch.ones(136, 64)
    codes[0, 0] = code
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    replace_tensors(folder, {UP: codes.to(torch.float8_e4m3fn), SCALES: torch.tensor(scales).float()[:, None]})
    if named is None:  # the largest value is not in the block with the largest scale
        assert weights_id(folder)
    else:
        with pytest.raises(SetupError, match=f"{named} has values that are not finite"):
            weights_id(folder)


def test_an_adapter_that_overflows_float16(tiny, tmp_path):
    folder = write_adapter(tiny("llama"), tmp_path, rank=4)
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"
    replace_tensors(folder, {name: torch.full((4, 64), 1e5)}, "adapter_model.safetensors")
    engine = Engine(tiny("llama"), backend="torch", dtype="float16", **SMALL)
    with engine, pytest.raises(RequestError, match=f"{UP} must be finite"):
        engine.load_lora_adapter("large", folder)
