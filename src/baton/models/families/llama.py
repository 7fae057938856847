"""Llama 1 to 3 (RMSNorm, RoPE, GQA, SwiGLU), and models that share the architecture, such as SmolLM2."""

from baton.models.blocks.attention import attention
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder


def llama(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=32_000, hidden=4096, inner=11_008, layers=32, heads=32)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, has_bias=config.flag("attention_bias", False))
        return layer(scope, mixer, gated_mlp(scope, has_bias=config.flag("mlp_bias", False)))

    return decoder(config.with_defaults(max_position_embeddings=2048), make_layer)
