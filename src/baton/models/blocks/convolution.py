"""The short causal convolution of recurrent layers, and LFM2's token mixer, which is only a gated one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from baton.layout import RecurrentState
from baton.layout.parallel import Shard
from baton.models.blocks.linear import OutputProjection, project
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import WeightScope, head_indices, slice_outputs
from baton.ops.protocol import Activation, Ops, Projection, Tensor, Weight

_MAX_TAPS = 16  # of the cpu backend's kernel


@dataclass(frozen=True)
class Convolution:
    weight: Weight  # [tap][channel]
    bias: Weight | None
    activation: Activation = "silu"

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int) -> Tensor:
        return ops.short_convolution(x, self.weight, layer, self.bias, self.activation)

    def take(self, channels: range) -> "Convolution":
        return replace(self, weight=self.weight.take(channels, axis=1), bias=self.bias and self.bias.take(channels))


@dataclass(frozen=True)
class GatedConvolution:
    state: RecurrentState
    inputs: tuple[Projection, ...]  # the gate before the convolution, the gate after it, and the values
    convolution: Convolution
    output: OutputProjection
    rotary: None = None

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        before, after, values = project(ops, x, *self.inputs)
        return ops.gate(self.convolution(ops, ops.gate(values, before, "identity"), layer), after, "identity")

    def part(self, shard: Shard) -> "GatedConvolution":
        heads = shard.heads(self.state.heads)
        channels = head_indices(heads, self.state.channels)
        inputs = tuple(slice_outputs(each, channels) for each in self.inputs)
        state = replace(self.state, heads=len(heads))
        return GatedConvolution(state, inputs, self.convolution.take(channels), self.output.part(shard))


def convolution(
    scope: WeightScope, state: RecurrentState, channels: Sequence[int], has_bias: bool = False
) -> Convolution:
    """`channels` are the checkpoint's, in the order of the state."""
    if state.taps > _MAX_TAPS:
        raise scope.config.unsupported("a convolution of the size", state.taps, f"one of at most {_MAX_TAPS}")
    weight = scope.weight("weight", len(channels), 1, state.taps, keeps_precision=True)
    bias = scope.weight("bias", len(channels)).take(channels) if has_bias else None
    return Convolution(weight.take(channels).reshape(-1, state.taps).transpose(1, 0), bias)


def channels_by_head(state: RecurrentState, stored_order: str) -> list[int]:
    """Each head's query, key and values, among a checkpoint's rows. Those hold all heads' q, k or v in turn."""
    widths = {"q": state.key_dim, "k": state.key_dim, "v": state.values_per_head * state.value_dim}
    ends = accumulate(state.heads * widths[kind] for kind in stored_order)
    starts = dict(zip(stored_order, [0, *ends], strict=False))
    return [
        starts[kind] + head * widths[kind] + i
        for head in range(state.heads)
        for kind in "qkv"
        for i in range(widths[kind])
    ]


def gated_convolution(layer: WeightScope) -> GatedConvolution:
    config, scope = layer.config, layer / "conv"
    hidden, has_bias = config.count("hidden_size"), config.flag("conv_bias", False)
    heads = config.divisor("num_attention_heads", "hidden_size")  # which only lets ranks divide the channels
    state = RecurrentState(heads, 1, key_dim=0, value_dim=hidden // heads, taps=config.count("conv_L_cache", least=2))
    return GatedConvolution(
        state,
        tuple(scope.fused_projections("in_proj", [hidden] * 3, hidden, has_bias)),
        replace(convolution(scope / "conv", state, range(hidden), has_bias), activation="identity"),
        OutputProjection(scope.projection("out_proj", hidden, hidden, has_bias)),
    )
