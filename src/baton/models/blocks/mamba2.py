"""Mamba-2: a short causal convolution, a selective state space scan, and a gated RMSNorm over each group of heads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton.layout import RecurrentState
from baton.layout.parallel import Shard
from baton.models.blocks.convolution import Convolution, channels_by_head, convolution
from baton.models.blocks.linear import OutputProjection, column_parallel, columns_of
from baton.models.blocks.norm import RMSNorm, rms_norm
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import WeightScope, head_indices, slice_outputs
from baton.ops.protocol import Ops, Projection, Tensor, Weight

_NO_LIMITS = ([0, math.inf], [0, {"__float__": "Infinity"}], [0, None], None)  # as versions of transformers save it


@dataclass(frozen=True)
class Mamba2:
    """Some models have one group, which no ranks can divide. So ranks divide the input projection by its outputs, and
    those that share a group all scan it."""

    state: RecurrentState
    inputs: Projection  # the gate z, then each group's C, B and x, then the time step dt
    own_inputs: tuple[range, range, range]  # this rank's columns of those three
    convolution: Convolution
    rate: Weight  # A_log
    step_bias: Weight
    skip: Weight  # D
    norm: RMSNorm
    output: OutputProjection
    rotary: None = None

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        shard, own_gates = self.output.shard, self.own_inputs[0]
        inputs = column_parallel(ops, x, self.inputs, shard)
        gates, channels, step = columns_of(ops, inputs, self.inputs.outputs, *self.own_inputs)
        y = ops.selective_scan(
            self.convolution(ops, channels, layer), step, self.rate, self.step_bias, self.skip, layer
        )
        y = self.norm(ops, ops.gate(y, gates, "silu"))
        share = shard.columns(self.output.projection.weight.shape[1])
        return columns_of(ops, y, len(own_gates), range(share.start - own_gates.start, share.stop - own_gates.start))[0]

    def part(self, shard: Shard) -> "Mamba2":
        state, groups = self.state, shard.heads_of(self.state)
        heads, channels = head_indices(groups, state.values_per_head), head_indices(groups, state.channels)
        gates = head_indices(heads, state.value_dim)
        own = [
            whole[part.start : part.stop] for whole, part in zip(self.own_inputs, (gates, channels, heads), strict=True)
        ]
        return replace(
            self,
            state=replace(state, heads=len(groups)),
            own_inputs=(own[0], own[1], own[2]),
            convolution=self.convolution.take(channels),
            rate=self.rate.take(heads),
            step_bias=self.step_bias.take(heads),
            skip=self.skip.take(heads),
            norm=replace(self.norm, scale=self.norm.scale and self.norm.scale.take(gates)),
            output=self.output.part(shard),
        )


def mamba2(scope: WeightScope) -> Mamba2:
    config = scope.config
    if config.values.get("time_step_limit") not in _NO_LIMITS:
        raise config.unsupported("time_step_limit", config.values["time_step_limit"], "no limit on the time step")
    hidden, heads, groups = (
        config.count("hidden_size"),
        config.count("mamba_n_heads"),
        config.divisor("mamba_n_groups", "mamba_n_heads"),
    )
    state = RecurrentState(
        groups,
        values_per_head=heads // groups,
        key_dim=config.count("mamba_d_state"),
        value_dim=config.count("mamba_d_head"),
        taps=config.count("mamba_d_conv", least=2),
    )
    inner, channels, has_bias = (
        heads * state.value_dim,
        channels_by_head(state, "vkq"),
        config.flag("mamba_proj_bias", False),
    )
    gate_rows, channel_rows = range(inner), range(inner, inner + len(channels))
    step_rows = range(channel_rows.stop, channel_rows.stop + heads)
    inputs = scope.projection("in_proj", step_rows.stop, hidden, has_bias)
    return Mamba2(
        state,
        slice_outputs(inputs, [*gate_rows, *(inner + channel for channel in channels), *step_rows]),
        (gate_rows, channel_rows, step_rows),
        convolution(scope / "conv1d", state, channels, config.flag("mamba_conv_bias", True)),
        rate=scope.weight("A_log", heads),
        step_bias=scope.weight("dt_bias", heads),
        skip=scope.weight("D", heads),
        norm=replace(rms_norm(scope / "norm", inner), group=inner // groups),
        output=OutputProjection(scope.projection("out_proj", hidden, inner, has_bias)),
    )
