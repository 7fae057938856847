"""GLM-4.5 to 4.7: DeepSeek-V3's MoE, over GQA with partial RoPE or, in the Flash model, over MLA."""

from baton.models.blocks.attention import attention, head_dim
from baton.models.blocks.layer import FeedForward, Layer, layer
from baton.models.blocks.mla import latent_attention
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.moe import biased_sigmoid_routing
from baton.models.blocks.norm import rms_norm
from baton.models.blocks.rotary import read_rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.families.deepseek import deepseek_feed_forward


def glm4_moe(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=151_552, hidden=4096, inner=10_944, layers=46, heads=96)
    config = config.with_defaults(max_position_embeddings=131_072, num_key_value_heads=8, partial_rotary_factor=0.5)
    config = _with_moe_defaults(config, experts=128, top_k=8, inner=1408, scale=1.0)
    rotary, has_bias = read_rotary(config, head_dim(config), may_be_partial=True), config.flag("attention_bias", False)
    head_norm = rms_norm if config.flag("use_qk_norm", False) else None

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, has_bias=has_bias, has_output_bias=False, head_norm=head_norm, rotary=rotary)
        return layer(scope, mixer, _feed_forward(scope, index < config.count("first_k_dense_replace", 1, least=0)))

    return decoder(config, make_layer, has_draft_layer=True)


def glm4_moe_lite(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=154_880, hidden=2048, inner=10_240, layers=47, heads=20)
    config = config.with_defaults(max_position_embeddings=202_752, q_lora_rank=768, kv_lora_rank=512)
    config = config.with_defaults(qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256)
    config = _with_moe_defaults(config, experts=64, top_k=4, inner=1536, scale=1.8)
    usual = ["dense"] + ["sparse"] * (config.count("num_hidden_layers") - 1)
    kinds = config.choices("mlp_layer_types", usual, ["dense", "sparse"])

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = latent_attention(scope, is_interleaved=config.flag("rope_interleave", True))
        return layer(scope, mixer, _feed_forward(scope, index < len(kinds) and kinds[index] == "dense"))

    return decoder(config, make_layer, has_draft_layer=True)


def _with_moe_defaults(config: HFConfig, *, experts: int, top_k: int, inner: int, scale: float) -> HFConfig:
    config = config.with_aliases(num_experts="n_routed_experts").with_defaults(num_experts=experts, rms_norm_eps=1e-5)
    config = config.with_defaults(num_experts_per_tok=top_k, moe_intermediate_size=inner, routed_scaling_factor=scale)
    return config.with_defaults(n_shared_experts=1, n_group=1, topk_group=1, norm_topk_prob=True)


def _feed_forward(scope: WeightScope, is_dense: bool) -> FeedForward:
    return gated_mlp(scope) if is_dense else deepseek_feed_forward(scope, biased_sigmoid_routing(scope))
