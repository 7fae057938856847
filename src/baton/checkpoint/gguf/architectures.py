"""For each of llama.cpp's architectures, the settings of `config.json` that a file's keys stand for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from baton.checkpoint.gguf.keys import ModelKeys
from baton.models.blocks.attention import FULL, RECURRENT, SLIDING

Values = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE_DIVISORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}

_SIGMOID, _SOFTMAX = 2, 1
_MAX_HEAD_DIM, _MAX_EXPERTS_IN_ALL = 4096, 2**17


def _rope(file: ModelKeys, head_dim: int) -> Values:
    kind = file.choice("rope.scaling.type", "linear", "none", "yarn")
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear")
    rope: Values = {"rope_theta": file.get("rope.freq_base"), "rope_type": "default"}
    rotary_dim = file.size("rope.dimension_count", head_dim, most=head_dim)
    rope["partial_rotary_factor"] = rotary_dim / head_dim
    if kind != "none" and factor:
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":  # llama.cpp does not use yarn_attn_factor, which the converter fills from two unlike settings
        rope |= {
            "original_max_position_embeddings": file.get("rope.scaling.original_context_length"),
            **{name: file.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")},
        }
    pairs = rotary_dim // 2
    if LONGROPE_DIVISORS["long_factor"] in file.tensors:
        rope |= {name: file.rope_divisors(tensor, pairs) for name, tensor in LONGROPE_DIVISORS.items()}
        rope |= {"rope_type": "longrope", "attention_factor": file.positive("rope.scaling.attn_factor", 1)}
    else:
        file.choice("rope.scaling.attn_factor", 1.0)
    if ROPE_DIVISORS in file.tensors:
        count = pairs if rope["rope_type"] == "default" else 0  # they go with no other scaling
        rope |= {"rope_type": "divided", "divisors": file.rope_divisors(ROPE_DIVISORS, count)}
    return {name: value for name, value in rope.items() if value is not None}


def _decoder(file: ModelKeys, common: Values, model_type: str, has_rope: bool = True) -> Values:
    """What the families with Llama's layers share."""
    heads, layers = common["num_attention_heads"], common["num_hidden_layers"]
    head_dim = file.size("attention.key_length", max(common["hidden_size"] // heads, 1), most=_MAX_HEAD_DIM)
    return {
        "model_type": model_type,
        "head_dim": head_dim,
        "intermediate_size": next(filter(None, file.by_layer("feed_forward_length", layers, 0)), None),
        "num_key_value_heads": file.shared_size("attention.head_count_kv", layers, heads),
        "rms_norm_eps": file.positive("attention.layer_norm_rms_epsilon", file.get("attention.layer_norm_epsilon")),
        "attention_bias": file.has_tensor("attn_output.bias"),
        "rope_parameters": _rope(file, head_dim) if has_rope else None,
    }


def _experts(file: ModelKeys, common: Values) -> Values:
    most = _MAX_EXPERTS_IN_ALL // common["num_hidden_layers"]
    return {
        "num_experts": file.size("expert_count", most=most),
        "num_experts_per_tok": file.size("expert_used_count"),
        "moe_intermediate_size": file.size(
            "expert_feed_forward_length" if file.get("expert_feed_forward_length") else "feed_forward_length"
        ),
    }


def _llama(file: ModelKeys, common: Values) -> Values:
    """Also Mistral, whose sliding window the format leaves out, and Mixtral."""
    if file.count("expert_count", 0):
        return _decoder(file, common, "mixtral") | _experts(file, common)
    return _decoder(file, common, "llama") | {"mlp_bias": file.has_tensor("ffn_up.bias")}


def _qwen3_moe(file: ModelKeys, common: Values) -> Values:
    return _decoder(file, common, "qwen3_moe") | _experts(file, common) | {"norm_topk_prob": True}


def _layer_types(file: ModelKeys, common: Values, tensor: str = "ssm_a", kind: str = RECURRENT) -> list[str]:
    return [kind if file.has_in_layer(index, tensor) else FULL for index in range(common["num_hidden_layers"])]


def _qwen_hybrid(file: ModelKeys, common: Values, model_type: str) -> Values:
    key_heads, value_heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
    values = _decoder(file, common, model_type)
    if model_type != "qwen3_5_text":
        values |= _experts(file, common)
        values["shared_expert_intermediate_size"] = file.size("expert_shared_feed_forward_length")
    return {
        **values,
        "layer_types": _layer_types(file, common),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.size("ssm.state_size", most=file.size("ssm.inner_size") * 16 // key_heads),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
    }


def _gemma3(file: ModelKeys, common: Values) -> Values:
    values = _decoder(file, common, "gemma3_text")
    window, pattern = file.count("attention.sliding_window", 0), file.get("attention.sliding_window_pattern")
    local = {"rope_theta": file.positive("rope.freq_base_swa", 10_000)}
    is_27b = common["num_hidden_layers"] == 62  # the one size that does not scale scores by its head's size
    if window and isinstance(pattern, list):
        values["layer_types"] = [SLIDING if each else FULL for each in pattern]
    else:
        values["sliding_window_pattern"] = (pattern or 6) if window else 1
    return values | {
        "sliding_window": window or None,
        "rope_parameters": {FULL: values["rope_parameters"], SLIDING: local},
        "query_pre_attn_scalar": common["hidden_size"] / common["num_attention_heads"]
        if is_27b
        else values["head_dim"],
        "final_logit_softcapping": file.get("final_logit_softcapping"),
    }


def _gpt2(file: ModelKeys, common: Values) -> Values:
    inner, epsilon = file.size("feed_forward_length"), file.positive("attention.layer_norm_epsilon")
    return {"model_type": "gpt2", "n_inner": inner, "layer_norm_epsilon": epsilon}


def _deepseek(file: ModelKeys, common: Values) -> Values:
    """Newer files describe MLA's absorbed form in the usual keys, and its heads in keys of their own."""
    suffix = "_mla" * bool(file.get("attention.key_length_mla"))
    rotary_dim, rope_strength = file.size("rope.dimension_count", most=_MAX_HEAD_DIM), {}
    if file.get("rope.scaling.yarn_log_multiplier"):
        rope_strength = dict.fromkeys(
            ["mscale", "mscale_all_dim"], 10 * file.positive("rope.scaling.yarn_log_multiplier")
        )
    is_v3 = file.has_tensor("exp_probs_b.bias")
    file.choice("expert_gating_func", _SIGMOID if is_v3 else _SOFTMAX)
    values = _grouped_experts(file, common)
    return {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        **values,
        "intermediate_size": file.count("feed_forward_length"),
        "rms_norm_eps": file.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file, rotary_dim) | rope_strength,
        "q_lora_rank": file.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": file.size(f"attention.key_length{suffix}") - rotary_dim,
        "v_head_dim": file.size(f"attention.value_length{suffix}"),
        "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy" if values["n_group"] > 1 else "greedy",
    }


def _grouped_experts(file: ModelKeys, common: Values) -> Values:
    return {
        **_experts(file, common),
        "first_k_dense_replace": file.count("leading_dense_block_count", 0),
        "n_shared_experts": file.count("expert_shared_count", 0),
        "routed_scaling_factor": file.positive("expert_weights_scale", 1),
        "norm_topk_prob": file.get("expert_weights_norm") or False,
        "n_group": file.size("expert_group_count", 1, least=0) or 1,
        "topk_group": file.count("expert_group_used_count", 1) or 1,
    }


def _glm4_moe(file: ModelKeys, common: Values) -> Values:
    file.choice("expert_gating_func", _SIGMOID)
    flags = {"attention_bias": file.has_tensor("attn_q.bias"), "use_qk_norm": file.has_tensor("attn_q_norm.weight")}
    return _decoder(file, common, "glm4_moe") | _grouped_experts(file, common) | flags


def _gemma4(file: ModelKeys, common: Values) -> Values:
    values, layers = _decoder(file, common, "gemma4_text"), common["num_hidden_layers"]
    kinds = [SLIDING if each else FULL for each in file.by_layer("attention.sliding_window_pattern", layers)]
    head_dims = {FULL: values["head_dim"], SLIDING: file.size("attention.key_length_swa", most=_MAX_HEAD_DIM)}
    kv_heads = file.by_layer("attention.head_count_kv", layers)
    if file.count("expert_count", 0):
        values |= _experts(file, common) | {"enable_moe_block": True, "top_k_experts": file.size("expert_used_count")}
    return values | {
        "layer_types": kinds,
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "rope_parameters": {
            FULL: values["rope_parameters"],
            SLIDING: {"rope_theta": file.positive("rope.freq_base_swa", 10_000)},
        },
        "sliding_window": file.count("attention.sliding_window"),
        "attention_k_eq_v": FULL in kinds and not file.has_in_layer(kinds.index(FULL), "attn_v.weight"),
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(file.by_layer("feed_forward_length", layers))) > 1,
        "hidden_size_per_layer_input": file.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }


def _gpt_oss(file: ModelKeys, common: Values) -> Values:
    values = _decoder(file, common, "gpt_oss") | _experts(file, common)
    values["rope_parameters"].setdefault("truncate", False)  # older files leave it out
    return values | {"sliding_window": file.count("attention.sliding_window")}


def _mamba2(file: ModelKeys) -> Values:
    heads = file.size("ssm.time_step_rank")
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": file.size("ssm.inner_size") // heads,
        "mamba_n_groups": (groups := file.size("ssm.group_count")),
        "mamba_d_state": file.size("ssm.state_size", most=file.size("ssm.inner_size") * 16 // groups),
        "mamba_d_conv": file.size("ssm.conv_kernel"),
        "mamba_conv_bias": file.has_tensor("ssm_conv1d.bias"),
    }


def _granite(file: ModelKeys, common: Values) -> Values:
    """The converter names a Granite 4 by the parts that it has, so any of three architectures may be one."""
    has_experts = file.count("expert_count", 0) > 0
    values = _decoder(file, common, "granitemoe" if has_experts else "granite")
    values |= _experts(file, common) if has_experts else {"num_experts": 0}
    if file.count("expert_shared_feed_forward_length", 0):
        values |= _mamba2(file) if file.has_tensor("ssm_a") else {}
        values |= {
            "model_type": "granitemoehybrid",
            "layer_types": _layer_types(file, common),
            "shared_intermediate_size": file.size("expert_shared_feed_forward_length"),
            "position_embedding_type": "nope" if file.get("rope.scaling.finetuned") is False else "rope",
        }
    return values | {
        "attention_multiplier": file.positive("attention.scale"),
        "embedding_multiplier": file.positive("embedding_scale", 1),
        "residual_multiplier": file.positive("residual_scale", 1),
        "logits_scaling": file.positive("logit_scale", 1),
    }


def _nemotron_h(file: ModelKeys, common: Values) -> Values:
    kinds = {"ssm_a": RECURRENT, "attn_q.weight": FULL, "ffn_gate_inp.weight": "moe"}
    values = _decoder(file, common, "nemotron_h", has_rope=False) | _mamba2(file)
    values["layer_types"] = [
        next((kind for tensor, kind in kinds.items() if file.has_in_layer(index, tensor)), "mlp")
        for index in range(common["num_hidden_layers"])
    ]
    if "moe" in values["layer_types"]:
        values |= _grouped_experts(file, common)
        values["moe_shared_expert_intermediate_size"] = file.size("expert_shared_feed_forward_length")
        values["moe_latent_size"] = file.size("moe_latent_size", 0, least=0) or None
    return values | {"mlp_bias": file.has_tensor("ffn_up.bias")}


def _smollm3(file: ModelKeys, common: Values) -> Values:
    has_pattern = isinstance(file.get("attention.rope_pattern"), list)
    pattern = file.by_layer("attention.rope_pattern", common["num_hidden_layers"]) if has_pattern else None
    return _decoder(file, common, "smollm3") | {"no_rope_layers": pattern}


def _mistral3(file: ModelKeys, common: Values) -> Values:
    values = _decoder(file, common, "ministral3")
    values["rope_parameters"]["llama_4_scaling_beta"] = file.get("attention.temperature_scale")
    if strength := file.get("rope.scaling.yarn_log_multiplier"):
        values["rope_parameters"] |= {"mscale": 1, "mscale_all_dim": strength}
    return values


def _phi3(file: ModelKeys, common: Values) -> Values:
    return _decoder(file, common, "phi3") | {
        "sliding_window": file.count("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": file.count(
            "rope.scaling.original_context_length", common["max_position_embeddings"]
        ),
    }


def _lfm2(file: ModelKeys, common: Values, model_type: str) -> Values:
    file.choice("attention.sliding_window", 0)
    values = _decoder(file, common, model_type)
    if model_type == "lfm2_moe":
        file.choice("expert_gating_func", _SIGMOID)
        values |= _experts(file, common) | {"routed_scaling_factor": file.positive("expert_weights_scale", 1)}
    return values | {
        "layer_types": _layer_types(file, common, "shortconv.conv.weight", "conv"),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": file.count("leading_dense_block_count", 0),
        "use_expert_bias": file.has_tensor("exp_probs_b.bias"),
    }


ARCHITECTURES: dict[str, Callable[[ModelKeys, Values], Values]] = {
    "llama": _llama,
    "qwen2": partial(_decoder, model_type="qwen2"),
    "qwen3": partial(_decoder, model_type="qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen3next": partial(_qwen_hybrid, model_type="qwen3_next"),
    "qwen35": partial(_qwen_hybrid, model_type="qwen3_5_text"),
    "qwen35moe": partial(_qwen_hybrid, model_type="qwen3_5_moe_text"),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek,
    "glm4moe": _glm4_moe,
    **dict.fromkeys(["granite", "granitemoe", "granitehybrid"], _granite),
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], _nemotron_h),
    "smollm3": _smollm3,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "lfm2": partial(_lfm2, model_type="lfm2"),
    "lfm2moe": partial(_lfm2, model_type="lfm2_moe"),
}
