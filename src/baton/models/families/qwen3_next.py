"""Qwen3-Next: a hybrid of Gated DeltaNet layers and periodic gated attention, with MoE."""

from collections.abc import Callable
from dataclasses import replace

from baton.models.blocks.attention import FULL, RECURRENT, attention, head_dim
from baton.models.blocks.gated_delta_net import gated_delta
from baton.models.blocks.layer import FeedForward, Layer, Mixer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.norm import zero_centred_rms_norm as norm
from baton.models.blocks.rotary import interleave_axes, read_rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.families.qwen3_moe import qwen_feed_forward
from baton.models.tensor_names import TensorNames

_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
_DRAFT_HEAD_NAMES = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
}


def qwen3_next(config: HFConfig) -> Decoder:
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(**_DEFAULTS)
    return qwen_hybrid(config, qwen_shared_moe, is_fused=True)


def qwen_shared_moe(scope: WeightScope, index: int) -> FeedForward:
    shared = gated_mlp(scope, "mlp.shared_expert", inner=scope.config.count("shared_expert_intermediate_size"))
    return qwen_feed_forward(scope, index, shared)


def qwen_hybrid(
    config: HFConfig,
    feed_forward: Callable[[WeightScope, int], FeedForward],
    *,
    is_fused: bool,
    has_mrope: bool = False,
) -> Decoder:
    interval = config.unrecorded.count("full_attention_interval", 4)
    usual = [RECURRENT if (index + 1) % interval else FULL for index in range(config.count("num_hidden_layers"))]
    kinds = config.choices("layer_types", usual, [FULL, RECURRENT], attention=FULL, mamba=RECURRENT)
    rotary = read_rotary(config, head_dim(config), may_be_partial=True)
    if has_mrope:
        rotary = interleave_axes(rotary, config, default_sections=(11, 11, 10))
    has_bias = config.flag("attention_bias", False)

    def mixer(scope: WeightScope, index: int) -> Mixer:
        if index < len(kinds) and kinds[index] == RECURRENT:
            return gated_delta(scope, is_fused=is_fused)
        return attention(scope, has_bias=has_bias, head_norm=norm, is_gated=True, rotary=rotary)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        return layer(scope, mixer(scope, index), feed_forward(scope, index), norm)

    renames = {f"mtp.{own}": f"model.layers.{len(kinds)}.{name}" for own, name in _DRAFT_HEAD_NAMES.items()}
    return replace(decoder(config, make_layer, norm, has_draft_layer=True), names=TensorNames(renames))
