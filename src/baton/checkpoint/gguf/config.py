"""Turns a GGUF file's metadata into the settings of `config.json` and `generation_config.json`."""

from collections.abc import Callable
from typing import Any

from baton.checkpoint.gguf.header import Header
from baton.checkpoint.stored import PLAIN_DTYPES
from baton.errors import SetupError
from baton.models.config import HFConfig

Values = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"

_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}
# Many files name only one of the tokens that end an answer, and llama.cpp finds the others by their spelling.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "<EOT>", "<|EOT|>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
_SIGMOID, _SOFTMAX = 2, 1
_MAX_HEAD_DIM, _MAX_EXPERTS_IN_ALL = 4096, 2**17


class _File:
    """The keys under the architecture's name, and the tensors."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.keys, self.tensors, self._prefix = header.metadata.unrecorded, header.tensors, f"{architecture}."
        self._longest_axis = max((max(tensor.shape) for tensor in header.tensors.values()), default=0)

    def get(self, key: str) -> Any:
        return self.keys.values.get(self._prefix + key)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int | None = None) -> int:
        """No size exceeds every tensor's, and a model's description takes time and memory in proportion to some."""
        most = self._longest_axis if most is None else most
        if (size := self.keys.count(self._prefix + key, default, least=least)) > most:
            raise self.keys.invalid(self._prefix + key, f"at most {most}, to fit the file's tensors")
        return size

    def count(self, key: str, default: int | None = None) -> int:
        return self.keys.count(self._prefix + key, default, least=0)

    def positive(self, key: str, default: float | None = None) -> float:
        return self.keys.positive(self._prefix + key, default)

    def choice(self, key: str, *supported: Any) -> Any:
        return self.keys.choice(self._prefix + key, *supported)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


def model_config(header: Header) -> HFConfig:
    metadata = header.metadata.unrecorded
    metadata.choice("general.type", "model")
    architecture = metadata.with_defaults(**{"general.architecture": ""}).choice(
        "general.architecture", *_ARCHITECTURES
    )
    file = _File(header, architecture)
    if "token_embd.weight" not in file.tensors:
        raise SetupError(f"{metadata.source} lacks the tensor token_embd.weight, so it is not a whole model.")
    if any(name.startswith("v.") for name in file.tensors):  # such files also leave out settings of the text model
        raise SetupError(
            f"{metadata.source} has an image encoder in it, as Ollama's own conversions do. "
            "Use a file from llama.cpp's converter."
        )
    file.choice("attention.causal", True)
    blocks = file.size("block_count", most=len(file.tensors))
    values = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": file.size("embedding_length"),
        "num_hidden_layers": blocks - file.size("nextn_predict_layers", 0, least=0, most=blocks - 1),
        "num_attention_heads": file.size("attention.head_count"),
        "max_position_embeddings": file.count("context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "eos_token_id": _stop_tokens(metadata),
    }
    return HFConfig(values | _ARCHITECTURES[architecture](file, values), metadata.source)


def generation_config(header: Header) -> HFConfig:
    values = {name: header.metadata.values.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return HFConfig(values, header.metadata.source)


def _stop_tokens(metadata: HFConfig) -> list[int]:
    named = [token for name in ("eos", "eot", "eom") for token in metadata.token_ids(f"tokenizer.ggml.{name}_token_id")]
    spellings = metadata.values.get("tokenizer.ggml.tokens")
    listed = enumerate(spellings) if isinstance(spellings, list) else ()
    return named + [token for token, spelling in listed if spelling in END_TOKENS]


def _rope(file: _File, head_dim: int) -> Values:
    kind = file.choice("rope.scaling.type", "linear", "none", "yarn")
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear")
    file.choice("rope.scaling.attn_factor", 1.0)
    rope: Values = {"rope_theta": file.get("rope.freq_base"), "rope_type": "default"}
    rope["partial_rotary_factor"] = file.size("rope.dimension_count", head_dim, most=head_dim) / head_dim
    if kind != "none" and factor:
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":  # llama.cpp does not use yarn_attn_factor, which the converter fills from two unlike settings
        rope |= {
            "original_max_position_embeddings": file.get("rope.scaling.original_context_length"),
            **{name: file.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")},
        }
    if (divisors := file.tensors.get(ROPE_DIVISORS)) is not None:
        if rope["rope_type"] != "default" or divisors.dtype not in PLAIN_DTYPES or divisors.shape != (head_dim // 2,):
            raise SetupError(f"In {divisors.path}, {ROPE_DIVISORS} does not fit the other rotary settings.")
        rope |= {"rope_type": "divided", "divisors": divisors.map().astype(float).tolist()}
    return {name: value for name, value in rope.items() if value is not None}


def _decoder(file: _File, common: Values, model_type: str) -> Values:
    """What the families with Llama's layers share."""
    heads = common["num_attention_heads"]
    head_dim = file.size("attention.key_length", max(common["hidden_size"] // heads, 1), most=_MAX_HEAD_DIM)
    return {
        "model_type": model_type,
        "head_dim": head_dim,
        "intermediate_size": file.count("feed_forward_length"),
        "num_key_value_heads": file.size("attention.head_count_kv", heads),
        "rms_norm_eps": file.positive("attention.layer_norm_rms_epsilon"),
        "attention_bias": file.has_tensor("attn_output.bias"),
        "rope_parameters": _rope(file, head_dim),
    }


def _experts(file: _File, common: Values) -> Values:
    most = _MAX_EXPERTS_IN_ALL // common["num_hidden_layers"]
    return {
        "num_experts": file.size("expert_count", most=most),
        "num_experts_per_tok": file.size("expert_used_count"),
        "moe_intermediate_size": file.size("expert_feed_forward_length", file.count("feed_forward_length")),
    }


def _llama(file: _File, common: Values) -> Values:
    """Also Mistral, whose sliding window the format leaves out, and Mixtral."""
    if file.count("expert_count", 0):
        return _decoder(file, common, "mixtral") | _experts(file, common)
    return _decoder(file, common, "llama") | {"mlp_bias": file.has_tensor("ffn_up.bias")}


def _qwen3_moe(file: _File, common: Values) -> Values:
    return _decoder(file, common, "qwen3_moe") | _experts(file, common) | {"norm_topk_prob": True}


def _qwen3_next(file: _File, common: Values) -> Values:
    key_heads, value_heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
    is_recurrent = [f"blk.{index}.ssm_a" in file.tensors for index in range(common["num_hidden_layers"])]
    return {
        **_decoder(file, common, "qwen3_next"),
        **_experts(file, common),
        "shared_expert_intermediate_size": file.size("expert_shared_feed_forward_length"),
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.size("ssm.state_size", most=file.size("ssm.inner_size") * 16 // key_heads),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
    }


def _gemma3(file: _File, common: Values) -> Values:
    values = _decoder(file, common, "gemma3_text")
    window, pattern = file.count("attention.sliding_window", 0), file.get("attention.sliding_window_pattern")
    local = {"rope_theta": file.positive("rope.freq_base_swa", 10_000)}
    is_27b = common["num_hidden_layers"] == 62  # the one size that does not scale scores by its head's size
    if window and isinstance(pattern, list):
        values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in pattern]
    else:
        values["sliding_window_pattern"] = (pattern or 6) if window else 1
    return values | {
        "sliding_window": window or None,
        "rope_parameters": {"full_attention": values["rope_parameters"], "sliding_attention": local},
        "query_pre_attn_scalar": common["hidden_size"] / common["num_attention_heads"]
        if is_27b
        else values["head_dim"],
        "final_logit_softcapping": file.get("final_logit_softcapping"),
    }


def _gpt2(file: _File, common: Values) -> Values:
    inner, epsilon = file.size("feed_forward_length"), file.positive("attention.layer_norm_epsilon")
    return {"model_type": "gpt2", "n_inner": inner, "layer_norm_epsilon": epsilon}


def _deepseek(file: _File, common: Values) -> Values:
    """Newer files describe MLA's absorbed form in the usual keys, and its heads in keys of their own."""
    suffix = "_mla" * bool(file.get("attention.key_length_mla"))
    rotary_dim, rope_strength = file.size("rope.dimension_count", most=_MAX_HEAD_DIM), {}
    if file.get("rope.scaling.yarn_log_multiplier"):
        rope_strength = dict.fromkeys(
            ["mscale", "mscale_all_dim"], 10 * file.positive("rope.scaling.yarn_log_multiplier")
        )
    is_v3 = file.has_tensor("exp_probs_b.bias")
    file.choice("expert_gating_func", _SIGMOID if is_v3 else _SOFTMAX)
    groups = file.size("expert_group_count", 1, least=0) or 1
    return {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        **_experts(file, common),
        "intermediate_size": file.count("feed_forward_length"),
        "rms_norm_eps": file.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file, rotary_dim) | rope_strength,
        "q_lora_rank": file.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": file.size(f"attention.key_length{suffix}") - rotary_dim,
        "v_head_dim": file.size(f"attention.value_length{suffix}"),
        "first_k_dense_replace": file.count("leading_dense_block_count", 0),
        "n_shared_experts": file.count("expert_shared_count", 0),
        "routed_scaling_factor": file.positive("expert_weights_scale", 1),
        "norm_topk_prob": file.get("expert_weights_norm") or False,
        "n_group": groups,
        "topk_group": file.count("expert_group_used_count", 1) or 1,
        "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy" if groups > 1 else "greedy",
    }


_ARCHITECTURES: dict[str, Callable[[_File, Values], Values]] = {
    "llama": _llama,
    "qwen2": lambda file, common: _decoder(file, common, "qwen2"),
    "qwen3": lambda file, common: _decoder(file, common, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_next,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "deepseek2": _deepseek,
}
