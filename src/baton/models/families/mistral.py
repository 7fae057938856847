"""Mistral: Llama with sliding-window attention."""

from baton.models.blocks.attention import attention, layer_windows
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder


def mistral(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=32_000, hidden=4096, inner=14_336, layers=32, heads=32)
    config = config.with_defaults(max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096)
    windows = layer_windows(config, slides=lambda index: config.has("sliding_window"))

    def make_layer(scope: WeightScope, index: int) -> Layer:
        return layer(scope, attention(scope, window=windows[index]), gated_mlp(scope))

    return decoder(config, make_layer)
