"""Per-layer embeddings (PLE): each token has a small vector for each layer, which that layer gates into its output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.layout.parallel import Shard
from baton.models.blocks.layer import ForwardContext
from baton.models.blocks.linear import OutputProjection, column_parallel, embed
from baton.models.blocks.norm import Norm, rms_norm
from baton.models.blocks.scope import WeightScope
from baton.ops.elementary import power
from baton.ops.protocol import Ops, Projection, Tensor, Weight


@dataclass(frozen=True)
class PerLayerEmbedding:
    table: Weight
    projection: Projection  # of the token's main embedding
    norm: Norm
    width: int  # of one layer's vector

    def __call__(self, ops: Ops[Tensor], embedded: Tensor, shard: Shard) -> Sequence[Tensor]:
        projected = column_parallel(ops, embedded, self.projection, shard)
        projected = self.norm(ops, ops.scale(projected, power(self.projection.weight.shape[1], -0.5)))
        total = ops.add(projected, embed(ops, self.table, power(self.width, 0.5), shard, takes_given=False))
        return ops.split(ops.scale(total, power(2, -0.5)), [self.width] * (self.projection.outputs // self.width))


@dataclass(frozen=True)
class PerLayerInput:
    index: int
    gate: Projection
    output: OutputProjection

    def __call__(self, ops: Ops[Tensor], x: Tensor, context: ForwardContext[Tensor]) -> Tensor:
        own = context.layer_inputs[self.index]
        own = ops.sampled_rows(own) if context.has_only_sample_rows else own
        return self.output.project(ops, ops.gate(own, ops.linear(x, self.gate), "gelu"), x)

    def part(self, shard: Shard) -> "PerLayerInput":
        return replace(self, output=self.output.part(shard))


def per_layer_embedding(model: WeightScope) -> PerLayerEmbedding:
    config = model.config
    width, vocab_size = config.count("hidden_size_per_layer_input"), config.count("vocab_size")
    total = config.count("num_hidden_layers") * width
    return PerLayerEmbedding(
        model.weight(
            "embed_tokens_per_layer.weight", config.count("vocab_size_per_layer_input", least=vocab_size), total
        ),
        model.projection("per_layer_model_projection", total, config.count("hidden_size")),
        rms_norm(model / "per_layer_projection_norm", width),
        width,
    )


def per_layer_input(layer: WeightScope, index: int) -> PerLayerInput:
    hidden, width = layer.config.count("hidden_size"), layer.config.count("hidden_size_per_layer_input")
    output = OutputProjection(
        layer.projection("per_layer_projection", hidden, width), rms_norm(layer / "post_per_layer_input_norm")
    )
    return PerLayerInput(index, layer.projection("per_layer_input_gate", width, hidden), output)
