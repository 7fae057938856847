"""LFM2: gated short convolutions with some attention layers, dense or with MoE."""

from collections.abc import Callable
from dataclasses import replace

from baton.models.blocks.attention import FULL, attention
from baton.models.blocks.convolution import gated_convolution
from baton.models.blocks.layer import FeedForward, Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.moe import experts
from baton.models.blocks.norm import rms_norm
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.tensor_names import TensorNames
from baton.ops.protocol import Routing

_MODULES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
_NAMES = TensorNames(stacks={"gate_up_proj": ("w1.weight", "w3.weight"), "down_proj": ("w2.weight",)})


def lfm2(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=65_536, hidden=2560, inner=12_288, layers=32, heads=32)
    inner = config.with_aliases(intermediate_size="block_ff_dim").count("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        inner, multiple = 2 * inner // 3, config.count("block_multiple_of", 256)
        if config.with_defaults(block_ffn_dim_multiplier=1).has("block_ffn_dim_multiplier"):
            inner = -(-int(config.positive("block_ffn_dim_multiplier", 1) * inner) // multiple) * multiple
    return _lfm2(config, lambda scope, _: gated_mlp(scope, inner=inner))


def lfm2_moe(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=65_536, hidden=2048, inner=7168, layers=32, heads=32)
    config = config.with_defaults(num_experts=32)

    def feed_forward(scope: WeightScope, index: int) -> FeedForward:
        if index < config.count("num_dense_layers", 2, least=0):
            return gated_mlp(scope)
        bias = (scope / "mlp").weight("expert_bias", config.count("num_experts"))
        routing = Routing(
            config.count("num_experts_per_tok", 4),
            scoring="sigmoid",
            normalizes=config.flag("norm_topk_prob", True),
            scale=config.positive("routed_scaling_factor", 1),
            bias=bias if config.flag("use_expert_bias", True) else None,
        )
        return experts(scope, routing, inner=config.count("moe_intermediate_size", 1792))

    return _lfm2(config, feed_forward)


def _lfm2(config: HFConfig, feed_forward: Callable[[WeightScope, int], FeedForward]) -> Decoder:
    config = config.with_aliases(rms_norm_eps="norm_eps", tie_word_embeddings="tie_embedding")
    config = config.with_defaults(max_position_embeddings=128_000, num_key_value_heads=8, rope_theta=1e6)
    config = config.with_defaults(rms_norm_eps=1e-5, tie_word_embeddings=True, conv_L_cache=3)
    indices = range(config.count("num_hidden_layers"))
    attending = config.unrecorded.integers("full_attn_idxs", indices)
    kinds = config.choices("layer_types", [FULL if index in attending else "conv" for index in indices], [FULL, "conv"])

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, head_norm=rms_norm) if kinds[index] == FULL else gated_convolution(scope)
        return layer(scope, mixer, feed_forward(scope, index))

    return replace(decoder(config, make_layer, modules=_MODULES, final_norm="embedding_norm"), names=_NAMES)
