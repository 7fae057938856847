"""The vision part of Idefics3: a SigLIP vision transformer over square tiles, then a pixel-shuffle projector."""

from dataclasses import dataclass

import numpy as np

from baton.core.step import Tile
from baton.layout import AttentionState, LayerState
from baton.models.blocks.linear import OutputProjection
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.norm import LayerNorm, layer_norm
from baton.models.blocks.scope import WeightScope
from baton.models.vision.tiling import COLOURS, Normalization, Tiling
from baton.models.vision.transformer import VisionLayer, output_hidden_states, project_inputs
from baton.ops.protocol import Ops, Projection, Tensor, Weight
from baton.ops.vision import StageInput

_PLACEHOLDER, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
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
class SiglipEncoder:
    """The SigLIP vision transformer. Each row is one patch."""

    tile_pixels: int  # a side's length, as is `patch_pixels`
    patch_pixels: int
    normalization: Normalization
    patch_embedding: Projection
    positions: Weight
    layers: tuple[VisionLayer, ...]
    final_norm: LayerNorm

    @property
    def side_patches(self) -> int:
        return self.tile_pixels // self.patch_pixels

    @property
    def max_rows(self) -> int:
        return self.side_patches**2

    @property
    def vocab_size(self) -> int:
        return self.patch_embedding.outputs

    @property
    def layer_states(self) -> tuple[LayerState, ...]:
        return (self.layers[0].state,)

    def arrange(self, given: bytes, tile: Tile) -> StageInput:
        count, size = self.side_patches, self.patch_pixels
        pixels = np.frombuffer(given, np.uint8).reshape(self.tile_pixels, self.tile_pixels, COLOURS)
        values = self.normalization(pixels[: count * size, : count * size])
        patches = values.reshape(count, size, count, size, COLOURS).transpose(0, 2, 4, 1, 3)
        return StageInput(patches.reshape(self.max_rows, -1))

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x = ops.add(project_inputs(ops, self.patch_embedding), ops.embed_positions(self.positions))
        for layer in self.layers:
            x = layer.forward(ops, x)
        return output_hidden_states(ops, self.final_norm(ops, x))


@dataclass(frozen=True)
class VisionProjector:
    """Merges each square of patches (pixel shuffle) and projects it to one prompt token. Each row is one token."""

    side_tokens: int
    merged_patches: int  # along a side of that square
    projection: Projection
    layer_states: tuple[LayerState, ...] = ()

    @property
    def max_rows(self) -> int:
        return self.side_tokens**2

    @property
    def vocab_size(self) -> int:
        return self.projection.outputs

    def arrange(self, given: bytes, tile: Tile) -> StageInput:
        count, size = self.side_tokens, self.merged_patches
        squares = np.frombuffer(given, np.float32).reshape(count, size, count, size, -1)
        return StageInput(squares.transpose(0, 2, 1, 3, 4).reshape(self.max_rows, -1))

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        return output_hidden_states(ops, project_inputs(ops, self.projection))


@dataclass(frozen=True)
class SiglipVision:
    stages: tuple[SiglipEncoder, VisionProjector]
    tiling: Tiling
    image_token: int
    placeholder: str = _PLACEHOLDER
    deepstack_layers: int = 0

    def spell(self, rows: int, columns: int) -> str:
        """A thumbnail tile comes last, or alone if the grid is 1x1."""
        tile = self.placeholder * self.stages[-1].max_rows
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if rows * columns > 1 else ""
        return f"{grid}{_BORDER}{_WHOLE}{tile}{_BORDER}"

    def tile(self, start: int, rows: int, columns: int, pixels: bytes) -> Tile:
        return Tile(start, self.stages[-1].max_rows, pixels)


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

    def make_layer(layer: WeightScope) -> VisionLayer:
        *inputs, output = (
            layer.projection(f"self_attn.{name}_proj", hidden, hidden, True) for name in ("q", "k", "v", "out")
        )
        up, down = layer.projection("mlp.fc1", inner, hidden, True), layer.projection("mlp.fc2", hidden, inner, True)
        norms = layer_norm(layer / "layer_norm1"), layer_norm(layer / "layer_norm2")
        return VisionLayer(
            AttentionState(heads, hidden // heads),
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
        tuple(make_layer(scope / "encoder.layers" / index) for index in range(config.count("num_hidden_layers"))),
        layer_norm(scope / "post_layernorm"),
    )
