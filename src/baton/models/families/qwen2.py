"""Qwen2 and Qwen2.5: Llama with QKV biases."""

from baton.models.blocks.attention import attention, layer_windows
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder


def qwen2(config: HFConfig) -> Decoder:
    config = with_qwen_defaults(config)
    windows = qwen_windows(config)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, window=windows[index], has_bias=True, has_output_bias=False)
        return layer(scope, mixer, gated_mlp(scope))

    return decoder(config, make_layer)


def with_qwen_defaults(config: HFConfig) -> HFConfig:
    """Published configs set `sliding_window`, but it applies only with `use_sliding_window`."""
    config = config.with_default_sizes(vocab=151_936, hidden=4096, inner=22_016, layers=32, heads=32)
    config = config.with_defaults(max_position_embeddings=32_768, num_key_value_heads=32, sliding_window=4096)
    return config if config.unrecorded.flag("use_sliding_window", False) else config.with_values(sliding_window=None)


def qwen_windows(config: HFConfig) -> list[int | None]:
    first = config.unrecorded.count("max_window_layers", 28, least=0)
    return layer_windows(config, slides=lambda index: config.has("sliding_window") and index >= first)
