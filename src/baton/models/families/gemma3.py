"""Gemma 3's text model: sliding-window layers with periodic full attention, and norms before and after each block."""

from dataclasses import replace

from baton.models.blocks.attention import FULL, SLIDING, attention, head_dim, layer_windows
from baton.models.blocks.layer import FeedForwardSublayer, Layer, MixerSublayer
from baton.models.blocks.mlp import gated_mlp, read_activation
from baton.models.blocks.norm import zero_centred_rms_norm as norm
from baton.models.blocks.rotary import Rotary, read_rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder, text_config
from baton.ops.elementary import power

# Multimodal checkpoints omit every value that equals its default.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}


def gemma3(config: HFConfig) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    pattern = config.unrecorded.count("sliding_window_pattern", 6)
    windows = layer_windows(config, slides=lambda index: (index + 1) % pattern != 0)
    local_rotary, global_rotary = _rotary(config, SLIDING), _rotary(config, FULL)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(
            scope,
            window=windows[index],
            has_bias=config.flag("attention_bias", False),
            head_norm=norm,
            output_norm=norm(scope / "post_attention_layernorm"),
            scale=power(config.positive("query_pre_attn_scalar", 256), -0.5),
            rotary=local_rotary if windows[index] else global_rotary,
        )
        activation = read_activation(config, "hidden_activation", "gelu")
        mlp = gated_mlp(scope, activation=activation, output_norm=norm(scope / "post_feedforward_layernorm"))
        return Layer(
            (
                MixerSublayer(norm(scope / "input_layernorm"), mixer),
                FeedForwardSublayer(norm(scope / "pre_feedforward_layernorm"), mlp),
            )
        )

    return replace(decoder(config, make_layer, norm), embedding_scale=power(config.count("hidden_size"), 0.5))


def gemma3_without_images(config: HFConfig) -> Decoder:
    return gemma3(text_config(config, is_tied_by_default=True))


def _rotary(config: HFConfig, kind: str) -> Rotary:
    """Newer configs have RoPE settings per layer type. In older ones, scaling applies only to full-attention layers."""
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {FULL, SLIDING}:
        raise config.invalid("rope_parameters", f"an object of {FULL} and {SLIDING}")
    settings = by_kind.section(kind).values
    if kind == FULL:
        settings = settings | config.section("rope_scaling").values
    else:
        config = config.with_values(rope_theta=config.unrecorded.positive("rope_local_base_freq", 10_000))
    config = config.with_values(rope_parameters=settings, rope_scaling=None)
    return read_rotary(config, head_dim(config), label=f"rope.{kind}")
