"""Dense feed-forward blocks: gated (SwiGLU, GeGLU) or plain."""

from dataclasses import dataclass, replace

from baton.layout.parallel import Shard
from baton.models.blocks.linear import OutputProjection
from baton.models.blocks.norm import Norm
from baton.models.blocks.scope import WeightScope, slice_outputs
from baton.models.config import HFConfig
from baton.ops.protocol import Activation, Ops, Projection, Tensor

_ACTIVATION_NAMES = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
    "gelu_erf": ("gelu",),
    "relu2": ("relu2",),
}


@dataclass(frozen=True)
class MLP:
    gate: Projection | None
    up: Projection
    output: OutputProjection
    activation: Activation

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        return self.output(ops, self.inner(ops, x), residual)

    def inner(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        if self.gate is None:
            return ops.activate(ops.linear(x, self.up), self.activation)
        return ops.gated_linear(x, self.gate, self.up, self.activation)

    def part(self, shard: Shard) -> "MLP":
        inner = shard.columns(self.up.outputs)
        gate, up = self.gate and slice_outputs(self.gate, inner), slice_outputs(self.up, inner)
        return replace(self, gate=gate, up=up, output=self.output.part(shard))


def gated_mlp(
    layer: WeightScope,
    name: str = "mlp",
    *,
    inner: int | None = None,
    has_bias: bool = False,
    activation: Activation | None = None,
    output_norm: Norm | None = None,
    is_fused: bool = False,  # one gate_up_proj holds both
) -> MLP:
    config, scope = layer.config, layer / name
    hidden, inner = config.count("hidden_size"), inner or config.count("intermediate_size")
    if is_fused:
        gate, up = scope.fused_projections("gate_up_proj", [inner, inner], hidden, has_bias)
    else:
        gate, up = (scope.projection(name, inner, hidden, has_bias) for name in ("gate_proj", "up_proj"))
    return MLP(
        gate,
        up,
        output=OutputProjection(scope.projection("down_proj", hidden, inner, has_bias), output_norm),
        activation=activation or read_activation(config, "hidden_act", "silu"),
    )


def plain_mlp(scope: WeightScope, inner: int, activation: Activation, has_bias: bool = False) -> MLP:
    hidden = scope.config.count("hidden_size")
    up, down = (
        scope.projection("up_proj", inner, hidden, has_bias),
        scope.projection("down_proj", hidden, inner, has_bias),
    )
    return MLP(None, up, OutputProjection(down), activation)


def read_activation(config: HFConfig, name: str, activation: Activation) -> Activation:
    """Checks that the config names this activation, under any of its aliases, or names none."""
    config.unrecorded.choice(name, *_ACTIVATION_NAMES[activation])
    return activation
