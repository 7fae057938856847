"""Configs and tensor names as models were published, and as each version of transformers writes them."""

import json
import math
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from baton.checkpoint.checkpoint import open_checkpoint
from baton.errors import SetupError
from baton.layout import uses_state_pages
from baton.models.config import HFConfig
from baton.models.registry import find_architecture
from baton.ops.trace import weights_of
from tests.checkpoints import FAMILIES, write_tiny
from tests.models.reference import VOCAB_SIZE, baton_logprobs, edit_config, weights_id

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
# Each is in the older spelling. transformers turns it into the newer one.
OLDER = {
    "llama3": ("llama", {"rope_theta": 500_000, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "linear": ("llama", {"rope_theta": 5000, "rope_scaling": {"type": "linear", "factor": 4}, "head_dim": None}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen2 unused window": ("qwen2", {"use_sliding_window": False, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "gemma3": (
        "gemma3",
        {
            "layer_types": None,
            "sliding_window_pattern": 3,
            "rope_theta": 9000,
            "rope_local_base_freq": 700,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 6, "rope_scaling": None}),
    "deepseek_v3": ("deepseek_v3", {"rope_scaling": {"type": "yarn", **YARN}, "scoring_func": "sigmoid"}),
    "qwen3_next": ("qwen3_next", {"full_attention_interval": 3, "partial_rotary_factor": 0.5, "rope_theta": 1e7}),
    "gpt2": ("gpt2", {}),
}
PUBLISHED = {
    "DeepSeek-V3": {
        "model_type": "deepseek_v3",
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163_840,
        "rope_scaling": {"type": "yarn", **YARN},
    },
    "gemma-3-12b": {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "intermediate_size": 15_360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    },
}


def build(values):
    config = HFConfig(values, Path("config.json"))
    return find_architecture(config).build(config), config.used


def as_transformers_saves(values):
    return json.loads(AutoConfig.for_model(**deepcopy(values)).to_json_string())


def tiny_config(family, **changes):
    return {"model_type": family, **FAMILIES[family], **changes}


@pytest.mark.parametrize("name", OLDER)
def test_an_older_config_gives_the_same_model_and_shape(name):
    older = tiny_config(OLDER[name][0], **OLDER[name][1])
    newer = as_transformers_saves(older)
    for hint in ("sliding_window_pattern", "max_window_layers", "partial_rotary_factor", "rope_local_base_freq"):
        newer.pop(hint, None)
    assert build(older) == build(newer)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_absent_value_gets_transformers_default(tiny, family):
    def outcome(values):
        try:
            return build(values)
        except SetupError:
            return "refused"

    saved = json.loads((tiny(family) / "config.json").read_text())
    for name in saved.keys() - {"model_type"}:
        pruned = {key: value for key, value in saved.items() if key != name}
        try:
            completed = as_transformers_saves(pruned)
        except StrictDataclassError:  # its default does not fit the other values
            continue
        assert outcome(pruned) == outcome(completed), name


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shape_changes_whenever_the_model_does(tiny, family):
    saved = json.loads((tiny(family) / "config.json").read_text())
    model, shape = build(saved)
    for name, value in saved.items():
        if isinstance(value, int | float):
            try:
                other, other_shape = build(saved | {name: not value if isinstance(value, bool) else 2 * value})
            except SetupError:
                continue
            assert other == model or other_shape != shape, name


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_as_many_weights_as_in_transformers(name):
    model, _ = build(PUBLISHED[name])
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(PUBLISHED[name])))
    routing_biases = [buffer for name, buffer in reference.named_buffers() if name.endswith("correction_bias")]
    expected = sum(tensor.numel() for tensor in [*reference.parameters(), *routing_biases])
    assert sum(math.prod(weight.shape) for weight in weights_of(model)) == expected


@pytest.mark.parametrize(
    ("stated_tokens", "trained_tokens", "context_tokens"), [(1000, 1000, 4000), (1200, 1000, 4000), (5000, 1000, 5000)]
)
def test_yarn_lengthens_the_context(stated_tokens, trained_tokens, context_tokens):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": trained_tokens}
    model, _ = build(tiny_config("qwen2", max_position_embeddings=stated_tokens, rope_scaling=yarn))
    assert model.context_length == context_tokens


def test_a_window_as_long_as_the_context_is_no_window():
    def has_window(**changes):
        return any(map(uses_state_pages, build(tiny_config("mistral", **changes))[0].layer_states))

    assert has_window(sliding_window=2047)
    assert not has_window(sliding_window=2048)
    assert has_window(sliding_window=2048, rope_scaling={"type": "yarn", "factor": 2})


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_fused_experts_are_the_same_weights(tiny, tmp_path, family):
    reference = AutoModelForCausalLM.from_pretrained(tiny(family), dtype=torch.bfloat16)
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("mlp.experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert np.array_equal(baton_logprobs("torch", tmp_path), baton_logprobs("torch", tiny(family)))


def test_gpt2_without_its_prefix_is_the_same_weights(tiny, tiny_copy):
    path = tiny_copy("gpt2") / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, path)  # the causal mask was published too
    assert weights_id(path.parent) == weights_id(tiny("gpt2"))


def test_deepseeks_prediction_layer_is_not_read(tmp_path):
    write_tiny("deepseek_v3", tmp_path, vocab_size=VOCAB_SIZE, num_hidden_layers=3)
    edit_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=1)
    assert not any(".layers.2." in name for name in open_checkpoint(str(tmp_path)).tensors)


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes(tiny, family):
    checkpoint = open_checkpoint(str(tiny(family)))
    values = sum(tensor.numel() for tensor in load_file(tiny(family) / "model.safetensors").values())
    assert checkpoint.weight_bytes == 2 * values
    assert (checkpoint.hidden_size, checkpoint.vocab_size, checkpoint.context_length) == (64, VOCAB_SIZE, 2048)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters .* an object of full_attention"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types .* a list of 4"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 4}, "layer_types 'chunked_attention'"),
        ("gemma3", {"sliding_window": None}, "sliding_window is missing"),
        ("gpt2", {"activation_function": "relu"}, "activation_function 'relu'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head is 5 but must be a divisor of n_embd"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk_attention_config"),
        ("mixtral", {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new'"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5 but must be at most 4"),
        ("mixtral", {"intermediate_size": 48}, r"block_sparse_moe.experts.0.w1.weight has the shape \[40, 64\]"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "a list of integers"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob True"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ("deepseek_v2", {"scoring_func": "sigmoid"}, "scoring_func 'sigmoid'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ("deepseek_v3", {"n_group": 3}, "n_group is 3 but must be a divisor of n_routed_experts"),
        ("deepseek_v3", {"n_group": 8}, "2 experts in each group"),
        ("deepseek_v3", {"topk_group": 3}, "at most n_group"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim 7"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 4}, "layer_types 'sliding_attention'"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "a divisor of linear_num_value_heads"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tiny_copy, family, changes, message):
    folder = tiny_copy(family)
    edit_config(folder, **changes)
    with pytest.raises(SetupError, match=message):
        open_checkpoint(str(folder))
