"""llama.cpp's name for each of transformers' tensors."""

_MLP_ROLES = ("gate", "up", "down")
NUMBERED_ROLES = {"w1": "gate", "w2": "down", "w3": "up"}
_MAMBA_MODULES = {"in_proj": "in", "conv1d": "conv1d", "norm": "norm", "out_proj": "out"}

# By transformers' name for a module, within its layer.
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    **{f"self_attn.{name}_layernorm": f"attn_{name}_norm" for name in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in _MLP_ROLES},
    **{f"mlp.shared_expert{s}.{name}_proj": f"ffn_{name}_shexp" for name in _MLP_ROLES for s in ("", "s")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    # Draft heads
    **{name: f"nextn.{name.replace('.', '_')}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")},
    # Qwen3.5
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    # Gemma 4
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{number}": f"post_ffw_norm_{number}" for number in (1, 2)},
    # Routers
    **dict.fromkeys(
        ["router.proj", "mlp.router", "block_sparse_moe.router", "mixer.gate", "feed_forward.gate"], "ffn_gate_inp"
    ),
    # Mamba-2, in Granite and Nemotron-H
    **{f"{block}.{own}": f"ssm_{name}" for block in ("mamba", "mixer") for own, name in _MAMBA_MODULES.items()},
    # Nemotron-H
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
    "norm": "attn_norm",
    **{f"mixer.{name}_proj": f"attn_{name}" for name in "qkv"},
    "mixer.o_proj": "attn_output",
    **{f"mixer.{name}_proj": f"ffn_{name}" for name in _MLP_ROLES},
    **{f"mixer.shared_experts.{name}_proj": f"ffn_{name}_shexp" for name in _MLP_ROLES},
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    # Phi-3
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    # LFM2
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    **{f"self_attn.{name}_layernorm": f"attn_{name}_norm" for name in "qk"},
    **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
    **{f"feed_forward.{own}": f"ffn_{role}" for own, role in NUMBERED_ROLES.items()},
    # GPT-2
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_PARAMETERS = {
    **{
        f"{block}.{own}": name
        for block in ("linear_attn", "mamba", "mixer")
        for own, name in {"A_log": "ssm_a", "D": "ssm_d", "dt_bias": "ssm_dt.bias"}.items()
    },
    **dict.fromkeys(
        ["mlp.gate.e_score_correction_bias", "mixer.gate.e_score_correction_bias", "feed_forward.expert_bias"],
        "exp_probs_b.bias",
    ),
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
# Elsewhere this module is the norm before the MLP, and is named for that.
_WITH_POST_ATTENTION_NORM = ("gemma3", "gemma4", "qwen3next", "qwen35", "qwen35moe", "gpt-oss", "glm4moe")


def gguf_name(architecture: str, local: str) -> str:
    """`local` is a tensor's name within its layer, or its whole name if it is in none."""
    module, _, leaf = local.rpartition(".")
    if module == "post_attention_layernorm" and architecture in _WITH_POST_ATTENTION_NORM:
        return f"post_attention_norm.{leaf}"
    return _PARAMETERS.get(local) or f"{_MODULES[module]}.{leaf}"
