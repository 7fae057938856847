"""Checkpoints for tests: one small real model, and tiny random ones that transformers writes."""

import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from baton.checkpoint.hub import find_folder

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW_TOKENS = 24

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
    "qwen3_next": {
        **_EXPERTS,
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "head_dim": 32,
        "num_experts": 8,
        "shared_expert_intermediate_size": 48,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
}

# The engine sees only a model's kinds of state, and its experts. These families have all of them between them.
STATE_FAMILIES = ("mistral", "gemma3", "qwen3_moe", "deepseek_v3", "qwen3_next")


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

    config = AutoConfig.for_model(**deepcopy({"model_type": family, **FAMILIES[family], **config_overrides}))
    model = AutoModelForCausalLM.from_config(config)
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
    routing_biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *routing_biases]:
            if tensor.dim() > 1:
                inputs = tensor.shape[0 if ".c_" in name else -1]  # GPT-2's matrices are transposed
                tensor.normal_(0, 1.5 / inputs**0.5, generator=generator)
            elif name.endswith("A_log"):
                tensor.uniform_(-5, -1, generator=generator)  # slow decay, so that a lost state shows for long
            else:
                usual = 0 if name.endswith("bias") else float(tensor[0])  # 1 or 0, by the kind of norm
                tensor.normal_(usual, 0.2, generator=generator)
