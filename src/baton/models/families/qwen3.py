"""Qwen3: Llama with QK norm."""

from baton.models.blocks.attention import attention
from baton.models.blocks.layer import Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.norm import rms_norm
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, decoder
from baton.models.families.qwen2 import qwen_windows, with_qwen_defaults
from baton.models.pooling import PoolingModel, classifier, is_classifier


def qwen3(config: HFConfig) -> Decoder:
    config = with_qwen_defaults(config.with_defaults(head_dim=128))
    windows, has_bias = qwen_windows(config), config.flag("attention_bias", False)

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, window=windows[index], has_bias=has_bias, head_norm=rms_norm)
        return layer(scope, mixer, gated_mlp(scope))

    model = decoder(config, make_layer)
    if not is_classifier(config):
        return model
    return PoolingModel.of(
        model, head=model.embedding, classifier=classifier(WeightScope(config), "score", has_bias=False)
    )
