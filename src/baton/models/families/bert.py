"""BERT, RoBERTa and XLM-RoBERTa: post-norm encoders with learned positions and token types."""

from dataclasses import replace

from baton.models.blocks.attention import BidirectionalAttention, attention
from baton.models.blocks.layer import FeedForwardSublayer, Layer, MixerSublayer, NormSublayer
from baton.models.blocks.mlp import plain_mlp
from baton.models.blocks.norm import NoNorm, layer_norm
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.pooling import PoolingModel, classifier, is_classifier
from baton.models.tensor_names import TensorNames
from baton.ops.protocol import Activation

_MODULES = {
    "self_attn": "attention",
    "q_proj": "self.query",
    "k_proj": "self.key",
    "v_proj": "self.value",
    "o_proj": "output.dense",
    "up_proj": "intermediate.dense",
    "down_proj": "output.dense",
}
_NAMES = TensorNames(
    {"bert.": "", "roberta.": "", "LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
)
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu_erf", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}


def bert(config: HFConfig) -> PoolingModel:
    return _bert(config, "pooler.dense", "classifier", first_position=0)


def roberta(config: HFConfig) -> PoolingModel:
    """Its positions count from just after the padding token's id."""
    first_position = config.count("pad_token_id", 1, least=0) + 1
    return _bert(config, "classifier.dense", "classifier.out_proj", first_position)


def _bert(config: HFConfig, dense_name: str, output_name: str, first_position: int) -> PoolingModel:
    config = config.with_default_sizes(vocab=30_522, hidden=768, inner=3072, layers=12, heads=12)
    config = config.with_aliases(layer_norm_epsilon="layer_norm_eps").with_defaults(layer_norm_epsilon=1e-12)
    config.refuse("is_decoder", "add_cross_attention")
    config.choice("position_embedding_type", "absolute")
    hidden, activation = config.count("hidden_size"), _ACTIVATIONS[config.choice("hidden_act", *_ACTIVATIONS)]
    root, position_count = (
        WeightScope(config, modules=_MODULES),
        config.count("max_position_embeddings", 512, least=first_position + 1),
    )

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = BidirectionalAttention(attention(scope, has_bias=True, has_rotary=False), is_first=index == 0)
        mlp = plain_mlp(scope, config.count("intermediate_size"), activation, has_bias=True)
        norms = (NormSublayer(layer_norm(scope / name)) for name in ("attention.output.LayerNorm", "output.LayerNorm"))
        return Layer((MixerSublayer(NoNorm(), mixer), next(norms), FeedForwardSublayer(NoNorm(), mlp), next(norms)))

    tables = root / "embeddings"
    embedding = tables.weight("word_embeddings.weight", config.count("vocab_size"), hidden)
    positions = tables.weight("position_embeddings.weight", position_count, hidden, keeps_precision=True)
    model = PoolingModel(
        embedding,
        tuple(make_layer(root / "encoder.layer" / index, index) for index in range(config.count("num_hidden_layers"))),
        NoNorm(),
        embedding,
        position_count - first_position,
        positions=positions.take(range(first_position, position_count)),
        names=_NAMES,
        pooling="mean",
        token_types=tables.weight(
            "token_type_embeddings.weight", config.count("type_vocab_size", 2), hidden, keeps_precision=True
        ),
        embedding_norm=layer_norm(tables / "LayerNorm"),
    )
    if not is_classifier(config):
        return model
    dense = root.projection(dense_name, hidden, hidden, has_bias=True)
    return replace(model, pooling="cls", classifier=classifier(root, output_name, (dense, "tanh", NoNorm())))
