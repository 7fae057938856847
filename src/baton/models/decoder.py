"""The one forward pass: embed, run the layers, and read out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from baton.backends.ops import Ops, Projection, Tensor, Weight
from baton.layout import AttentionState, LayerState
from baton.models.blocks.attention import Attention
from baton.models.blocks.delta import GatedDelta
from baton.models.blocks.experts import Experts
from baton.models.blocks.latent_attention import LatentAttention
from baton.models.blocks.mlp import MLP
from baton.models.blocks.norm import Norm, NormKind, rms_norm
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import Scope
from baton.models.config import Config

Mixer = Attention | LatentAttention | GatedDelta  # carries information between tokens, and so has state
FeedForward = MLP | Experts


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    stated_context_tokens: int
    embedding_scale: float = 1.0
    positions: Weight | None = None

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        angles = {rotary: ops.rotary_angles(rotary.frequencies, rotary.scale) for rotary in self._rotaries}
        x = ops.embed(self.embedding, self.embedding_scale)
        if self.positions:
            x = ops.add(x, ops.embed_positions(self.positions))
        for index, layer in enumerate(self.layers):
            mixed = layer.mixer(ops, layer.mixer_norm(ops, x), index, angles)
            if layer is self.layers[-1]:
                # All state is stored by now, so other rows have nothing left to give.
                x, mixed = ops.readout_rows(x), ops.readout_rows(mixed)
            x = layer.mixer.output(ops, mixed, residual=x)
            x = layer.feed_forward(ops, layer.feed_forward_norm(ops, x), residual=x)
        x = self.final_norm(ops, x)
        ops.report_hidden_state(x)
        return ops.linear(x, Projection(self.head))

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @cached_property
    def context_length(self) -> int:
        return max([self.stated_context_tokens, *(rotary.context_tokens for rotary in self._rotaries)])

    @cached_property
    def layer_states(self) -> tuple[LayerState, ...]:
        def simplest(state: LayerState) -> LayerState:
            if isinstance(state, AttentionState) and (state.window or 0) >= self.context_length:
                return replace(state, window=None)  # it hides nothing
            return state

        return tuple(simplest(layer.mixer.state) for layer in self.layers)

    @cached_property
    def _rotaries(self) -> list[Rotary]:
        return list(dict.fromkeys(layer.mixer.rotary for layer in self.layers if layer.mixer.rotary))


def layer(scope: Scope, mixer: Mixer, feed_forward: FeedForward, norm: NormKind = rms_norm) -> Layer:
    """A layer whose norms have the usual names."""
    return Layer(norm(scope / "input_layernorm"), mixer, norm(scope / "post_attention_layernorm"), feed_forward)


def decoder(
    config: Config, make_layer: Callable[[Scope, int], Layer], norm: NormKind = rms_norm, embedding_scale: float = 1.0
) -> Decoder:
    """A model whose layers, embedding and last norm have the usual names."""
    config.refuse("final_logit_softcapping")
    scope = Scope(config) / "model"
    embedding = scope.weight("embed_tokens.weight", config.count("vocab_size"), config.count("hidden_size"))
    return Decoder(
        embedding,
        tuple(make_layer(scope / "layers" / index, index) for index in range(config.count("num_hidden_layers"))),
        norm(scope / "norm"),
        output_head(config, embedding),
        config.count("max_position_embeddings"),
        embedding_scale,
    )


def output_head(config: Config, embedding: Weight) -> Weight:
    return embedding if config.flag("tie_word_embeddings", False) else Weight("lm_head.weight", embedding.shape)
