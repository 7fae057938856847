"""From an image tile to prompt embeddings: a SigLIP vision transformer, then a pixel-shuffle projector."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.layout import AttentionState, LayerState
from baton.models.blocks.linear import OutputProjection, project
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.norm import LayerNorm, layer_norm
from baton.models.blocks.scope import WeightScope
from baton.models.vision.tiling import COLOURS, Normalization, Tiling
from baton.ops.elementary import power
from baton.ops.protocol import Ops, Projection, Tensor, Weight

_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True)
class EncoderLayer:
    attention_norm: LayerNorm
    query_key_value: tuple[Projection, ...]
    output: OutputProjection
    mlp_norm: LayerNorm
    mlp: MLP


@dataclass(frozen=True)
class SiglipEncoder:
    """The SigLIP vision transformer. Each row is one patch."""

    tile_pixels: int  # a side's length, as is `patch_pixels`
    patch_pixels: int
    normalization: Normalization
    patch_embedding: Projection
    positions: Weight
    state: AttentionState
    layers: tuple[EncoderLayer, ...]
    final_norm: LayerNorm

    @property
    def side_patches(self) -> int:
        return self.tile_pixels // self.patch_pixels

    @property
    def rows(self) -> int:
        return self.side_patches**2

    @property
    def vocab_size(self) -> int:
        return self.patch_embedding.outputs

    @property
    def layer_states(self) -> tuple[LayerState, ...]:
        """No later step reads a layer's KV, so all layers reuse one layer's pages."""
        return (self.state,)

    def arrange(self, given: bytes) -> NDArray[np.floating[Any]]:
        count, size = self.side_patches, self.patch_pixels
        pixels = np.frombuffer(given, np.uint8).reshape(self.tile_pixels, self.tile_pixels, COLOURS)
        values = self.normalization(pixels[: count * size, : count * size])
        return values.reshape(count, size, count, size, COLOURS).transpose(0, 2, 4, 1, 3).reshape(self.rows, -1)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.add(_project_inputs(ops, self.patch_embedding), ops.embed_positions(self.positions))
        for layer in self.layers:
            q, k, v = project(ops, layer.attention_norm(ops, x), *layer.query_key_value)
            x = layer.output(ops, ops.bidirectional_attention(q, k, v, 0, power(self.state.head_dim, -0.5)), residual=x)
            x = layer.mlp(ops, layer.mlp_norm(ops, x), residual=x)
        return _output_hidden_states(ops, self.final_norm(ops, x))


@dataclass(frozen=True)
class VisionProjector:
    """Merges each square of patches (pixel shuffle) and projects it to one prompt token. Each row is one token."""

    side_tokens: int
    merged_patches: int  # along a side of that square
    projection: Projection
    layer_states: tuple[LayerState, ...] = ()

    @property
    def rows(self) -> int:
        return self.side_tokens**2

    @property
    def vocab_size(self) -> int:
        return self.projection.outputs

    def arrange(self, given: bytes) -> NDArray[np.floating[Any]]:
        count, size = self.side_tokens, self.merged_patches
        squares = np.frombuffer(given, np.float32).reshape(count, size, count, size, -1)
        return squares.transpose(0, 2, 1, 3, 4).reshape(self.rows, -1)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        return _output_hidden_states(ops, _project_inputs(ops, self.projection))


@dataclass(frozen=True)
class Vision:
    encoder: SiglipEncoder
    connector: VisionProjector
    tiling: Tiling
    image_token: int  # the placeholder token: one per image in the template, then one per embedding

    @property
    def tile_tokens(self) -> int:
        return self.connector.rows


def siglip(scope: WeightScope, normalization: Normalization) -> SiglipEncoder:
    config = scope.config.with_defaults(**_DEFAULTS).with_aliases(layer_norm_epsilon="layer_norm_eps")
    scope = WeightScope(config, scope.prefix)
    config.choice("num_channels", COLOURS)
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads, activation = (
        config.divisor("num_attention_heads", "hidden_size"),
        read_activation(config, "hidden_act", "gelu"),
    )
    patch_pixels = config.count("patch_size")
    tile_pixels = config.count("image_size", least=patch_pixels)

    def make_layer(layer: WeightScope) -> EncoderLayer:
        *inputs, output = (
            layer.projection(f"self_attn.{name}_proj", hidden, hidden, True) for name in ("q", "k", "v", "out")
        )
        up, down = layer.projection("mlp.fc1", inner, hidden, True), layer.projection("mlp.fc2", hidden, inner, True)
        norms = layer_norm(layer / "layer_norm1"), layer_norm(layer / "layer_norm2")
        return EncoderLayer(
            norms[0],
            tuple(inputs),
            OutputProjection(output),
            norms[1],
            MLP(None, up, OutputProjection(down), activation),
        )

    # A convolution whose stride equals its kernel size is a linear projection of each patch.
    patches = scope / "embeddings.patch_embedding"
    kernel = patches.weight("weight", hidden, COLOURS, patch_pixels, patch_pixels).reshape(hidden, -1)
    return SiglipEncoder(
        tile_pixels,
        patch_pixels,
        normalization,
        Projection(kernel, patches.weight("bias", hidden)),
        scope.weight("embeddings.position_embedding.weight", (tile_pixels // patch_pixels) ** 2, hidden),
        AttentionState(heads, hidden // heads),
        tuple(make_layer(scope / "encoder.layers" / index) for index in range(config.count("num_hidden_layers"))),
        layer_norm(scope / "post_layernorm"),
    )


def _project_inputs(ops: Ops[Tensor], projection: Projection) -> Tensor:
    """Projects the segment's input embeddings. They cover every row, so `embed` uses its table only for the width."""
    return ops.linear(ops.embed(projection.weight), projection)


def _output_hidden_states(ops: Ops[Tensor], x: Tensor) -> Tensor:
    """Outputs x as hidden states. The runner also samples from the returned tensor, and those tokens are ignored."""
    x = ops.sampled_rows(x)
    ops.report_hidden_state(x)
    return x
