"""A decoder layer: a few sublayers, each of which takes the residual stream and returns it changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, Self

from baton.layout import LayerState
from baton.layout.parallel import Shard
from baton.models.blocks.linear import OutputProjection
from baton.models.blocks.mlp import MLP
from baton.models.blocks.moe import MoE
from baton.models.blocks.norm import Norm, NormKind, rms_norm
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import WeightScope
from baton.ops.protocol import Ops, Tensor, Weight

FeedForward = MLP | MoE


class Mixer(Protocol):
    """A token mixer, such as attention. It returns this rank's share of the input of its output projection."""

    @property
    def state(self) -> LayerState | None:
        """The KV cache or recurrent state that it keeps for a sequence."""

    @property
    def rotary(self) -> Rotary | None: ...

    @property
    def output(self) -> OutputProjection: ...

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor: ...

    def part(self, shard: Shard) -> "Mixer": ...


@dataclass
class ForwardContext(Generic[Tensor]):
    """What the sublayers of one forward pass share."""

    angles: Mapping[Rotary, Tensor]
    layer_inputs: Sequence[Tensor]  # per-layer embeddings, if the model has them
    last_mixer: Mixer | None  # after which only sample rows go on; None if later ops need every row
    state_index: int = -1  # of the latest mixer that has a state, among this rank's
    has_only_sample_rows: bool = False


class Sublayer(Protocol):
    def __call__(self, ops: Ops[Tensor], x: Tensor, context: ForwardContext[Tensor]) -> Tensor: ...

    def part(self, shard: Shard) -> Self: ...


@dataclass(frozen=True)
class MixerSublayer:
    norm: Norm
    mixer: Mixer

    def __call__(self, ops: Ops[Tensor], x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        context.state_index += self.mixer.state is not None
        mixed = self.mixer.output.gather(ops, self.mixer(ops, self.norm(ops, x), context.state_index, context.angles))
        if self.mixer is context.last_mixer:  # no later op mixes tokens, so only the rows that are sampled go on
            x, mixed = ops.sampled_rows(x), ops.sampled_rows(mixed)
            context.has_only_sample_rows = True
        return self.mixer.output.project(ops, mixed, residual=x)

    def part(self, shard: Shard) -> "MixerSublayer":
        return replace(self, mixer=self.mixer.part(shard))


@dataclass(frozen=True)
class FeedForwardSublayer:
    norm: Norm
    feed_forward: FeedForward

    def __call__(self, ops: Ops[Tensor], x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        return self.feed_forward(ops, self.norm(ops, x), residual=x)

    def part(self, shard: Shard) -> Self:
        return replace(self, feed_forward=self.feed_forward.part(shard))


@dataclass(frozen=True)
class NormSublayer:
    """Normalizes the residual stream itself, as a post-norm layer does after each block."""

    norm: Norm

    def __call__(self, ops: Ops[Tensor], x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        return self.norm(ops, x)

    def part(self, shard: Shard) -> "NormSublayer":
        return self


@dataclass(frozen=True)
class Layer:
    sublayers: tuple[Sublayer, ...]
    scale: Weight | None = None  # one number, which multiplies the layer's output

    def forward(self, ops: Ops[Tensor], x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        for sublayer in self.sublayers:
            x = sublayer(ops, x, context)
        return ops.scale(x, self.scale) if self.scale else x

    def part(self, shard: Shard) -> "Layer":
        return replace(self, sublayers=tuple(sublayer.part(shard) for sublayer in self.sublayers))

    @property
    def mixer(self) -> Mixer | None:
        return next((each.mixer for each in self.sublayers if isinstance(each, MixerSublayer)), None)

    @property
    def state(self) -> LayerState | None:
        return self.mixer.state if self.mixer else None

    @property
    def moe(self) -> MoE | None:
        blocks = (each.feed_forward for each in self.sublayers if isinstance(each, FeedForwardSublayer))
        return next((block for block in blocks if isinstance(block, MoE)), None)


def layer(scope: WeightScope, mixer: Mixer, feed_forward: FeedForward, norm: NormKind = rms_norm) -> Layer:
    """The usual pre-norm layer."""
    mixer_norm, feed_forward_norm = norm(scope / "input_layernorm"), norm(scope / "post_attention_layernorm")
    return Layer((MixerSublayer(mixer_norm, mixer), FeedForwardSublayer(feed_forward_norm, feed_forward)))
