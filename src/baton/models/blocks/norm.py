"""RMSNorm and LayerNorm. A norm's width defaults to the hidden size."""

from dataclasses import dataclass
from typing import Protocol

from baton.models.blocks.scope import WeightScope
from baton.ops.protocol import Ops, Tensor, Weight


@dataclass(frozen=True)
class RMSNorm:
    scale: Weight | None
    epsilon: float
    group: int | None = None  # the columns that are normalized together, if not as many as the scale has

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.scale, self.epsilon, self.group)


@dataclass(frozen=True)
class LayerNorm:
    scale: Weight
    bias: Weight | None
    epsilon: float

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.scale, self.bias, self.epsilon)


@dataclass(frozen=True)
class NoNorm:
    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return x


Norm = RMSNorm | LayerNorm | NoNorm


class NormKind(Protocol):
    def __call__(self, scope: WeightScope, width: int | None = None) -> Norm: ...


def rms_norm(scope: WeightScope, width: int | None = None) -> RMSNorm:
    scale = scope.weight("weight", width or scope.config.count("hidden_size"))
    return RMSNorm(scale, scope.config.positive("rms_norm_eps", 1e-6))


def zero_centred_rms_norm(scope: WeightScope, width: int | None = None) -> RMSNorm:
    """RMSNorm that multiplies by (1 + weight), as in Gemma."""
    norm = rms_norm(scope, width)
    return RMSNorm(norm.scale and norm.scale.plus(1), norm.epsilon)


def layer_norm(scope: WeightScope, width: int | None = None, has_bias: bool = True) -> LayerNorm:
    width = width or scope.config.count("hidden_size")
    epsilon = scope.config.positive("layer_norm_epsilon", 1e-5)
    return LayerNorm(scope.weight("weight", width), scope.weight("bias", width) if has_bias else None, epsilon)
