"""Gemma 4's text model. Beyond Gemma 3, it has a head size for each kind of layer and normalized values. Its sizes add
per-layer embeddings and layers that share KV, or MoE beside the MLP and values that are the keys."""

from dataclasses import dataclass, replace

from baton.layout.parallel import Shard
from baton.models.blocks.attention import FULL, SLIDING, Attention, SharedAttention, attention, head_dim
from baton.models.blocks.layer import FeedForwardSublayer, ForwardContext, Layer, MixerSublayer, Sublayer
from baton.models.blocks.mlp import MLP, gated_mlp, read_activation
from baton.models.blocks.moe import MoE, experts
from baton.models.blocks.norm import Norm, RMSNorm, rms_norm
from baton.models.blocks.per_layer_embedding import per_layer_embedding, per_layer_input
from baton.models.blocks.rotary import read_rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder, text_config
from baton.ops.elementary import power
from baton.ops.protocol import Ops, Routing, Tensor

_DEFAULT_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class ParallelMoE(FeedForwardSublayer):
    """Routed experts beside a dense MLP, each between norms of its own."""

    feed_forward: MoE
    router_norm: Norm
    experts_output_norm: Norm
    mlp_norm: Norm
    mlp: MLP
    output_norm: Norm

    def __call__(self, ops: Ops[Tensor], x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        moe, zeros = self.feed_forward, ops.scale(x, 0)
        logits = ops.linear(ops.scale(self.router_norm(ops, x), power(moe.router.weight.shape[1], -0.5)), moe.router)
        routed = self.experts_output_norm(ops, moe.apply_experts(ops, self.norm(ops, x), logits, zeros))
        return ops.add(x, self.output_norm(ops, self.mlp(ops, self.mlp_norm(ops, x), residual=routed)))

    def part(self, shard: Shard) -> "ParallelMoE":
        return replace(super().part(shard), mlp=self.mlp.part(shard))


def gemma4_text(config: HFConfig) -> Decoder:
    config = config.with_defaults(
        max_position_embeddings=131_072, sliding_window=512, vocab_size_per_layer_input=262_144
    )
    return _gemma4(config.with_defaults(hidden_size_per_layer_input=256))


def gemma4_unified_text(config: HFConfig) -> Decoder:
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return _gemma4(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def gemma4_without_images(config: HFConfig) -> Decoder:
    return gemma4_text(text_config(config, is_tied_by_default=True))


def gemma4_unified_without_images(config: HFConfig) -> Decoder:
    return gemma4_unified_text(text_config(config, is_tied_by_default=True))


def _gemma4(given: HFConfig) -> Decoder:
    given = given.with_default_sizes(vocab=262_144, hidden=2304, inner=9216, layers=30, heads=8)
    given = given.with_defaults(
        num_key_value_heads=4, head_dim=256, tie_word_embeddings=True, rope_parameters=_DEFAULT_ROPE
    )
    given.unrecorded.choice("use_bidirectional_attention", "vision")  # which changes nothing for text
    config = given.with_values(final_logit_softcapping=None, per_layer_config=None, use_bidirectional_attention=None)
    count = config.count("num_hidden_layers")
    usual = [SLIDING if (index + 1) % 6 else FULL for index in range(count)]
    kinds = [*config.unrecorded.choices("layer_types", usual, [FULL, SLIDING])[:-1], FULL]  # as transformers forces
    config.with_values(layer_types=kinds).choices("layer_types", usual, [FULL, SLIDING])
    own_kinds = kinds[: max(count - config.count("num_kv_shared_layers", 0, least=0), 0)]  # of those with their own KV
    if set(own_kinds) != set(kinds):
        raise config.invalid("num_kv_shared_layers", "few enough that a layer of each type has KV of its own")
    has_inputs = config.count("hidden_size_per_layer_input", 0, least=0) > 0

    def make_layer(scope: WeightScope, index: int) -> Layer:
        own, is_sharing = (
            _attention(scope, kinds[index], _head_sizes(given, index, kinds[index])),
            index >= len(own_kinds),
        )
        mixer = _sharing(own, own_kinds[::-1].index(kinds[index])) if is_sharing else own
        is_wide = is_sharing and config.flag("use_double_wide_mlp", False)
        sublayers: list[Sublayer] = [
            MixerSublayer(rms_norm(scope / "input_layernorm"), mixer),
            _feed_forward(scope, is_wide),
        ]
        if has_inputs:
            sublayers.append(per_layer_input(scope, index))
        return Layer(tuple(sublayers), scope.weight("layer_scalar", 1))

    return replace(
        decoder(config, make_layer),
        embedding_scale=power(config.count("hidden_size"), 0.5),
        logit_cap=given.positive("final_logit_softcapping") if given.has("final_logit_softcapping") else None,
        per_layer_embedding=per_layer_embedding(WeightScope(config) / "model") if has_inputs else None,
    )


def _head_sizes(config: HFConfig, index: int, kind: str) -> dict[str, object]:
    """What a layer overrides. The published configs have keys for the full layers, and transformers saves a table."""
    if config.has("per_layer_config"):
        by_layer = config.section("per_layer_config")
        sizes = next(
            (by_layer.section(key).values for key in by_layer.values if key.isdecimal() and int(key) == index), {}
        )
        if sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported("per_layer_config", sizes, "layers that differ only in their heads")
        return sizes
    if kind == SLIDING:
        return {}
    sizes = {"head_dim": config.values.get("global_head_dim", 512)}
    if config.unrecorded.flag("attention_k_eq_v", False) and config.has("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.values["num_global_key_value_heads"]
    return sizes


def _attention(scope: WeightScope, kind: str, sizes: dict[str, object]) -> Attention:
    rope = scope.config.section("rope_parameters").section(kind).values
    config = replace(scope.config.with_values(**sizes, rope_parameters=rope, rope_scaling=None), label=f"{kind}.")
    mixer = attention(
        replace(scope, config=config),
        window=config.count("sliding_window") if kind == SLIDING else None,
        has_bias=config.flag("attention_bias", False),
        head_norm=rms_norm,
        output_norm=rms_norm(scope / "post_attention_layernorm"),
        scale=1,
        rotary=read_rotary(config, head_dim(config)),
    )
    value = None if kind == FULL and config.flag("attention_k_eq_v", False) else mixer.value
    return replace(
        mixer, value=value, value_norm=RMSNorm(None, config.positive("rms_norm_eps", 1e-6), head_dim(config))
    )


def _sharing(own: Attention, layers_back: int) -> SharedAttention:
    assert own.head_norms and own.rotary
    return SharedAttention(
        layers_back, own.state.head_dim, own.query, own.head_norms[0], own.output, own.scale, own.rotary
    )


def _feed_forward(scope: WeightScope, is_wide: bool) -> FeedForwardSublayer:
    config, activation = scope.config, read_activation(scope.config, "hidden_activation", "gelu")
    has_experts, inner = config.flag("enable_moe_block", False), config.count("intermediate_size") * (1 + is_wide)
    norm, output_norm = rms_norm(scope / "pre_feedforward_layernorm"), rms_norm(scope / "post_feedforward_layernorm")
    mlp_output_norm = rms_norm(scope / "post_feedforward_layernorm_1") if has_experts else output_norm
    mlp = gated_mlp(scope, inner=inner, activation=activation, output_norm=mlp_output_norm)
    if not has_experts:
        return FeedForwardSublayer(norm, mlp)
    routing = Routing(
        config.count("top_k_experts"),
        expert_scales=scope.weight("router.per_expert_scale", config.count("num_experts")),
    )
    moe_scope = replace(scope, modules={"mlp": "", "gate": "router.proj"})
    return ParallelMoE(
        rms_norm(scope / "pre_feedforward_layernorm_2"),
        experts(moe_scope, routing, inner=config.count("moe_intermediate_size"), activation=activation),
        router_norm=replace(norm, scale=scope.weight("router.scale", config.count("hidden_size"))),
        experts_output_norm=rms_norm(scope / "post_feedforward_layernorm_2"),
        mlp_norm=norm,
        mlp=mlp,
        output_norm=output_norm,
    )
