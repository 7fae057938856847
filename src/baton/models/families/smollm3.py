"""SmolLM3: Llama with some layers that have no position embedding (NoPE)."""

from baton.models.blocks.attention import attention, layer_windows
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder


def smollm3(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=128_256, hidden=2048, inner=11_008, layers=36, heads=16)
    config = config.with_defaults(
        max_position_embeddings=32_768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True
    )
    interval, count = config.unrecorded.count("no_rope_layer_interval", 4), config.count("num_hidden_layers")
    # Despite its name, the list has 1 for a layer with RoPE.
    has_rotary = config.integers("no_rope_layers", [int((index + 1) % interval > 0) for index in range(count)])
    if len(has_rotary) < count:
        raise config.invalid("no_rope_layers", f"a list of {count} integers")
    windows: list[int | None] = [None] * count
    if config.flag("use_sliding_window", False):
        windows = layer_windows(config, slides=lambda index: config.has("sliding_window") and not has_rotary[index])

    def make_layer(scope: WeightScope, index: int) -> Layer:
        has_bias = config.flag("attention_bias", False)
        mixer = attention(scope, window=windows[index], has_bias=has_bias, has_rotary=bool(has_rotary[index]))
        return layer(scope, mixer, gated_mlp(scope, has_bias=config.flag("mlp_bias", False)))

    return decoder(config, make_layer)
