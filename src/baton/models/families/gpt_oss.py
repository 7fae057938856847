"""gpt-oss: alternating sliding windows, attention sinks, and MoE with biases and a clamped SwiGLU."""

from dataclasses import replace

from baton.models.blocks.attention import attention, layer_windows
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.moe import experts
from baton.models.blocks.scope import WeightScope, slice_outputs
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.tensor_names import TensorNames
from baton.ops.protocol import ClampedSwiGLU, Expert, Routing

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_LEAVES = {"": "weight", "_bias": "bias", "_blocks": "weight_packed", "_scales": "weight_scale"}
_NAMES = TensorNames(
    stacks={
        stack + end: (f"{stack}.{leaf}",) for stack in ("gate_up_proj", "down_proj") for end, leaf in _LEAVES.items()
    }
)


def gpt_oss(config: HFConfig) -> Decoder:
    config = config.with_default_sizes(vocab=201_088, hidden=2880, inner=2880, layers=36, heads=64)
    config = config.with_defaults(max_position_embeddings=131_072, num_key_value_heads=8, head_dim=64)
    config = config.with_defaults(
        sliding_window=128, rms_norm_eps=1e-5, rope_theta=150_000, rope_parameters=_DEFAULT_ROPE
    )
    config = config.with_aliases(num_experts="num_local_experts").with_defaults(num_experts=128)
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    windows = layer_windows(config, slides=lambda index: index % 2 == 0)
    activation = ClampedSwiGLU(config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7))

    def make_expert(scope: WeightScope) -> Expert:
        interleaved = scope.transposed_projection("gate_up_proj", 2 * inner, hidden)
        gate, up = (slice_outputs(interleaved, range(first, 2 * inner, 2)) for first in range(2))
        return Expert(gate, up, scope.transposed_projection("down_proj", hidden, inner))

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, window=windows[index], has_bias=config.flag("attention_bias", True))
        mixer = replace(mixer, sinks=scope.weight("self_attn.sinks", config.count("num_attention_heads")))
        routing = Routing(config.count("num_experts_per_tok", 4))
        moe = experts(scope, routing, inner=inner, activation=activation, has_router_bias=True, make_expert=make_expert)
        return layer(scope, mixer, moe)

    return replace(decoder(config, make_layer, modules={"gate": "router"}), names=_NAMES)
