"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, a squared-ReLU MLP, or MoE."""

from dataclasses import replace

from baton.models.blocks.attention import FULL, RECURRENT, attention
from baton.models.blocks.layer import FeedForwardSublayer, Layer, MixerSublayer
from baton.models.blocks.linear import OutputProjection
from baton.models.blocks.mamba2 import mamba2
from baton.models.blocks.mlp import plain_mlp, read_activation
from baton.models.blocks.moe import MoE, biased_sigmoid_routing, experts
from baton.models.blocks.norm import rms_norm
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.tensor_names import TensorNames
from baton.ops.protocol import Expert

_KINDS = {"M": RECURRENT, "*": FULL, "-": "mlp", "E": "moe"}  # by their letters in `hybrid_override_pattern`
_MODULES = {"embed_tokens": "embeddings", "self_attn": "mixer", "mlp": "mixer"}
_ALIASES = {
    "rms_norm_eps": "layer_norm_epsilon",
    "layer_types": "layers_block_type",
    "num_experts": "n_routed_experts",
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim",
    "mamba_d_state": "ssm_state_size",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
}
_DEFAULTS = {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 21_504,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "mamba_n_heads": 128,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 8,
    "mamba_d_conv": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}


def nemotron_h(config: HFConfig) -> Decoder:
    config = config.with_aliases(**_ALIASES).with_defaults(**_DEFAULTS)
    usual = [_KINDS.get(letter, letter) for letter in config.unrecorded.text("hybrid_override_pattern", "ME*-")]
    listed = config.values.get("layers_block_type") or config.values.get("layer_types")
    kinds = config.choices(
        "layer_types", listed if isinstance(listed, list) else usual, _KINDS.values(), attention=FULL, mamba=RECURRENT
    )
    if not {FULL, RECURRENT} & set(kinds):
        raise config.invalid("layer_types", "a list with attention or Mamba-2 layers")
    config = config.with_values(num_hidden_layers=len(kinds), mamba_proj_bias=config.flag("use_bias", False))
    read_activation(config, "mamba_hidden_act", "silu")
    activation, has_bias = read_activation(config, "mlp_hidden_act", "relu2"), config.flag("mlp_bias", False)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        norm, kind = rms_norm(scope / "norm"), kinds[index]
        if kind in (FULL, RECURRENT):
            return Layer(
                (MixerSublayer(norm, attention(scope, has_rotary=False) if kind == FULL else mamba2(scope / "mixer")),)
            )
        if kind == "moe":
            return Layer((FeedForwardSublayer(norm, _experts(scope, has_bias)),))
        return Layer(
            (
                FeedForwardSublayer(
                    norm, plain_mlp(scope / "mlp", config.count("intermediate_size"), activation, has_bias)
                ),
            )
        )

    model = decoder(config, make_layer, modules=_MODULES, final_norm="norm_f")
    return replace(model, names=TensorNames({"backbone.": "model."}))


def _experts(layer: WeightScope, has_bias: bool) -> MoE:
    config, scope = layer.config, layer / "mlp"
    hidden, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    width = config.count("moe_latent_size", hidden)

    def make_expert(own: WeightScope) -> Expert:
        return Expert(None, own.projection("up_proj", inner, width), own.projection("down_proj", width, inner))

    shared = plain_mlp(scope / "shared_experts", config.count("moe_shared_expert_intermediate_size"), "relu2", has_bias)
    routing = biased_sigmoid_routing(layer)
    moe = experts(layer, routing, inner=inner, shared=shared, activation="relu2", make_expert=make_expert)
    if not config.has("moe_latent_size"):
        return moe
    output = OutputProjection(scope.projection("fc2_latent_proj", hidden, width, has_bias))
    return replace(moe, latent=(scope.projection("fc1_latent_proj", width, hidden, has_bias), output))
