"""Granite 3 and 4: Llama with four multipliers. Some have MoE, and Granite 4's hybrids have Mamba-2 layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from baton.models.blocks.attention import FULL, RECURRENT, Attention, attention
from baton.models.blocks.layer import FeedForward, Layer, layer
from baton.models.blocks.mamba2 import Mamba2, mamba2
from baton.models.blocks.mlp import MLP, gated_mlp
from baton.models.blocks.moe import MoE, experts
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.tensor_names import TensorNames
from baton.ops.protocol import Routing

_Block = TypeVar("_Block", Attention, Mamba2, MLP)

_MOE_MODULES = {"mlp": "block_sparse_moe", "gate": "router"}
_SHARED_MODULES = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}
_NAMES = TensorNames(
    {
        "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
        "router.layer.": "router.",
    }
)
_MAMBA_DEFAULTS = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4}


def granite(config: HFConfig) -> Decoder:
    return _granite(config, lambda scope: _scaled(gated_mlp(scope, has_bias=config.flag("mlp_bias", False)), config))


def granite_moe(config: HFConfig) -> Decoder:
    return _granite(config, lambda scope: _experts(scope, shared=None))


def granite_moe_hybrid(config: HFConfig) -> Decoder:
    config = config.with_aliases(layer_types="layers_block_type").with_defaults(**_MAMBA_DEFAULTS, hidden_size=4096)
    if config.values.get("mamba_d_head") in (None, "auto"):
        inner = config.unrecorded.count("mamba_expand", 2) * config.count("hidden_size")
        config = config.with_values(mamba_d_head=inner // config.count("mamba_n_heads"))
    usual = [RECURRENT] * config.count("num_hidden_layers", 32)
    kinds = config.choices("layer_types", usual, [FULL, RECURRENT], attention=FULL, mamba=RECURRENT)

    def feed_forward(scope: WeightScope) -> FeedForward:
        inner = config.count("shared_intermediate_size", 1024)
        shared = _scaled(
            gated_mlp(replace(scope, modules=_SHARED_MODULES), "shared_mlp", inner=inner, is_fused=True), config
        )
        return _experts(scope, shared) if scope.config.count("num_experts", least=0) else shared

    has_rotary = config.choice("position_embedding_type", "nope", "rope") == "rope"
    return _granite(config, feed_forward, lambda index: kinds[index] == RECURRENT, has_rotary)


def _granite(
    config: HFConfig,
    feed_forward: Callable[[WeightScope], FeedForward],
    is_recurrent: Callable[[int], bool] = lambda index: False,
    has_rotary: bool = True,
) -> Decoder:
    config = config.with_default_sizes(vocab=32_000, hidden=4096, inner=11_008, layers=32, heads=32)
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(
        max_position_embeddings=2048, num_experts=8
    )
    scale, has_bias = config.positive("attention_multiplier", 1), config.flag("attention_bias", False)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        if is_recurrent(index):
            return layer(scope, _scaled(mamba2(scope / "mamba"), config), feed_forward(scope))
        mixer = attention(scope, has_bias=has_bias, scale=scale, has_rotary=has_rotary)
        return layer(scope, _scaled(mixer, config), feed_forward(scope))

    return replace(
        decoder(config, make_layer),
        input_scale=config.positive("embedding_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1),
        names=_NAMES,
    )


def _experts(scope: WeightScope, shared: MLP | None) -> MoE:
    config = scope.config
    routing = Routing(config.count("num_experts_per_tok", 2), scale=config.positive("residual_multiplier", 1))
    return experts(
        replace(scope, modules=_MOE_MODULES), routing, inner=config.count("intermediate_size"), shared=shared
    )


def _scaled(block: _Block, config: HFConfig) -> _Block:
    return replace(block, output=replace(block.output, scale=config.positive("residual_multiplier", 1)))
