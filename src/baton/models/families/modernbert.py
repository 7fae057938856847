"""ModernBERT: a pre-norm encoder with RoPE and GeGLU, whose layers mostly attend within a window."""

from dataclasses import replace

from baton.models.blocks.attention import FULL, SLIDING, BidirectionalAttention, attention, head_dim
from baton.models.blocks.layer import FeedForwardSublayer, Layer, MixerSublayer
from baton.models.blocks.mlp import gated_mlp, read_activation
from baton.models.blocks.norm import NoNorm, Norm, layer_norm
from baton.models.blocks.rotary import Rotary, read_rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.pooling import PoolingModel, classifier, is_classifier
from baton.ops.protocol import Pooling

_MODULES = {"self_attn": "attn", "qkv_proj": "Wqkv", "o_proj": "Wo", "gate_up_proj": "Wi", "down_proj": "Wo"}
_CLASSIFIER_POOLINGS: tuple[Pooling, ...] = ("cls", "mean")


def modernbert(config: HFConfig) -> PoolingModel:
    config = config.with_default_sizes(vocab=50_368, hidden=768, inner=1152, layers=22, heads=12)
    config = config.with_aliases(layer_norm_epsilon="norm_eps")
    hidden, indices = config.count("hidden_size"), range(config.count("num_hidden_layers"))
    interval = config.unrecorded.count("global_attn_every_n_layers", 3)
    kinds = config.choices("layer_types", [SLIDING if index % interval else FULL for index in indices], [FULL, SLIDING])
    rotaries = {
        FULL: _rotary(config, FULL, "global_rope_theta", 160_000),
        SLIDING: _rotary(config, SLIDING, "local_rope_theta", 10_000),
    }
    root = WeightScope(config, modules=_MODULES)

    def norm(scope: WeightScope) -> Norm:
        return layer_norm(scope, has_bias=config.flag("norm_bias", False))

    def make_layer(scope: WeightScope, index: int) -> Layer:
        heads = attention(
            scope, has_bias=config.flag("attention_bias", False), is_fused=True, rotary=rotaries[kinds[index]]
        )
        radius = config.count("local_attention", 128) // 2 if kinds[index] == SLIDING else None
        activation = read_activation(config, "hidden_activation", "gelu_erf")
        mlp = gated_mlp(scope, has_bias=config.flag("mlp_bias", False), activation=activation, is_fused=True)
        mixer = MixerSublayer(
            norm(scope / "attn_norm") if index else NoNorm(), BidirectionalAttention(heads, index == 0, radius)
        )
        return Layer((mixer, FeedForwardSublayer(norm(scope / "mlp_norm"), mlp)))

    embedding = root.weight("model.embeddings.tok_embeddings.weight", config.count("vocab_size"), hidden)
    model = PoolingModel(
        embedding,
        tuple(make_layer(root / "model.layers" / index, index) for index in indices),
        norm(root / "model.final_norm"),
        embedding,
        config.count("max_position_embeddings", 8192),
        pooling="mean",
        embedding_norm=norm(root / "model.embeddings.norm"),
    )
    if not is_classifier(config):
        return model
    dense = root.projection("head.dense", hidden, hidden, config.flag("classifier_bias", False))
    head = dense, read_activation(config, "classifier_activation", "gelu_erf"), norm(root / "head.norm")
    pooling = config.choice("classifier_pooling", *_CLASSIFIER_POOLINGS)
    return replace(model, pooling=pooling, classifier=classifier(root, "classifier", head))


def _rotary(config: HFConfig, kind: str, older_key: str, default_theta: float) -> Rotary:
    settings = config.section("rope_parameters").section(kind).values | config.section("rope_scaling").values
    theta = config.unrecorded.positive(older_key, default_theta)
    config = config.with_values(rope_parameters=settings, rope_scaling=None, rope_theta=theta)
    return read_rotary(config, head_dim(config), label=f"rope.{kind}")
