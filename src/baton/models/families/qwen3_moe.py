"""Qwen3-MoE: Qwen3 with MoE in some or all layers."""

from collections.abc import Callable

from baton.models.blocks.attention import attention, sliding_window
from baton.models.blocks.layer import FeedForward, Layer, layer
from baton.models.blocks.mlp import MLP, gated_mlp
from baton.models.blocks.moe import experts
from baton.models.blocks.norm import rms_norm
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.families.qwen2 import with_qwen_defaults
from baton.ops.protocol import Expert, Routing


def qwen3_moe(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=151_936, hidden=2048, inner=6144, layers=24, heads=32)
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(moe_intermediate_size=768)
    config = with_qwen_defaults(config.with_defaults(num_key_value_heads=4, num_experts=128, num_experts_per_tok=8))
    window, has_bias = sliding_window(config), config.flag("attention_bias", False)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, window=window, has_bias=has_bias, head_norm=rms_norm)
        return layer(scope, mixer, qwen_feed_forward(scope, index))

    return decoder(config, make_layer)


def qwen_feed_forward(
    scope: WeightScope,
    index: int,
    shared: MLP | None = None,
    make_expert: Callable[[WeightScope], Expert] | None = None,
) -> FeedForward:
    config = scope.config
    is_sparse = (index + 1) % config.count("decoder_sparse_step", 1) == 0
    if not is_sparse or index in config.integers("mlp_only_layers") or not config.count("num_experts", least=0):
        return gated_mlp(scope)
    routing = Routing(config.count("num_experts_per_tok"), normalizes=config.flag("norm_topk_prob", False))
    inner = config.count("moe_intermediate_size")
    return experts(scope, routing, inner=inner, shared=shared, gates_shared=shared is not None, make_expert=make_expert)
