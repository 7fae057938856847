"""Ministral 3, whose queries grow with their position, and the text part of Mistral 3's vision-language models."""

from dataclasses import replace

from baton.models.blocks.attention import attention, sliding_window
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.rotary import rope_settings
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder, text_config
from baton.models.families.mistral import mistral

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=131_072, hidden=4096, inner=14_336, layers=34, heads=32)
    config = config.with_defaults(max_position_embeddings=262_144, num_key_value_heads=8, head_dim=128)
    config = config.with_defaults(rms_norm_eps=1e-5, rope_parameters=_DEFAULT_ROPE)
    rope, growth = rope_settings(config), None
    if rope.values.get("llama_4_scaling_beta"):
        growth = rope.positive("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = replace(attention(scope, window=sliding_window(config)), query_growth=growth)
        return layer(scope, mixer, gated_mlp(scope))

    return decoder(config, make_layer)


def mistral3_without_images(config: HFConfig) -> Decoder:
    text = text_config(config, is_tied_by_default=True)
    return mistral(text) if text.choice("model_type", "mistral", "ministral3") == "mistral" else ministral3(text)
