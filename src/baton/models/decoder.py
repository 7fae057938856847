"""The transformer that every family builds: embedding, layers, final norm and LM head. Encoders subclass it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from baton.layout import AttentionState, LayerState
from baton.layout.parallel import IndivisibleError, Shard
from baton.models.blocks.attention import SharedAttention
from baton.models.blocks.draft_head import DraftHead, draft_head
from baton.models.blocks.layer import ForwardContext, Layer, Mixer
from baton.models.blocks.linear import column_parallel, embed
from baton.models.blocks.norm import Norm, NormKind, rms_norm
from baton.models.blocks.per_layer_embedding import PerLayerEmbedding
from baton.models.blocks.rotary import Rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.tensor_names import TensorNames
from baton.models.vision.base import Vision
from baton.ops.protocol import Ops, Projection, Tensor, Weight
from baton.ops.vision import VisionModel

LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    stated_context_tokens: int
    embedding_scale: float = 1.0  # of the table's rows
    input_scale: float = 1.0  # of those, and of embeddings that a request supplies
    logit_scale: float = 1.0
    logit_cap: float | None = None  # soft-capping: cap * tanh(logit / cap)
    positions: Weight | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    names: TensorNames = field(default_factory=TensorNames, compare=False)
    shard: Shard = Shard()
    vision: Vision | None = None
    # A family can have a draft head, a checkpoint may have its weights, and a worker uses it only if it speculates.
    make_draft_head: Callable[[], DraftHead] | None = field(default=None, compare=False)
    draft_head: DraftHead | None = None

    def forward(self, ops: Ops[Tensor]) -> Tensor | None:
        angles = self._angles(ops)
        x = self._embed(ops) if self.shard.is_first_stage else ops.receive(self.hidden_size)
        needs_every_row = not self.shard.is_last_stage or self.needs_whole_prompts or self.draft_head
        context = ForwardContext(angles, (), None if needs_every_row else self._mixers[-1])
        needs_embedding = not self.shard.is_first_stage and (self.per_layer_embedding or self.draft_head)
        embedded = self._embed(ops) if needs_embedding else x
        if self.per_layer_embedding:
            context.layer_inputs = self.per_layer_embedding(ops, embedded, self.shard)
        for index, layer in enumerate(self.layers):
            x = layer.forward(ops, x, context)
            if index < self._deepstack_layers and self.shard.is_first_stage:
                x = ops.add(x, self._image_features(ops, 1 + index))
        if not self.shard.is_last_stage:
            ops.send(x)
            return None
        x = self.final_norm(ops, x)
        if self.draft_head:
            self.draft_head.store(ops, embedded, x, len(self._own_states), angles)
            x = ops.sampled_rows(x)
        return self._output(ops, x)

    def draft(self, ops: Ops[Tensor]) -> Tensor:
        """A step of the draft head, which shares the embedding and the LM head."""
        assert self.draft_head is not None
        x = self.draft_head.draft(ops, self._embed(ops), len(self._own_states), self._angles(ops))
        return self._output(ops, ops.sampled_rows(x))

    def part(self, shard: Shard) -> "Decoder":
        """One rank's shard under tensor, pipeline and expert parallelism. Raises `IndivisibleError`."""
        layers = tuple(self.layers[index].part(shard) for index in self.stage_layers(shard))
        head = self.draft_head.part(shard) if self.draft_head and shard.is_last_stage else None
        part = replace(self, layers=layers, stated_context_tokens=self.context_length, shard=shard, draft_head=head)
        sharing = [mixer for mixer in part._mixers if isinstance(mixer, SharedAttention)]
        if any(mixer.layers_back >= len(part.layer_states) for mixer in sharing):
            raise IndivisibleError("pipeline", "layers that share their KV")
        if shard.is_first_stage and len(layers) < self._deepstack_layers:
            raise IndivisibleError("pipeline", "layers that take image features")
        return part

    def stage_layers(self, shard: Shard) -> range:
        """Pipeline stages divide the layers that have a state. Each other layer stays with the one before it."""
        starts = [index for index, layer in enumerate(self.layers) if layer.state]
        own, starts = shard.layers(len(starts)), [0, *starts[1:], len(self.layers)]
        return range(starts[own.start], starts[own.stop])

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a prompt must be computed in one step, and so with no chunks and no cached prefix."""
        return False

    @property
    def vision_model(self) -> VisionModel | None:
        """The vision encoder belongs to the first pipeline stage, and runs only on its first tensor-parallel rank."""
        if self.vision is None or not self.shard.is_first_stage:
            return None
        stages = self.vision.stages
        return VisionModel(() if self.shard.index else stages, stages[-1].vocab_size)

    @property
    def has_experts(self) -> bool:
        return self.moe_sparsity > 0

    @property
    def moe_sparsity(self) -> int:
        """Experts divided by top-k: a step needs about this many tokens to give each expert one. 0 if dense."""
        return max((len(moe.experts) // moe.routing.top_k for layer in self.layers if (moe := layer.moe)), default=0)

    @property
    def experts_per_token(self) -> int:
        return max((moe.routing.top_k for layer in self.layers if (moe := layer.moe)), default=0)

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
        return self._own_states + (self.draft_head.states if self.draft_head else ())

    @cached_property
    def _own_states(self) -> tuple[LayerState, ...]:
        def simplest(state: LayerState) -> LayerState:
            if isinstance(state, AttentionState) and (state.window or 0) >= self.context_length:
                return replace(state, window=None)  # a window that covers the context is full attention
            return state

        return tuple(simplest(state) for layer in self.layers if (state := layer.state))

    def _angles(self, ops: Ops[Tensor]) -> dict[Rotary, Tensor]:
        return {each: ops.rotary_angles(each.frequencies, each.scale, each.axes) for each in self._rotaries}

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        x = embed(ops, self.embedding, self.embedding_scale, self.shard)
        if self.input_scale != 1:
            x = ops.scale(x, self.input_scale)
        return ops.add(x, ops.embed_positions(self.positions)) if self.positions else x

    def _image_features(self, ops: Ops[Tensor], level: int) -> Tensor:
        """The vision encoder's output for a token is its embedding, then a further level for each DeepStack layer."""
        features = ops.given_embeddings(level * self.hidden_size, self.hidden_size)
        return ops.all_reduce(features) if self.shard.sizes.tensor > 1 else features  # other ranks have zeros

    @property
    def _deepstack_layers(self) -> int:
        return self.vision.deepstack_layers if self.vision else 0

    def _output(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        ops.report_hidden_state(x)
        if (scale := self.logit_scale / (self.logit_cap or 1)) != 1:
            x = ops.scale(x, scale)  # which has far fewer columns than the logits
        logits = column_parallel(ops, x, Projection(self.head), self.shard)
        return ops.scale(ops.activate(logits, "tanh"), self.logit_cap) if self.logit_cap else logits

    @cached_property
    def _mixers(self) -> list[Mixer]:
        return [mixer for layer in self.layers if (mixer := layer.mixer)]

    @cached_property
    def _rotaries(self) -> list[Rotary]:
        mixers = [*self._mixers, self.draft_head.attention] if self.draft_head else self._mixers
        return list(dict.fromkeys(mixer.rotary for mixer in mixers if mixer.rotary))


def decoder(
    config: HFConfig,
    make_layer: Callable[[WeightScope, int], Layer],
    norm: NormKind = rms_norm,
    modules: Mapping[str, str] | None = None,
    final_norm: str = "norm",
    has_draft_layer: bool = False,
) -> Decoder:
    """`modules` has the family's names for those modules that Llama calls otherwise.

    With `has_draft_layer`, `make_layer` can also make the layer after the last, for a draft head.
    """
    config.refuse("final_logit_softcapping", "per_layer_config")
    config.unrecorded.choice("is_causal", True)
    scope = WeightScope(config, modules=modules or {}) / "model"
    embedding = (scope / "embed_tokens").weight("weight", config.count("vocab_size"), config.count("hidden_size"))
    count = config.count("num_hidden_layers")
    last = scope / "layers" / count
    return Decoder(
        embedding,
        tuple(make_layer(scope / "layers" / index, index) for index in range(count)),
        norm(scope / final_norm),
        output_head(config, embedding),
        config.count("max_position_embeddings"),
        make_draft_head=(lambda: draft_head(last, make_layer(last, count), norm)) if has_draft_layer else None,
    )


def text_config(config: HFConfig, is_tied_by_default: bool) -> HFConfig:
    """The text model's settings within a multimodal model's. The outer ones say whether its head is tied."""
    is_tied = config.flag("tie_word_embeddings", is_tied_by_default)
    return config.section("text_config").with_values(tie_word_embeddings=is_tied)


def output_head(config: HFConfig, embedding: Weight) -> Weight:
    return embedding if config.flag("tie_word_embeddings", False) else Weight(LM_HEAD, embedding.shape)
