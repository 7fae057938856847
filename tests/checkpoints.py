"""Checkpoints for tests: one small real model, and tiny random ones that transformers writes."""

import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from baton.checkpoint.hub import find_folder

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT_MODEL = "ibm-granite/granite-4.0-350m"  # the smallest that calls tools well
WINDOW_TOKENS = 24
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [1.0, 2.0, 8.0, 30.0],
}

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_COMMON = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = {**_COMMON, "intermediate_size": 136, "num_key_value_heads": 2}
_EXPERTS = {**_DENSE, "moe_intermediate_size": 40, "num_experts_per_tok": 3}
_LATENT = {
    **_EXPERTS,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "n_routed_experts": 8,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_DELTA_NET = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GEMMA4 = {
    **_DENSE,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW_TOKENS,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 4.0,
}
_GRANITE = {
    **_DENSE,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
_LFM2 = {**_DENSE, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_NO_PADDING = {"pad_token_id": None}

# The arguments of transformers' config class for each model type.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _DENSE,
    "qwen2": _DENSE,
    "qwen3": {**_DENSE, "head_dim": 32},
    "gpt2": _COMMON,
    "mistral": {**_DENSE, "sliding_window": WINDOW_TOKENS},
    "gemma3": {
        **_DENSE,
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW_TOKENS,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
    },
    "qwen3_moe": {**_EXPERTS, "head_dim": 32, "num_experts": 8, "norm_topk_prob": True},
    "mixtral": {**_DENSE, "intermediate_size": 40, "num_local_experts": 4},
    "deepseek_v2": {**_LATENT, "q_lora_rank": None},
    "deepseek_v3": {**_LATENT, "q_lora_rank": 24, "n_group": 2, "topk_group": 1},
    "qwen3_next": {**_EXPERTS, **_DELTA_NET, "num_experts": 8, "shared_expert_intermediate_size": 48},
    "qwen3_5": {**_DENSE, **_DELTA_NET, "model_type": "qwen3_5_text"},
    "qwen3_5_moe": {
        **_EXPERTS,
        **_DELTA_NET,
        "model_type": "qwen3_5_moe_text",
        "num_experts": 8,
        "shared_expert_intermediate_size": 48,
    },
    "gemma4": {
        **_GEMMA4,
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_moe": {
        **_GEMMA4,
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 40,
    },
    "gemma4_unified": {**_GEMMA4, "model_type": "gemma4_unified_text", "attention_k_eq_v": True},
    "gpt_oss": {
        **_DENSE,
        "intermediate_size": 32,
        "head_dim": 16,
        "sliding_window": WINDOW_TOKENS,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 2.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 64,
            "truncate": False,
        },
    },
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, "intermediate_size": 40, "num_local_experts": 4},
    "granitemoehybrid": {
        **_GRANITE,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "intermediate_size": 40,
        "num_local_experts": 4,
        "shared_intermediate_size": 48,
        "mamba_n_heads": 8,
        "mamba_d_state": 20,
    },
    "nemotron_h": {
        **_DENSE,
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "M-M*EM",
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 24,
        "n_groups": 2,
        "ssm_state_size": 16,
        "moe_intermediate_size": 40,
        "moe_shared_expert_intermediate_size": 48,
        "routed_scaling_factor": 1.5,
    },
    "smollm3": {**_DENSE, **_NO_PADDING, "no_rope_layer_interval": 2},
    "glm4_moe": {**_EXPERTS, "head_dim": 32, "n_routed_experts": 8, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": {**_LATENT, "q_lora_rank": 24},
    "ministral3": {
        **_DENSE,
        "head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 64.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "phi3": {**_DENSE, **_NO_PADDING},
    "lfm2": {**_LFM2, "block_multiple_of": 8},
    "lfm2_moe": {**_LFM2, **_EXPERTS, "num_hidden_layers": 3, "num_dense_layers": 1, "num_experts": 8},
}
# The engine sees only a model's kinds of state, and its experts. These families have all of them between them.
STATE_FAMILIES = ("mistral", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h", "lfm2")


def config_values(family: str, **overrides: Any) -> dict[str, Any]:
    values = deepcopy({"model_type": family, **FAMILIES[family], **overrides})
    if values.get("hidden_size_per_layer_input"):
        values["vocab_size_per_layer_input"] = values["vocab_size"]
    return values


def write_weights(
    family: str,
    folder: Path | str,
    *,
    seed: int = 0,
    dtype: str = "bfloat16",
    sharded: bool = False,
    **config_overrides: Any,
) -> Path:
    """Write a random model with no tokenizer, which needs no hub."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_values(family, **config_overrides)))
    randomize(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="40KB" if sharded else "1GB")
    return Path(folder)


def write_tiny(family: str, folder: Path | str, **options: Any) -> Path:
    """Write a random model with the real model's tokenizer, so that it can be served."""
    folder, real_folder = write_weights(family, folder, **options), find_folder(REAL_MODEL)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(real_folder / name, folder / name)
    return folder


def write_tiny_llama(folder: Path | str, *, tied: bool = True, **options: Any) -> Path:
    return write_tiny("llama", folder, **{"tie_word_embeddings": tied, **options})


def randomize(model: Any, seed: int) -> None:
    """With the usual initialisation the layers add almost nothing, and a wrong one would go unnoticed."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    saved_buffers = [(name, each) for name, each in model.named_buffers() if name.endswith(("_bias", "layer_scalar"))]
    is_gpt_oss, is_gemma4 = (name in type(model).__name__ for name in ("GptOss", "Gemma4"))
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *saved_buffers]:
            if tensor.dim() > 1:
                is_transposed = ".c_" in name or (is_gpt_oss and tensor.dim() == 3)
                inputs = tensor.shape[-2 if is_transposed else -1]
                tensor.normal_(0, 1.5 / inputs**0.5, generator=generator)
            elif name.endswith("A_log"):
                tensor.uniform_(-5, -1, generator=generator)  # slow decay, so that a lost state shows for long
            else:
                usual = 0 if name.endswith("bias") else float(tensor[0])  # 1 or 0, by the kind of norm
                tensor.normal_(usual, 0.2, generator=generator)
            # Gemma 4 leaves it to these to scale its attention scores and its router's logits.
            if is_gemma4 and name.endswith(("k_norm.weight", "router.scale")):
                tensor *= len(tensor) ** (-0.5 if "k_norm" in name else 0.5)
