"""Every family on both backends against float32 transformers, on tiny random checkpoints."""

import re
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

from baton.backends import load_runner
from baton.checkpoint.checkpoint import open_checkpoint
from baton.layout import AttentionState, LatentState, RecurrentState
from baton.models import registry
from baton.ops.trace import weights_of
from tests.backends.driving import options_for
from tests.checkpoints import FAMILIES, LONGROPE, WINDOW_TOKENS, config_values, randomize, write_tiny
from tests.models.reference import (
    BACKENDS,
    VOCAB_SIZE,
    assert_near,
    baton_logprobs,
    load_reference,
    near_tied_tokens,
    reference_logprobs,
    round_matrices,
)

pytestmark = pytest.mark.slow

FLOAT16_KV_LIMIT = 0.02
# Random weights magnify rounding. Normal errors would have their 90th percentile at 2.4 times their median, and
# the log probabilities of a wrong token are off by 1.2 to 1.7 on average.
INT8_MEDIAN_LIMIT, INT8_P90_LIMIT, INT8_TAIL_LIMIT = 0.15, 0.45, 1.0
# Rounding moves a router's logits by about this much, so experts that are closer may swap.
FLOAT16_KV_TIE, INT8_TIE = 0.01, 0.1
INHERITED_SHARE = 0.1  # of the error of a token whose experts swapped, by the later tokens that attend to it
INHERITED_SHARES = {"gemma4_moe": 0.25}  # it normalizes what attention gives, which magnifies a change

LINEAR = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW_TOKENS}
VARIANTS = {
    "llama": {
        "float16": {"dtype": "float16"},
        "tied and sharded": {"tie_word_embeddings": True, "sharded": True},
        "biases": {"attention_bias": True, "mlp_bias": True},
        "no grouping": {"num_key_value_heads": 4},
        "own head_dim": {"head_dim": 26, "num_key_value_heads": 1},
        "large epsilon": {"rms_norm_eps": 0.1},
        "linear rope": {"rope_parameters": LINEAR},
        "llama3 rope": {"rope_parameters": LLAMA3},
    },
    "qwen2": {
        "unused window": {"sliding_window": WINDOW_TOKENS, "max_window_layers": 0},
        "late window": {**QWEN_WINDOW, "max_window_layers": 1},
        "listed window": {**QWEN_WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    },
    "qwen3": {
        "biases and window": {"attention_bias": True, **QWEN_WINDOW, "max_window_layers": 1},
        "yarn": {"rope_parameters": YARN},
        "yarn untruncated": {"rope_parameters": {**YARN, "truncate": False, "beta_fast": 16, "beta_slow": 2}},
        "yarn attention_factor": {"rope_parameters": {**YARN, "attention_factor": 0.9}},
        "yarn without factor": {"rope_parameters": {**YARN, "factor": None}},
        "yarn mscales": {"rope_parameters": {**YARN, "mscale": 1.5, "mscale_all_dim": 0.7}},
    },
    "gpt2": {
        "untied": {"tie_word_embeddings": False, "n_inner": 72, "layer_norm_epsilon": 0.1},
        "scaled by layer": {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu_fast"},
        "unscaled": {"scale_attn_weights": False, "num_attention_heads": 16},
    },
    "mistral": {
        "no window": {"sliding_window": None, "head_dim": 24},
        "listed window": {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 16},
    },
    "gemma3": {
        "scaled rope": {"rope_parameters": {"full_attention": LINEAR}, "attention_bias": True},
        "window as long as the context": {"sliding_window": 2048},
    },
    "qwen3_moe": {
        "some dense layers": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        "plain scores and window": {"norm_topk_prob": False, **QWEN_WINDOW},
    },
    "mixtral": {"window": {"sliding_window": WINDOW_TOKENS}},
    "deepseek_v2": {
        "query latent and biases": {"q_lora_rank": 24, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
        "groups": {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0},
        "yarn": {"rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707}},
    },
    "deepseek_v3": {
        "yarn": {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5}},
        "rotary by halves": {"rope_interleave": False, "q_lora_rank": None, "norm_topk_prob": False},
    },
    "qwen3_next": {
        "recurrent last": {"num_hidden_layers": 3, "mlp_only_layers": [1], "attention_bias": True},
        "other heads": {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2, "rope_parameters": YARN},
    },
    "gemma4": {
        "no sharing or cap": {"num_kv_shared_layers": 0, "final_logit_softcapping": None, "attention_bias": True}
    },
    "granite": {"biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}},
    "granitemoehybrid": {
        "dense with rope": {"num_local_experts": 0, "position_embedding_type": "rope"},
        "groups and biases": {"mamba_n_groups": 4, "mamba_proj_bias": True, "mamba_conv_bias": False},
    },
    "nemotron_h": {
        "latent experts": {
            "hybrid_override_pattern": "E*M-EE",
            "moe_latent_size": 24,
            "mlp_bias": True,
            "use_bias": True,
        }
    },
    "smollm3": {"window": {"use_sliding_window": True, "sliding_window": WINDOW_TOKENS}},
    "glm4_moe": {"one choice in groups": {"n_group": 2, "num_experts_per_tok": 1, "use_qk_norm": False}},
    "phi3": {
        "window": {"sliding_window": WINDOW_TOKENS},
        "longrope": {"original_max_position_embeddings": 64, "rope_parameters": LONGROPE},
    },
    "lfm2": {"biases": {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}},
    "lfm2_moe": {"plain scores": {"use_expert_bias": False, "norm_topk_prob": False}},
}


@pytest.mark.parametrize(
    ("family", "variant"), [(family, name) for family in FAMILIES for name in ["plain", *VARIANTS.get(family, {})]]
)
def test_logprobs_match_transformers(tmp_path, family, variant):
    write_tiny(family, tmp_path, vocab_size=VOCAB_SIZE, **VARIANTS.get(family, {}).get(variant, {}))
    reference = load_reference(tmp_path)
    expected, is_tied = reference_logprobs(reference), near_tied_tokens(reference, FLOAT16_KV_TIE)
    assert is_tied.mean() < 0.15
    for backend in BACKENDS:
        assert_near(baton_logprobs(backend, tmp_path), expected)
        errors = np.abs(baton_logprobs(backend, tmp_path, kv_dtype="float16") - expected).max(axis=1)
        swap_errors = np.where(is_tied & (errors > FLOAT16_KV_LIMIT), errors, 0)
        limits = FLOAT16_KV_LIMIT + INHERITED_SHARES.get(family, INHERITED_SHARE) * np.maximum.accumulate(swap_errors)
        np.testing.assert_array_less(errors[~is_tied], limits[~is_tied])


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_stays_near(tiny, family):
    reference = load_reference(tiny(family))
    expected, is_tied = reference_logprobs(reference), near_tied_tokens(reference, INT8_TIE)
    assert is_tied.mean() < 0.7
    # A swap of experts also disturbs the tokens after it. Where there is none, the tail is the largest error.
    tail = 0.99 if is_tied.any() else 1
    for backend in BACKENDS:
        errors = np.abs(baton_logprobs(backend, tiny(family), "float16", "int8") - expected)
        assert 1e-3 < np.median(errors) < INT8_MEDIAN_LIMIT
        assert np.quantile(errors, 0.9) < INT8_P90_LIMIT
        assert np.quantile(errors[~is_tied], tail) < INT8_TAIL_LIMIT


def test_float32_weights(tmp_path):
    reference = load_reference(write_tiny("llama", tmp_path, vocab_size=VOCAB_SIZE, dtype="float32"))
    assert_near(baton_logprobs("torch", tmp_path), reference_logprobs(reference))
    assert_near(baton_logprobs("cpu", tmp_path), reference_logprobs(round_matrices(reference)))


def test_the_served_context_length_chooses_longropes_factors(tmp_path):
    """transformers chooses by the prompt's length, which here fits the original context."""
    write_tiny("phi3", tmp_path, vocab_size=VOCAB_SIZE, original_max_position_embeddings=256, rope_parameters=LONGROPE)
    expected = reference_logprobs(load_reference(tmp_path))
    assert_near(baton_logprobs("cpu", tmp_path, context_tokens=256), expected)
    assert np.abs(baton_logprobs("cpu", tmp_path, context_tokens=257) - expected).max() > 0.1
    assert open_checkpoint(str(tmp_path), context_tokens=256).shape != open_checkpoint(str(tmp_path)).shape


SMALL_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize("has_published_names", [True, False])
@pytest.mark.parametrize(
    ("model_type", "family", "vision"),
    [
        ("gemma3", "gemma3", SMALL_VISION),
        ("gemma4", "gemma4", SMALL_VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 8}),
        ("gemma4_unified", "gemma4_unified", None),
        ("mistral3", "mistral", SMALL_VISION),
        ("mistral3", "ministral3", SMALL_VISION),
    ],
)
def test_the_text_part_of_a_model_that_reads_images(tmp_path, model_type, family, vision, has_published_names):
    text = config_values(family, vocab_size=VOCAB_SIZE)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model.model.language_model, seed=0)
    model.save_pretrained(tmp_path, save_original_format=has_published_names)
    assert_near(baton_logprobs("torch", tmp_path), reference_logprobs(model.eval()))


def test_the_manuals_new_family(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs/internals/families.md"
    [code] = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(code, module := {})
    architecture = registry.Architecture("SeedOssForCausalLM", "seed_oss", module["seed_oss"])
    monkeypatch.setattr(registry, "ARCHITECTURES", [architecture])
    monkeypatch.setitem(FAMILIES, "seed_oss", FAMILIES["llama"])
    write_tiny("seed_oss", tmp_path, vocab_size=VOCAB_SIZE)
    assert_near(baton_logprobs("cpu", tmp_path), reference_logprobs(load_reference(tmp_path)))


def test_what_layers_keep(tiny):
    def states(family):
        return open_checkpoint(str(tiny(family))).layer_states

    assert states("mistral") == (AttentionState(2, 16, WINDOW_TOKENS),) * 2
    assert states("gemma3") == (AttentionState(2, 32, WINDOW_TOKENS), AttentionState(2, 32)) * 2
    assert states("deepseek_v3") == (LatentState(rank=32, rotary_dim=8),) * 2
    assert states("qwen3_next") == (RecurrentState(2, 2, 16, 24, taps=4), AttentionState(2, 32)) * 2


def test_int8_leaves_small_and_sensitive_matrices_alone(tiny):
    def precise(family):
        weights = weights_of(open_checkpoint(str(tiny(family))).model)
        return {weight.name.split(".")[-2] for weight in weights if weight.keeps_precision}

    assert precise("llama") == set()
    assert precise("gpt2") == {"wpe"}
    assert precise("deepseek_v3") == {"gate", "kv_b_proj"}
    assert precise("qwen3_next") == {"gate", "shared_expert_gate", "in_proj_ba", "conv1d"}


def test_weights_id_follows_the_values_and_not_the_files(tmp_path):
    def weights_id(name, **options):
        folder = write_tiny("llama", tmp_path / name, vocab_size=VOCAB_SIZE, **options)
        checkpoint = open_checkpoint(str(folder))
        load_runner(
            "cpu", checkpoint.model, reader := checkpoint.reader(), options_for(checkpoint.layer_states)
        ).close()
        return reader.digest()

    assert weights_id("single") == weights_id("sharded", sharded=True) != weights_id("other", seed=1)
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
