"""Qwen3-VL and Qwen3.5 on tiny random checkpoints, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

import baton
from baton.api.python.arguments import as_data_url
from baton.checkpoint.checkpoint import open_checkpoint
from baton.checkpoint.hub import find_folder
from baton.errors import RequestError
from baton.images.process import cut
from baton.layout.parallel import IndivisibleError, Parallelism, Shard
from baton.models.config import HFConfig
from baton.models.vision.tiling import read_dynamic_resolution
from tests.checkpoint.fp8 import quantize
from tests.checkpoints import FAMILIES, REAL_MODEL, randomize
from tests.images.reference import draw, saved
from tests.models.reference import BACKENDS, assert_near, baton_logprobs, edit_config
from tests.servers import together, up

PAD = "<|image_pad|>"
IMAGE = f"<|vision_start|>{PAD}<|vision_end|>"
TEXT, IMAGES = f"Compare {IMAGE} with{IMAGE}, please, and say why.", [draw(50, 41), draw(9, 30, seed=1)]
SCORED = list(range(0, 49000, 500))
SETTINGS = {"size": {"shortest_edge": 400, "longest_edge": 1600}, "patch_size": 4, "merge_size": 2}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    f"{{{{ '{IMAGE}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endfor %}}"
)
_VISION = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
}
_DEEPSTACK = _VISION | {"deepstack_visual_indexes": [0, 2]}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_LAYERS = {"num_hidden_layers": 4, "rope_parameters": _ROPE | {"mrope_section": [8, 5, 3]}}
_HYBRID = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
MODELS = {
    "qwen3_vl": (FAMILIES["qwen3"] | _LAYERS, _DEEPSTACK),
    "qwen3_vl_moe": (FAMILIES["qwen3_moe"] | _LAYERS, _DEEPSTACK),
    "qwen3_5": (FAMILIES["qwen3_5"] | _HYBRID, _VISION),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe"] | _HYBRID, _VISION),
}


def write_model(folder, model_type):
    tokenizer = Tokenizer.from_file(str(find_folder(REAL_MODEL) / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|vision_start|>", PAD, "<|vision_end|>"])
    text, vision = MODELS[model_type]
    config = AutoConfig.for_model(
        model_type,
        text_config=text | {"vocab_size": tokenizer.get_vocab_size()},
        vision_config=vision,
        image_token_id=tokenizer.token_to_id(PAD),
    )
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model, seed=0)
    model.model.visual.patch_embed.proj.weight.data /= 4  # `randomize` counts only its last axis as inputs
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(SETTINGS))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_model(tmp_path_factory.mktemp(name), name) for name in MODELS}


def reference(folder, output_tokens):
    """The log probabilities of `SCORED` after each token of the prompt and the output."""
    tokenizer, inputs = Tokenizer.from_file(str(folder / "tokenizer.json")), Qwen2VLImageProcessorPil(**SETTINGS)
    inputs = inputs(IMAGES, return_tensors="pt")
    text = TEXT.replace(PAD, "{}").format(*(PAD * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]))
    tokens = torch.tensor([tokenizer.encode(text).ids + output_tokens])
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(tokens, **inputs, mm_token_type_ids=(tokens == tokenizer.token_to_id(PAD)).int()).logits
    return logits[0, :-1].log_softmax(1).numpy()[:, SCORED]


FIELDS = {"return_logprob": True, "token_ids_logprob": SCORED}
GREEDY = {"temperature": 0, "max_new_tokens": 5, "ignore_eos": True}


def values(rows):
    return [[entry[0] for entry in row] for row in rows if row]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_in_chunks_and_while_decoding(models, name, backend):
    options = {"kv_cache_dtype": "float32", "chunked_prefill_size": 16, "max_total_tokens": 256}
    with baton.Engine(models[name], backend=backend, **options) as engine:
        reply = engine.generate(TEXT, GREEDY, image_data=IMAGES, logprob_start_len=0, **FIELDS)
    found = [values(reply["meta_info"][f"{part}_token_ids_logprobs"]) for part in ("input", "output")]
    assert_near(np.concatenate(found), reference(models[name], reply["output_ids"]), 2e-4)


@pytest.mark.parametrize(("name", "ranks"), [("qwen3_vl", "--tp-size"), ("qwen3_5", "--pp-size")])
def test_the_split_ranks_and_the_cache_change_no_bit(models, name, ranks):
    with baton.Engine(models[name], backend="cpu", max_total_tokens=256) as engine:
        reply = engine.generate(TEXT, GREEDY, image_data=IMAGES, **FIELDS)
        expected = values(reply["meta_info"]["output_token_ids_logprobs"])
        assert_near(expected, reference(models[name], reply["output_ids"])[-5:], 0.02)
        with pytest.raises(RequestError, match="one side over 200 times the other"):
            engine.generate(IMAGE, GREEDY, image_data=draw(1, 201))
    urls = list(map(as_data_url, IMAGES))
    body = {"text": TEXT, "sampling_params": GREEDY, **FIELDS}
    with up(models[name], ranks, 2, "--chunked-prefill-size", 24, "--max-total-tokens", 1024) as split:
        first, swapped = together(lambda each: split.ok("/generate", body | {"image_data": each}), [urls, urls[::-1]])
        again = split.ok("/generate", body | {"image_data": urls})
        parts = [{"type": "image_url", "image_url": {"url": urls[1]}}, {"type": "text", "text": PAD}]
        assert split.ok("/v1/chat/completions", {"messages": [{"role": "user", "content": parts}], "max_tokens": 1})
    first, swapped, again = (reply["meta_info"] for reply in (first, swapped, again))
    assert first["transferred_tokens"] and again["cached_tokens"]
    found = [values(each["output_token_ids_logprobs"]) for each in (first, again, swapped)]
    assert found[0] == found[1] == expected != found[2]


def test_experts_may_be_transposed_as_in_the_published_checkpoints(models, tmp_path):
    folder = shutil.copytree(models["qwen3_vl_moe"], tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}, path)
    assert_near(baton_logprobs("cpu", folder), baton_logprobs("cpu", models["qwen3_vl_moe"]), 0)


def test_transposed_experts_in_fp8(models, tmp_path):
    folder = shutil.copytree(models["qwen3_vl_moe"], tmp_path / "fp8")
    tensors, plain = (load_file(folder / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if ".experts." in name]:
        by_expert = zip(*(quantize(matrix.T, (32, 32)) for matrix in plain[name]), strict=True)
        tensors[name], tensors[f"{name}_scale_inv"], plain[name] = map(torch.stack, by_expert)
    save_file(plain, shutil.copytree(folder, tmp_path / "plain") / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    for backend in BACKENDS:
        assert np.median(abs(baton_logprobs(backend, folder) - baton_logprobs(backend, tmp_path / "plain"))) < 0.002


def test_without_the_processors_file_the_published_settings_apply(models, tmp_path):
    shutil.copy(models["qwen3_5"] / "config.json", tmp_path)
    vision = open_checkpoint(str(tmp_path), "dummy").vision
    assert (vision.tiling.min_pixels, vision.stages[0].normalization.means) == (65_536, (0.5,) * 3)


def test_images_are_scaled_as_transformers_scales_them(tmp_path):
    resolution = read_dynamic_resolution(HFConfig(SETTINGS, tmp_path), patch_pixels=4, merged_patches=2)
    for size in [(1, 1), (12, 20), (36, 44), (97, 49), (70, 211), (400, 2), (3, 600), (1, 200)]:
        [(_, height, width)] = Qwen2VLImageProcessorPil(**SETTINGS)([draw(*size)])["image_grid_thw"]
        image = cut(saved(draw(*size)), resolution)
        assert (image.rows, image.columns) == (height // 2, width // 2)
        assert image.rows * image.columns <= resolution.max_tokens


def test_the_same_pixels_in_another_shape_are_another_image(tmp_path):
    resolution = read_dynamic_resolution(HFConfig(SETTINGS, tmp_path), patch_pixels=4, merged_patches=2)
    wide, tall = (cut(saved(draw(1, 1).resize(size)), resolution) for size in [(32, 16), (16, 32)])
    assert wide.tiles == tall.tiles and wide.digest != tall.digest


def test_deepstack_stays_on_the_first_stage(models):
    with pytest.raises(IndivisibleError, match="layers that take image features"):
        open_checkpoint(str(models["qwen3_vl"])).model.part(Shard(Parallelism(pipeline=4)))
