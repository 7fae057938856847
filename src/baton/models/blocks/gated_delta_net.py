"""Gated DeltaNet linear attention: a short causal convolution, then a recurrent state matrix for each head."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton.layout import RecurrentState
from baton.layout.parallel import Shard
from baton.models.blocks.convolution import Convolution, channels_by_head, convolution
from baton.models.blocks.linear import OutputProjection, project
from baton.models.blocks.mlp import read_activation
from baton.models.blocks.norm import RMSNorm, rms_norm
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import WeightScope, head_indices, head_rows, slice_outputs
from baton.ops.protocol import Ops, Projection, Tensor, Weight


@dataclass(frozen=True)
class GatedDeltaNet:
    state: RecurrentState
    channels: Projection  # queries, keys and values, grouped by head
    gate: Projection
    write: Projection  # beta, before its sigmoid
    step: Projection  # the time step dt, before its bias and softplus
    convolution: Convolution
    rate: Weight  # A_log
    step_bias: Weight
    norm: RMSNorm
    output: OutputProjection
    rotary: None = None

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        channels, gates = project(ops, x, self.channels, self.gate)
        write, step = project(ops, x, self.write, self.step)
        channels = self.convolution(ops, channels, layer)
        recalled = ops.gated_delta(channels, write, step, self.rate, self.step_bias, layer)
        return ops.gate(self.norm(ops, recalled), gates, "silu")

    def part(self, shard: Shard) -> "GatedDeltaNet":
        state, heads = self.state, shard.heads(self.state.heads)
        channels, value_heads = head_indices(heads, state.channels), head_indices(heads, state.values_per_head)
        return replace(
            self,
            state=replace(state, heads=len(heads)),
            channels=slice_outputs(self.channels, channels),
            gate=slice_outputs(self.gate, head_indices(value_heads, state.value_dim)),
            write=slice_outputs(self.write, value_heads),
            step=slice_outputs(self.step, value_heads),
            convolution=self.convolution.take(channels),
            rate=self.rate.take(value_heads),
            step_bias=self.step_bias.take(value_heads),
            output=self.output.part(shard),
        )


def gated_delta(layer: WeightScope, *, is_fused: bool) -> GatedDeltaNet:
    """A fused checkpoint has two input projections whose rows go head by head, and the others have four."""
    config, scope = layer.config, layer / "linear_attn"
    read_activation(config, "hidden_act", "silu")
    hidden, value_heads = config.count("hidden_size"), config.count("linear_num_value_heads")
    heads = config.divisor("linear_num_key_heads", "linear_num_value_heads")
    state = RecurrentState(
        heads,
        values_per_head=value_heads // heads,
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        taps=config.count("linear_conv_kernel_dim", least=2),
    )
    channels = channels_by_head(state, "qkv")
    if is_fused:
        gates_per_head = state.values_per_head * state.value_dim
        inputs = scope.projection("in_proj_qkvz", heads * (state.channels + gates_per_head), hidden)
        controls = scope.projection("in_proj_ba", 2 * value_heads, hidden, keeps_precision=True)
        projections = (
            head_rows(inputs, heads, range(state.channels)),
            head_rows(inputs, heads, range(state.channels, state.channels + gates_per_head)),
            head_rows(controls, heads, range(state.values_per_head)),
            head_rows(controls, heads, range(state.values_per_head, 2 * state.values_per_head)),
        )
    else:
        projections = (
            slice_outputs(scope.projection("in_proj_qkv", len(channels), hidden), channels),
            scope.projection("in_proj_z", value_heads * state.value_dim, hidden),
            scope.projection("in_proj_b", value_heads, hidden, keeps_precision=True),
            scope.projection("in_proj_a", value_heads, hidden, keeps_precision=True),
        )
    return GatedDeltaNet(
        state,
        *projections,
        convolution=convolution(scope / "conv1d", state, channels),
        rate=scope.weight("A_log", value_heads),
        step_bias=scope.weight("dt_bias", value_heads),
        norm=rms_norm(scope / "norm", state.value_dim),
        output=OutputProjection(scope.projection("out_proj", hidden, value_heads * state.value_dim)),
    )
