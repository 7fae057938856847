"""Qwen3.5 and its successors: Qwen3-Next with four input projections, dense or with MoE."""

from collections.abc import Callable
from dataclasses import replace

from baton.models.blocks.mlp import gated_mlp
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, text_config
from baton.models.families.qwen3_next import qwen_hybrid, qwen_shared_moe
from baton.models.vision.qwen3 import qwen_vision

_IMAGE_TOKEN = 248_056
_DEFAULTS = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32_768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def qwen3_5_text(config: HFConfig, has_mrope: bool = False) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, hidden_size=4096, intermediate_size=12_288, num_hidden_layers=32)
    return qwen_hybrid(
        config.with_defaults(num_key_value_heads=4),
        lambda scope, _: gated_mlp(scope),
        is_fused=False,
        has_mrope=has_mrope,
    )


def qwen3_5_moe_text(config: HFConfig, has_mrope: bool = False) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
    config = config.with_defaults(num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512)
    config = config.with_defaults(shared_expert_intermediate_size=512)
    # Every layer has experts, and their scores are always normalized.
    config = config.with_values(decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True)
    return qwen_hybrid(config, qwen_shared_moe, is_fused=False, has_mrope=has_mrope)


def qwen3_5(config: HFConfig) -> Decoder:
    return _with_vision(config, qwen3_5_text)


def qwen3_5_moe(config: HFConfig) -> Decoder:
    return _with_vision(config, qwen3_5_moe_text)


def _with_vision(config: HFConfig, build_text: Callable[[HFConfig, bool], Decoder]) -> Decoder:
    has_vision = config.has("vision_config")
    model = build_text(text_config(config, is_tied_by_default=False), has_vision)
    if not has_vision:
        return model
    return replace(model, vision=qwen_vision(config, model.hidden_size, _IMAGE_TOKEN, has_deepstack=False))
