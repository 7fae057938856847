"""DeepSeek-V2 and V3: MLA and MoE. They differ in expert routing.

V3's checkpoint has an extra multi-token prediction (MTP) layer, which is not loaded.
"""

from collections.abc import Callable

from baton.models.blocks.mla import latent_attention
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.moe import experts
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, FeedForward, Layer, decoder, layer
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
        return _within_groups(greedy, scope.config) if is_grouped else greedy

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

    def routing(scope: WeightScope) -> Routing:
        biased = Routing(
            config.count("num_experts_per_tok", 8),
            scoring="sigmoid",
            normalizes=config.flag("norm_topk_prob", False),
            scale=config.positive("routed_scaling_factor", 2.5),
            bias=scope.weight("mlp.gate.e_score_correction_bias", scope.config.count("num_experts")),
            scores_per_group=2,
        )
        return _within_groups(biased, scope.config)

    return _deepseek(config, routing, is_interleaved=config.flag("rope_interleave", False), has_mlp_bias=False)


def _deepseek(
    config: HFConfig, routing: Callable[[WeightScope], Routing], is_interleaved: bool, has_mlp_bias: bool
) -> Decoder:
    config = config.with_aliases(num_experts="n_routed_experts").with_defaults(q_lora_rank=1536, kv_lora_rank=512)
    config = config.with_defaults(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    config.choice("moe_layer_freq", 1)

    def feed_forward(scope: WeightScope, index: int) -> FeedForward:
        if index < config.count("first_k_dense_replace", least=0):
            return gated_mlp(scope, has_bias=has_mlp_bias)
        inner, shared = config.count("moe_intermediate_size"), None
        if shared_count := config.count("n_shared_experts", 0, least=0):
            shared = gated_mlp(scope, "mlp.shared_experts", inner=shared_count * inner, has_bias=has_mlp_bias)
        return experts(scope, routing(scope), inner=inner, shared=shared)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        return layer(scope, latent_attention(scope, is_interleaved=is_interleaved), feed_forward(scope, index))

    return decoder(config, make_layer)


def _within_groups(routing: Routing, config: HFConfig) -> Routing:
    groups, top_groups = config.divisor("n_group", "num_experts"), config.count("topk_group")
    if config.count("num_experts") < groups * routing.scores_per_group:
        raise config.invalid("n_group", f"small enough for {routing.scores_per_group} experts in each group")
    if top_groups > groups:
        raise config.invalid("topk_group", "at most n_group")
    return routing._replace(groups=groups, top_groups=top_groups)
