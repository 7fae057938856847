"""Mixtral: Mistral with MoE layers."""

from dataclasses import replace

from baton.models.blocks.attention import attention, sliding_window
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.moe import experts
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.tensor_names import TensorNames
from baton.ops.protocol import Routing

_NAMES = TensorNames({"block_sparse_moe.": "mlp.", "w1.": "gate_proj.", "w2.": "down_proj.", "w3.": "up_proj."})


def mixtral(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=32_000, hidden=4096, inner=14_336, layers=32, heads=32)
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, num_experts=8, rms_norm_eps=1e-5, rope_theta=1e6
    )
    routing = Routing(config.count("num_experts_per_tok", 2))

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, window=sliding_window(config))
        return layer(scope, mixer, experts(scope, routing, inner=config.count("intermediate_size")))

    return replace(decoder(config, make_layer), names=_NAMES)
