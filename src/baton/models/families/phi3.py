"""Phi-3 and Phi-4: Llama with fused projections, and with LongRoPE in the long-context models."""

from baton.models.blocks.attention import attention, head_dim, sliding_window
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.rotary import read_rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder


def phi3(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=32_064, hidden=3072, inner=8192, layers=32, heads=32)
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    scaling = config.section("rope_scaling").values
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # LongRoPE's names in the first checkpoints
        config = config.with_values(rope_scaling=scaling | {"rope_type": "longrope"})
    rotary = read_rotary(config, head_dim(config), may_be_partial=True)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, window=sliding_window(config), is_fused=True, rotary=rotary)
        return layer(scope, mixer, gated_mlp(scope, is_fused=True))

    return decoder(config, make_layer)
