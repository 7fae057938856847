"""DeepSeek-V2 and V3: MLA and MoE. They differ in expert routing, and only V3's checkpoints have a draft head."""

from collections.abc import Callable

from baton.models.blocks.layer import FeedForward, Layer, layer
from baton.models.blocks.mla import latent_attention
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.moe import biased_sigmoid_routing, experts, within_groups
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.ops.protocol import Routing


def deepseek_v2(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=102_400, hidden=4096, inner=11_008, layers=32, heads=32)
    config = config.with_defaults(moe_intermediate_size=1407, num_experts=64)
    config = config.with_defaults(max_position_embeddings=2048, first_k_dense_replace=0, n_shared_experts=2)
    config.refuse("norm_topk_prob")  # DeepSeek's code and transformers disagree on its meaning
    config.choice("scoring_func", "softmax")

    def routing(scope: WeightScope) -> Routing:
        scale = config.positive("routed_scaling_factor", 1)
        greedy = Routing(config.count("num_experts_per_tok"), normalizes=False, scale=scale)
        is_grouped = config.choice("topk_method", "greedy", "group_limited_greedy") != "greedy"
        return within_groups(greedy, scope.config) if is_grouped else greedy

    return _deepseek(config, routing, is_interleaved=True, has_mlp_bias=config.flag("mlp_bias", False))


def deepseek_v3(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=129_280, hidden=7168, inner=18_432, layers=61, heads=128)
    config = config.with_defaults(moe_intermediate_size=2048, num_experts=config.values.get("num_local_experts", 256))
    config = config.with_defaults(
        max_position_embeddings=4096, first_k_dense_replace=3, n_shared_experts=1, n_group=8, topk_group=4
    )
    config = config.with_defaults(norm_topk_prob=True, rope_interleave=True)
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")

    config = config.with_defaults(num_experts_per_tok=8, routed_scaling_factor=2.5)
    return _deepseek(config, biased_sigmoid_routing, config.flag("rope_interleave", False), has_mlp_bias=False)


def deepseek_feed_forward(scope: WeightScope, routing: Routing, has_bias: bool = False) -> FeedForward:
    inner, shared = scope.config.count("moe_intermediate_size"), None
    if shared_count := scope.config.count("n_shared_experts", 0, least=0):
        shared = gated_mlp(scope, "mlp.shared_experts", inner=shared_count * inner, has_bias=has_bias)
    return experts(scope, routing, inner=inner, shared=shared)


def _deepseek(
    config: HFConfig, routing: Callable[[WeightScope], Routing], is_interleaved: bool, has_mlp_bias: bool
) -> Decoder:
    config = config.with_aliases(num_experts="n_routed_experts").with_defaults(q_lora_rank=1536, kv_lora_rank=512)
    config = config.with_defaults(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    config.choice("moe_layer_freq", 1)

    def feed_forward(scope: WeightScope, index: int) -> FeedForward:
        if index < config.count("first_k_dense_replace", least=0):
            return gated_mlp(scope, has_bias=has_mlp_bias)
        return deepseek_feed_forward(scope, routing(scope), has_mlp_bias)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        return layer(scope, latent_attention(scope, is_interleaved=is_interleaved), feed_forward(scope, index))

    return decoder(config, make_layer, has_draft_layer=True)
