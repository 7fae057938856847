"""A draft head computes what the published one does. A wrong one would change no answer, and only be slow."""

from itertools import product

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from tests.backends.driving import fill_with_nan, open_runner, read_logprobs, requested_logprobs, run
from tests.draft_heads import FAMILIES, draft_logprobs, write_with_head
from tests.gguf_files import write_gguf

TOKENS, DRAFTS, PAGES = [(7 * at * at + 3) % 300 for at in range(31)], [5, 200, 17], [5, 2, 7]
ASKED = range(300)
ROUNDING_ERRORS = {"float16": 0.01, "int8": 0.2}  # another position's logits are off by more than 1


def drafted_logprobs(runner, has_state_pages):
    """The model computes all but the last token: in a chunk, by one token alone, and with rejected drafts."""
    state_pages, rejected = (PAGES, (8, 9)) if has_state_pages else ((), ())
    chunks = [(0, TOKENS[:18], ()), (18, TOKENS[18:19], ()), (19, [*TOKENS[19:-1], 9, 9], rejected)]
    for start, tokens, draft_pages in chunks:
        run(runner, StepPlan((Segment(start, tokens, PAGES, b"", state_pages, draft_state_pages=draft_pages),), ()))
    plans = [
        StepPlan((Segment(position, [token], PAGES),), read_logprobs([0], ASKED), is_for_draft_head=True)
        for position, token in enumerate([TOKENS[-1], *DRAFTS], len(TOKENS) - 1)
    ]
    return requested_logprobs(run(runner, *plans))


@pytest.mark.parametrize("family", FAMILIES)
def test_its_logits_match_plain_pytorch(family, tmp_path):
    folder = write_with_head(family, tmp_path, vocab_size=300)
    checkpoint, expected = (
        open_checkpoint(str(folder)).with_draft_head(),
        draft_logprobs(family, folder, TOKENS, DRAFTS),
    )
    assert np.abs(expected[0] - expected[1]).mean() > 1
    for backend, kv_dtype in product(("cpu", "torch"), ("float32", "float16", "int8")):
        with open_runner(backend, checkpoint, kv_dtype=kv_dtype) as runner:
            fill_with_nan(runner)
            errors = np.abs(drafted_logprobs(runner, family.startswith("qwen")) - expected)
        if kv_dtype == "float32":
            assert errors.max() < 1e-3, backend
        else:  # a random layer magnifies the rounding with each draft, so only the first is compared
            assert errors[0].mean() < ROUNDING_ERRORS[kv_dtype], (backend, kv_dtype)


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3"])
def test_so_do_those_of_the_triton_kernels(family, tmp_path):
    folder = write_with_head(family, tmp_path, vocab_size=300)
    expected = draft_logprobs(family, folder, TOKENS, DRAFTS)
    options = {"uses_triton": True, "graph_rows": 2, "max_sequences": 2, "context_tokens": 64, "pool_tokens": 256}
    with open_runner("torch", open_checkpoint(str(folder)).with_draft_head(), kv_dtype="float32", **options) as runner:
        assert np.abs(drafted_logprobs(runner, family.startswith("qwen")) - expected).max() < 1e-3


@pytest.mark.parametrize("family", ["qwen3_5", "glm4_moe"])
def test_a_gguf_file_s_head_is_read(family, tmp_path):
    """llama.cpp's converter gives Qwen's head DeepSeek's names, as the layer after the last."""
    folder = write_with_head(family, tmp_path, vocab_size=300)
    expected, file = draft_logprobs(family, folder, TOKENS, DRAFTS), folder / "model.safetensors"
    layers = 4 if family == "qwen3_5" else 2
    names = {"layers.0.": "", "fc.": "eh_proj.", "pre_fc_norm_embedding.": "enorm.", "pre_fc_norm_hidden.": "hnorm."}
    tensors = {name: each.float() for name, each in load_file(file).items()}
    for own, usual in (names | {"norm.": "shared_head.norm."}).items():
        tensors = {name.replace(f"mtp.{own}", f"model.layers.{layers}.{usual}"): each for name, each in tensors.items()}
    save_file(tensors, file)

    def count_the_head(metadata, _):
        architecture = metadata["general.architecture"]
        metadata |= {f"{architecture}.block_count": layers + 1, f"{architecture}.nextn_predict_layers": 1}

    path = write_gguf(folder, tmp_path / "model.gguf", ["BF16"], change=count_the_head)
    with open_runner("cpu", open_checkpoint(str(path)).with_draft_head(), kv_dtype="float32") as runner:
        assert np.abs(drafted_logprobs(runner, family == "qwen3_5") - expected).max() < 1e-3
