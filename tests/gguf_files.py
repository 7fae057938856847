"""Writes a tiny transformers checkpoint as a GGUF file, in the way that llama.cpp's converter lays one out.

The `gguf` package supplies the names, the file and the dequantized values. It cannot round to most types, but random
bytes with sane scales are valid blocks. This module needs no PyTorch, so that it runs under qemu.
"""

import json
import math
import re
from collections import defaultdict
from decimal import Decimal
from hashlib import shake_128
from itertools import cycle

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file

_WITH_DRAFT_HEAD = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 8)  # the package has these names only for GLM
QUANTIZED_TYPES = [kind.name for kind in gguf.quants._type_traits if kind != Type.BF16]
COMMON_TYPES = ["Q4_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q5_K", "IQ4_NL", "IQ4_XS", "MXFP4"]

_ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], "llama"),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], "deepseek2"),
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "nemotron_h": "nemotron_h_moe",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "ministral3": "mistral3",
    "lfm2_moe": "lfm2moe",
}
# Where a block's float16 scales are, and the ratios at which its weights' mean is 0. Other types start with their one.
_SCALES = {
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_1": {0: 1, 2: -15.5},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q6_K": {208: 1},
    "TQ1_0": {52: 1},
    "TQ2_0": {64: 1},
}
_KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "expert_count": "n_routed_experts num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": (
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"
    ),
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm.state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "shortconv.l_cache": "conv_L_cache",
    "moe_latent_size": "moe_latent_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
# Those that the `gguf` package's table gives only after the converter's own renaming.
_RENAMES = {
    "dt_bias": "dt_proj.bias",
    "correction_bias": "correction.bias",
    "expert_bias": "expert_bias.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
}


def noise(name, *shape):
    """Bytes that follow from a name, and so from no library's version."""
    return np.frombuffer(shake_128(name.encode()).digest(math.prod(shape)), np.int8).reshape(shape)


def random_blocks(name, kind, shape, spread):
    """The bytes of a tensor whose values have about this spread."""
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = noise(name, math.prod(shape) // values, size).view(np.uint8).copy()
    variety = noise(name + "scales", len(blocks), 4).view(np.uint8)

    def scaled(exponent):
        scales = np.ldexp(0.75 + variety[:, :1] / 512, exponent)
        if kind == "MXFP4":
            blocks[:, 0] = 127 + exponent - variety[:, 0] % 2
        elif kind == "NVFP4":
            blocks[:, :4] = max(8 * (7 + exponent), 1) + variety % 8
        elif kind == "IQ1_M":
            fields = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4, dtype=np.uint16) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | fields << 4
        else:
            for start, ratio in _SCALES.get(kind, {0: 1}).items():
                blocks[:, start : start + 2] = (scales * ratio).astype(np.float16).view(np.uint8)
        return blocks

    found = math.sqrt(math.fsum(gguf.dequantize(scaled(0)[:64], Type[kind]).ravel().astype(float) ** 2))
    return scaled(math.frexp(spread * math.sqrt(min(len(blocks), 64) * values) / found * 1.4)[1] - 1).reshape(
        *shape[:-1], -1
    )


def write_gguf(folder, path, types=("F16",), *, part_tensors=0, change=lambda metadata, tensors: None):
    """Matrices take `types` in turn, or F16 if none fits. The folder's weights become the file's, in float32."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    # The conversion is applied to each weight's place, so that the file's values can be put back.
    ends = np.cumsum([each.size for each in weights.values()])
    values = np.concatenate([each.astype(np.float32).ravel() for each in weights.values()])
    places = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    places = {name: own.reshape(weights[name].shape) for name, own in zip(weights, places, strict=True)}
    tensors, kinds = {}, cycle(types)
    for name, own in sorted(_converted(architecture, config, places).items()):
        if own.ndim == 1 or re.search(r"gate_inp|conv1d|position|\.conv\.|bias", name):
            is_shifted = (
                architecture in ("gemma3", "qwen3next", "qwen35", "qwen35moe") and "norm" in name and "ssm" not in name
            )
            tensors[name] = "F32", _negated_exp(values[own]) if name.endswith("ssm_a") else values[own] + is_shifted
            continue
        tried = (next(kinds) for _ in types)
        kind = next((each for each in tried if own.shape[-1] % gguf.GGML_QUANT_SIZES[Type[each]][0] == 0), "F16")
        is_plain, spread = kind in ("F16", "BF16", "F32"), 1.5 / math.sqrt(own.shape[-1])
        stored = gguf.quantize(values[own], Type[kind]) if is_plain else random_blocks(name, kind, own.shape, spread)
        tensors[name], values[own] = (kind, stored), gguf.dequantize(stored, Type[kind])
    save_file({name: values[own] for name, own in places.items()}, folder / "model.safetensors", {"format": "pt"})
    metadata = {f"{architecture}.{key}": value for key, value in _settings(architecture, config, tensors).items()}
    metadata |= _tokenizer(folder) | {"general.architecture": architecture}
    change(metadata, tensors)
    return _write(path, metadata, tensors, part_tensors)


def _negated_exp(values):
    """With the same bits on every machine, for the golden answers."""
    return np.array([-Decimal(each).exp() for each in values.tolist()], np.float32)


def _converted(architecture, config, weights):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, converted, stacks = gguf.get_tensor_name_map(number, 8), {}, defaultdict(dict)
    heads = config.get("num_attention_heads")
    half = heads and (config.get("head_dim") or config["hidden_size"] // heads) // 2

    def add(name, tensor):
        known = (each.get_name(name, try_suffixes=(".weight", ".bias")) for each in (names, _WITH_DRAFT_HEAD))
        converted[next(filter(None, known))] = tensor

    for name, tensor in weights.items():
        layer = "blk." + "".join(re.findall(r"\.(\d+)\.", name)[:1])
        if architecture.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
            tensor = _tiled(name, tensor, config)
        if stacked := re.search(
            r"(\.experts\.|sparse_moe\.|shared_mlp\.)(gate_up|down|input|output)_(?:proj|linear)", name
        ):
            converted |= _unstacked(architecture, config, layer, stacked[1] == "shared_mlp.", stacked[2], name, tensor)
        elif name.endswith(("router.scale", "per_expert_scale")):
            converted[f"{layer}.{'ffn_down_exps' if 'expert' in name else 'ffn_gate_inp'}.scale"] = tensor
        elif expert := re.search(r"experts\.(\d+)\.(\w+)\.weight", name):
            role = {"w1": "gate", "w2": "down", "w3": "up"}.get(expert[2], expert[2].removesuffix("_proj"))
            stacks[f"{layer}.ffn_{role}_exps.weight"][int(expert[1])] = tensor
        elif architecture in _INTERLEAVED and re.search("[qk]_proj", name):
            add(name, tensor.reshape(-1, 2, half, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape))
        elif "kv_b_proj" in name:
            keys, values = np.split(tensor.reshape(heads, -1, tensor.shape[1]), [config["qk_nope_head_dim"]], axis=1)
            converted |= {f"{layer}.attn_k_b.weight": keys.swapaxes(1, 2), f"{layer}.attn_v_b.weight": values}
        elif "in_proj_qkvz" in name:
            by_head, key = (
                tensor.reshape(config["linear_num_key_heads"], -1, tensor.shape[1]),
                config["linear_key_head_dim"],
            )
            parts = np.split(by_head, [key, 2 * key, key + by_head.shape[1] // 2], axis=1)
            *joined, converted[f"{layer}.attn_gate.weight"] = (part.reshape(-1, tensor.shape[1]) for part in parts)
            converted[f"{layer}.attn_qkv.weight"] = np.concatenate(joined)
        else:
            name = re.sub("|".join(_RENAMES), lambda found: _RENAMES[found[0]], name)
            add(name, tensor.T if ".c_" in name else np.atleast_1d(tensor.squeeze()))
    return converted | {name: np.stack([each[index] for index in sorted(each)]) for name, each in stacks.items()}


def _tiled(name, tensor, config):
    """Value heads go by their place within their key head, and then by key head."""
    heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    tensor = tensor.T if "out_proj" in name else tensor
    lead = len(tensor) - value_heads * (1 if len(tensor) == value_heads else config["linear_value_head_dim"])
    values = tensor[lead:].reshape(heads, value_heads // heads, -1).swapaxes(0, 1).reshape(tensor[lead:].shape)
    tensor = np.concatenate([tensor[:lead], values])
    return tensor.T if "out_proj" in name else tensor


def _unstacked(architecture, config, layer, is_shared, role, name, tensor):
    """For tensors that hold all experts, or gate and up together."""
    kind = "_exps" if not is_shared else "_shexp" * bool(config["num_local_experts"])
    own = f"{layer}.ffn_{{}}{kind}.{'bias' if name.endswith('bias') else 'weight'}".format
    if architecture == "gpt-oss" and tensor.ndim == 3:
        tensor = tensor.swapaxes(1, 2)
    if role in ("down", "output"):
        return {own("down"): tensor}
    if architecture == "gemma4":
        return {own("gate_up"): tensor}
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else np.split(tensor, 2, axis=-2)
    return {own("gate"): gate, own("up"): up}


def _gemma4_settings(config, tensors):
    layers, slides = config["num_hidden_layers"], [kind != "full_attention" for kind in config["layer_types"]]
    full = config["per_layer_config"][str(layers - 1)]
    pairs = full["head_dim"] // 2
    tensors["rope_freqs.weight"] = "F32", np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
    kv_heads = config["num_key_value_heads"]
    first_wide = layers - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    return {
        "attention.key_length": full["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [kv_heads if each else full.get("num_key_value_heads", kv_heads) for each in slides],
        "feed_forward_length": [config["intermediate_size"] * (1 + (index >= first_wide)) for index in range(layers)],
    }


def _settings(architecture, config, tensors):
    values = {key: next(filter(None, map(config.get, names.split())), None) for key, names in _KEYS.items()}
    rope = config.get("rope_parameters", {})
    if architecture == "gemma4":
        values |= _gemma4_settings(config, tensors)
    if architecture.startswith("gemma"):
        values["attention.sliding_window_pattern"] = [kind != "full_attention" for kind in config["layer_types"]]
        values["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    if architecture == "gpt2":
        values["feed_forward_length"] = 4 * config["n_embd"]
    if heads := values["ssm.time_step_rank"]:
        values["ssm.inner_size"] = heads * next(
            filter(None, map(config.get, ["linear_value_head_dim", "mamba_d_head", "mamba_head_dim"]))
        )
    if rope.get("partial_rotary_factor") and architecture != "gemma4":
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        values["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    if architecture == "nemotron_h_moe":
        values["block_count"] = len(config["layers_block_type"])
    if architecture == "granitehybrid":
        values["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    if architecture == "lfm2":
        values["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"][1])
    if architecture == "mistral3":
        values["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        values["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if architecture == "phi3":
        trained = values["rope.scaling.original_context_length"] = config["original_max_position_embeddings"]
        values["rope.scaling.attn_factor"] = math.sqrt(math.log(config["max_position_embeddings"], trained))
        for name in ("long", "short"):
            tensors[f"rope_factors_{name}.weight"] = "F32", np.array(rope[f"{name}_factor"], np.float32)
    if architecture == "deepseek2":
        values["rope.dimension_count"], values["attention.value_length_mla"] = (
            config["qk_rope_head_dim"],
            config["v_head_dim"],
        )
        values["attention.key_length_mla"] = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
        values["leading_dense_block_count"] = (
            config.get("mlp_layer_types", []).count("dense") or values["leading_dense_block_count"]
        )
        values["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.get("mscale_all_dim", 0) or None
    values["rope.freq_base"] = rope.get("rope_theta")
    if rope.get("rope_type") in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        values["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") == "llama3":
        frequencies = rope["rope_theta"] ** -(np.arange(0, config["head_dim"], 2) / config["head_dim"])
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = "F32", (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
    return {key: value for key, value in values.items() if value is not None}


def _tokenizer(folder):
    if not (folder / "tokenizer.json").exists():
        return {}
    saved, settings = (json.loads((folder / f"{name}.json").read_text()) for name in ("tokenizer", "tokenizer_config"))
    ids, added = saved["model"]["vocab"], {each["content"] for each in saved["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    values = {
        "tokens": tokens,
        "token_type": [3 if each in added else 6 if re.fullmatch("<0x..>", each) else 1 for each in tokens],
        **{f"{name}_token_id": ids[settings[f"{name}_token"]] for name in ("bos", "eos")},
    }
    if saved["model"].get("byte_fallback"):
        values |= {"model": "llama", "scores": [-float(token) for token in range(len(tokens))]}
    else:
        merges = [each if isinstance(each, str) else " ".join(each) for each in saved["model"]["merges"]]
        values |= {"model": "gpt2", "pre": "smollm", "merges": merges}
    template = {"tokenizer.chat_template": settings["chat_template"]}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | template


def _write(path, metadata, tensors, part_tensors):
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), split_max_tensors=part_tensors)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, stored) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(stored), raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-00001-of-*.gguf"), default=path)
