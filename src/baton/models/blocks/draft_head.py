"""A multi-token prediction (MTP) head, which SGLang calls NextN: one more layer, which drafts the model's next token.

Its input at a position is that token's embedding and the hidden state of the token before. So its KV depends on no
later token, and lies in the model's own pages, where it is cached and handed off with the rest. Position 0 has none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton.layout import HiddenState, LayerState
from baton.layout.parallel import Shard
from baton.models.blocks.attention import Attention
from baton.models.blocks.layer import ForwardContext, Layer, MixerSublayer
from baton.models.blocks.linear import column_parallel
from baton.models.blocks.mla import LatentAttention
from baton.models.blocks.norm import Norm, NormKind
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import WeightScope
from baton.ops.protocol import Ops, Projection, Tensor


@dataclass(frozen=True)
class DraftHead:
    """`first_layer` is the index of its hidden states among this rank's states. Its KV comes next."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Projection
    layer: Layer
    final_norm: Norm
    shard: Shard = Shard()

    @property
    def states(self) -> tuple[LayerState, ...]:
        return HiddenState(self.projection.outputs), self.attention.state

    @property
    def attention(self) -> Attention | LatentAttention:
        mixer = self.layer.mixer
        assert isinstance(mixer, Attention | LatentAttention)
        return mixer

    def store(
        self, ops: Ops[Tensor], embedded: Tensor, hidden: Tensor, first_layer: int, angles: Mapping[Rotary, Tensor]
    ) -> None:
        """Ends each step of the model. A single layer's KV needs neither its attention nor its feed-forward block."""
        ops.store_hidden_states(hidden, first_layer)
        sublayer = self.layer.sublayers[0]
        assert isinstance(sublayer, MixerSublayer)
        x = sublayer.norm(ops, self._input(ops, embedded, first_layer))
        self.attention.store(ops, x, first_layer + 1, angles)

    def draft(self, ops: Ops[Tensor], embedded: Tensor, first_layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        """Its own hidden states, for tokens that the model has yet to compute. They stand in for the model's."""
        context = ForwardContext(angles, (), None, state_index=first_layer)
        hidden = self.final_norm(ops, self.layer.forward(ops, self._input(ops, embedded, first_layer), context))
        ops.store_hidden_states(hidden, first_layer)
        return hidden

    def part(self, shard: Shard) -> "DraftHead":
        return replace(self, layer=self.layer.part(shard), shard=shard)

    def _input(self, ops: Ops[Tensor], embedded: Tensor, first_layer: int) -> Tensor:
        previous = self.hidden_norm(ops, ops.previous_hidden_states(first_layer))
        joined = ops.concatenate(self.embedding_norm(ops, embedded), previous)
        return column_parallel(ops, joined, self.projection, self.shard)


def draft_head(scope: WeightScope, layer: Layer, norm: NormKind) -> DraftHead:
    """By DeepSeek-V3's names. A checkpoint's copies of the embedding and the LM head are not read."""
    hidden = scope.config.count("hidden_size")
    projection = scope.projection("eh_proj", hidden, 2 * hidden)
    return DraftHead(norm(scope / "enorm"), norm(scope / "hnorm"), projection, layer, norm(scope / "shared_head.norm"))
