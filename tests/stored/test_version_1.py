"""A folder that version 1 of the stored format wrote, which every later Baton must read.

Never write it again: a failure here means that users' caches would be lost. A new version adds a folder beside it.
"""

import json
import shutil
from hashlib import shake_128
from math import prod
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import baton
from baton.models.config import HFConfig
from baton.models.registry import find_architecture
from baton.ops.trace import weights_of

SAMPLE = Path(__file__).parent / "version_1"
MODELS = json.loads((SAMPLE / "models.json").read_text())
REQUEST = {
    "input_ids": list(range(3, 12)),
    "sampling_params": {"max_new_tokens": 1, "temperature": 0},
    "token_ids_logprob": list(range(32)),
    "return_logprob": True,
    "cache_salt": "sample",
}


IMAGE_MODEL = {
    "model_type": "idefics3",
    "text_config": MODELS["llama"],
    "vision_config": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 8,
        "patch_size": 2,
    },
    "image_token_id": 31,
}
IMAGE_TOKENS = {"<fake_token_around_image>": 29, "<global-img>": 30, "<image>": 31}
IMAGE_REQUEST = REQUEST | {
    "input_ids": [3, 4, 5, 6, 7, 31, 8, 31, 9, 10],
    "image_data": [Image.frombytes("RGB", (8, 8), shake_128(name).digest(192)) for name in (b"first", b"second")],
}


def write_model(folder, values):
    """Its weights follow from their names, and so from no library's version."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(values))
    special = IMAGE_TOKENS if "vision_config" in values else {}
    tokenizer = Tokenizer(WordLevel({f"w{token}": token for token in range(32 - len(special))} | special, "w0"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    if special:
        (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    config = HFConfig.read(folder / "config.json")
    shapes = {weight.name: weight.stored_shape for weight in weights_of(find_architecture(config).build(config))}
    noise = {
        name: np.frombuffer(shake_128(name.encode()).digest(prod(shape)), np.int8) for name, shape in shapes.items()
    }
    save_file(
        {name: (noise[name] / 256).astype(np.float16).reshape(shapes[name]) for name in shapes},
        folder / "model.safetensors",
    )
    return folder


def answer(model, folder=None, request=REQUEST, **options):
    if folder:
        options |= {"enable_hierarchical_cache": True, "hicache_storage_path": str(folder)}
    with baton.Engine(model, page_size=4, max_total_tokens=64, **options) as engine:
        found = engine.generate(**request)["meta_info"]
    return found["cached_tokens"], [entry[0] for entry in found["output_token_ids_logprobs"][0]]


@pytest.mark.parametrize(
    ("values", "sample", "asked", "stored_tokens"),
    [*((values, "kv", REQUEST, 8) for values in MODELS.values()), (IMAGE_MODEL, "kv_images", IMAGE_REQUEST, 20)],
    ids=[*MODELS, "images"],
)
def test_the_sample_is_read(tmp_path, values, sample, asked, stored_tokens):
    model, folder = write_model(tmp_path / "model", values), shutil.copytree(SAMPLE / sample, tmp_path / "kv")
    for path in [folder, *folder.rglob("*")]:  # git keeps no such modes
        path.chmod(0o700 if path.is_dir() else 0o600)
    # Later kernels have another numerics id.
    cached_tokens, logprobs = answer(model, folder, asked, hicache_allow_other_numerics=True)
    assert cached_tokens == stored_tokens
    assert logprobs == pytest.approx(answer(model, None, asked)[1], abs=1e-3)
