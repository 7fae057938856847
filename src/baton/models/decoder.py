"""The decoder-only transformer that every family builds: embedding, layers, final norm and LM head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from baton.layout import AttentionState, LayerState
from baton.layout.parallel import Shard
from baton.models.blocks.attention import Attention
from baton.models.blocks.gated_delta_net import GatedDeltaNet
from baton.models.blocks.linear import gather_columns
from baton.models.blocks.mla import LatentAttention
from baton.models.blocks.mlp import MLP
from baton.models.blocks.moe import MoE
from baton.models.blocks.norm import Norm, NormKind, rms_norm
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.vision.encoder import Vision
from baton.ops.protocol import Ops, Projection, Tensor, Weight
from baton.ops.vision import VisionModel

LM_HEAD = "lm_head.weight"

Mixer = Attention | LatentAttention | GatedDeltaNet  # the token mixer, which owns the layer's KV cache or state
FeedForward = MLP | MoE


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def part(self, shard: Shard) -> "Layer":
        return replace(self, mixer=self.mixer.part(shard), feed_forward=self.feed_forward.part(shard))


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    stated_context_tokens: int
    embedding_scale: float = 1.0
    positions: Weight | None = None
    shard: Shard = Shard()
    vision: Vision | None = None

    def forward(self, ops: Ops[Tensor]) -> Tensor | None:
        angles = {rotary: ops.rotary_angles(rotary.frequencies, rotary.scale) for rotary in self._rotaries}
        x = self._embed(ops) if self.shard.is_first_stage else ops.receive(self.hidden_size)
        for index, layer in enumerate(self.layers):
            mixed = layer.mixer.output.gather(ops, layer.mixer(ops, layer.mixer_norm(ops, x), index, angles))
            if layer is self.layers[-1] and self.shard.is_last_stage:
                # The last layer's KV is stored, so only the rows that are sampled need the rest of the pass.
                x, mixed = ops.sampled_rows(x), ops.sampled_rows(mixed)
            x = layer.mixer.output.project(ops, mixed, residual=x)
            x = layer.feed_forward(ops, layer.feed_forward_norm(ops, x), residual=x)
        if self.shard.is_last_stage:
            return self._logits(ops, x)
        ops.send(x)
        return None

    def part(self, shard: Shard) -> "Decoder":
        """One rank's shard under tensor, pipeline and expert parallelism. Raises `IndivisibleError`."""
        layers = tuple(self.layers[index].part(shard) for index in shard.layers(len(self.layers)))
        return replace(self, layers=layers, stated_context_tokens=self.context_length, shard=shard)

    @property
    def vision_model(self) -> VisionModel | None:
        """The vision encoder belongs to the first pipeline stage, and runs only on its first tensor-parallel rank."""
        if self.vision is None or not self.shard.is_first_stage:
            return None
        return VisionModel(() if self.shard.index else (self.vision.encoder, self.vision.connector), self.hidden_size)

    @property
    def has_experts(self) -> bool:
        return self.moe_sparsity > 0

    @property
    def moe_sparsity(self) -> int:
        """Experts divided by top-k: a step needs about this many tokens to give each expert one. 0 if dense."""
        blocks = [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoE)]
        return max((len(block.experts) // block.routing.top_k for block in blocks), default=0)

    @property
    def experts_per_token(self) -> int:
        blocks = [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoE)]
        return max((block.routing.top_k for block in blocks), default=0)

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
                return replace(state, window=None)  # a window that covers the context is full attention
            return state

        return tuple(simplest(layer.mixer.state) for layer in self.layers)

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        tokens = self.shard.columns(self.vocab_size)
        x = ops.embed(self.embedding.take(tokens), self.embedding_scale, tokens.start)
        if self.shard.sizes.tensor > 1:
            x = ops.all_reduce(x)
        return ops.add(x, ops.embed_positions(self.positions)) if self.positions else x

    def _logits(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        x = self.final_norm(ops, x)
        ops.report_hidden_state(x)
        logits = ops.linear(x, Projection(self.head.take(self.shard.columns(self.vocab_size))))
        return gather_columns(ops, logits, self.shard, self.vocab_size)

    @cached_property
    def _rotaries(self) -> list[Rotary]:
        return list(dict.fromkeys(layer.mixer.rotary for layer in self.layers if layer.mixer.rotary))


def layer(scope: WeightScope, mixer: Mixer, feed_forward: FeedForward, norm: NormKind = rms_norm) -> Layer:
    """A pre-norm layer whose norms have Llama's weight names."""
    return Layer(norm(scope / "input_layernorm"), mixer, norm(scope / "post_attention_layernorm"), feed_forward)


def decoder(
    config: HFConfig,
    make_layer: Callable[[WeightScope, int], Layer],
    norm: NormKind = rms_norm,
    embedding_scale: float = 1.0,
) -> Decoder:
    """A model whose layers, embedding and final norm have Llama's weight names."""
    config.refuse("final_logit_softcapping", "per_layer_config")
    scope = WeightScope(config) / "model"
    embedding = scope.weight("embed_tokens.weight", config.count("vocab_size"), config.count("hidden_size"))
    return Decoder(
        embedding,
        tuple(make_layer(scope / "layers" / index, index) for index in range(config.count("num_hidden_layers"))),
        norm(scope / "norm"),
        output_head(config, embedding),
        config.count("max_position_embeddings"),
        embedding_scale,
    )


def output_head(config: HFConfig, embedding: Weight) -> Weight:
    return embedding if config.flag("tie_word_embeddings", False) else Weight(LM_HEAD, embedding.shape)
