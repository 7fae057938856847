"""Qwen3-VL: Qwen3, dense or with MoE, with M-RoPE and a vision encoder that also feeds the first layers."""

from collections.abc import Callable
from dataclasses import replace

from baton.models.blocks.attention import attention, head_dim
from baton.models.blocks.layer import FeedForward, Layer, layer
from baton.models.blocks.mlp import gated_mlp
from baton.models.blocks.norm import rms_norm
from baton.models.blocks.rotary import interleave_axes, read_rotary
from baton.models.blocks.scope import WeightScope, slice_outputs
from baton.models.config import TRANSPOSED_EXPERTS, HFConfig
from baton.models.decoder import Decoder, decoder, text_config
from baton.models.families.qwen3_moe import qwen_feed_forward
from baton.models.tensor_names import TensorNames
from baton.models.vision.qwen3 import qwen_vision
from baton.ops.protocol import Expert, Projection

_IMAGE_TOKEN = 151_655
_NAMES = TensorNames(
    stacks={
        stack + end: (f"{stack}.weight{end}",) for stack in ("gate_up_proj", "down_proj") for end in ("", "_scale_inv")
    }
)


def qwen3_vl(config: HFConfig) -> Decoder:
    text = text_config(config, is_tied_by_default=False).with_defaults(num_key_value_heads=32, head_dim=128)
    text = text.with_default_sizes(vocab=151_936, hidden=4096, inner=22_016, layers=32, heads=32)
    return _model(config, text, lambda scope, _: gated_mlp(scope))


def qwen3_vl_moe(config: HFConfig) -> Decoder:
    text = text_config(config, is_tied_by_default=False).with_aliases(num_experts="num_local_experts")
    text = text.with_default_sizes(vocab=151_936, hidden=2048, inner=5632, layers=24, heads=16)
    text = text.with_defaults(num_key_value_heads=16, num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    text = text.with_values(norm_topk_prob=True)
    if not config.unrecorded.flag(TRANSPOSED_EXPERTS, False):
        return _model(config, text, qwen_feed_forward)
    hidden, inner = text.count("hidden_size"), text.count("moe_intermediate_size")

    def make_expert(scope: WeightScope) -> Expert:
        """The published checkpoints have [inputs][outputs], and those that transformers saves again do not."""
        fused = Projection(scope.weight("gate_up_proj.weight", hidden, 2 * inner).transpose(1, 0))
        down = Projection(scope.weight("down_proj.weight", inner, hidden).transpose(1, 0))
        return Expert(slice_outputs(fused, range(inner)), slice_outputs(fused, range(inner, 2 * inner)), down)

    def feed_forward(scope: WeightScope, index: int) -> FeedForward:
        return qwen_feed_forward(scope, index, make_expert=make_expert)

    return replace(_model(config, text, feed_forward), names=_NAMES)


def _model(config: HFConfig, text: HFConfig, feed_forward: Callable[[WeightScope, int], FeedForward]) -> Decoder:
    text = text.with_defaults(max_position_embeddings=128_000, rope_theta=500_000)
    rotary = interleave_axes(read_rotary(text, head_dim(text)), text, default_sections=(24, 20, 20))

    def make_layer(scope: WeightScope, index: int) -> Layer:
        mixer = attention(scope, has_bias=text.flag("attention_bias", False), head_norm=rms_norm, rotary=rotary)
        return layer(scope, mixer, feed_forward(scope, index))

    model = decoder(text, make_layer)
    vision = qwen_vision(config, model.hidden_size, _IMAGE_TOKEN, has_deepstack=True)
    if vision.deepstack_layers >= len(model.layers):
        raise text.invalid("num_hidden_layers", f"above the {vision.deepstack_layers} of deepstack_visual_indexes")
    return replace(model, vision=vision)
