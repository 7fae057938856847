"""The vision part of Qwen3-VL and Qwen3.5: a ViT with 2-D RoPE that takes a whole image as one tile, then mergers.

A merger turns a square of patches into one token. The first merger gives the token's embedding. Each further one reads
an inner layer of the ViT, and gives what DeepStack adds to the output of one text layer.
"""

from dataclasses import dataclass, replace
from functools import reduce
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from baton.core.step import Tile
from baton.layout import AttentionState, LayerState
from baton.models.blocks.linear import OutputProjection
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.norm import LayerNorm, layer_norm
from baton.models.blocks.rotary import Rotary, read_rotary
from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.vision.tiling import (
    COLOURS,
    DynamicResolution,
    Normalization,
    read_dynamic_resolution,
    read_normalization,
    read_processor,
)
from baton.models.vision.transformer import VisionLayer, output_hidden_states, project_inputs
from baton.ops.protocol import Ops, Projection, Tensor, Weight
from baton.ops.vision import StageInput, VisionStage

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
_CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
# Fine-tunes are often saved without the processor's file. Its class's defaults are Qwen2-VL's, and not these.
_PUBLISHED_PROCESSOR = {"min_pixels": 2**16, "max_pixels": 2**24}
_HEIGHT_AXIS, _WIDTH_AXIS = 1, 2


@dataclass(frozen=True)
class QwenEncoder:
    """Each row is one patch. The patches of a token are consecutive."""

    max_rows: int
    patch_pixels: int  # along a side, as is `merged_patches`
    merged_patches: int
    frames: int  # a patch spans several frames of a video, and an image fills each
    normalization: Normalization
    patch_embedding: Projection
    positions: Weight  # [hidden][position], for a square grid that is stretched to the image's
    rotary: Rotary
    layers: tuple[VisionLayer, ...]
    deepstack_indices: tuple[int, ...]
    final_norm: LayerNorm

    @property
    def vocab_size(self) -> int:
        return self.patch_embedding.outputs * (1 + len(self.deepstack_indices))

    @property
    def layer_states(self) -> tuple[LayerState, ...]:
        return (self.layers[0].state,)

    def arrange(self, given: bytes, tile: Tile) -> StageInput:
        """A row holds its patch's pixels, then its share of each learned position."""
        merged, size = self.merged_patches, self.patch_pixels
        height, width = tile.token_count // tile.columns * merged, tile.columns * merged
        token_row, token_column, row, column = np.indices((height // merged, tile.columns, merged, merged))
        rows, columns = (token_row * merged + row).ravel(), (token_column * merged + column).ravel()
        image = self.normalization(np.frombuffer(given, np.uint8).reshape(height, size, width, size, COLOURS))
        patches = image[rows, :, columns].transpose(0, 3, 1, 2)[:, :, None].repeat(self.frames, axis=2)
        side = isqrt(self.positions.shape[1])
        shares = _interpolation(height, side)[rows, :, None] * _interpolation(width, side)[columns, None, :]
        values = np.hstack([patches.reshape(len(rows), -1), shares.reshape(len(rows), -1)])
        return StageInput(values, np.stack([np.zeros_like(rows), rows, columns], axis=1).ravel().tolist())

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        shares = ops.given_embeddings(self.patch_embedding.weight.shape[1], self.positions.shape[1])
        x = ops.linear(shares, Projection(self.positions), add=project_inputs(ops, self.patch_embedding))
        angles = ops.rotary_angles(self.rotary.frequencies, axes=self.rotary.axes)
        inner = []
        for index, layer in enumerate(self.layers):
            x = layer.forward(ops, x, angles)
            if index in self.deepstack_indices:
                inner.append(x)
        return output_hidden_states(ops, reduce(ops.concatenate, inner, self.final_norm(ops, x)))


@dataclass(frozen=True)
class Merger:
    norm: LayerNorm | None
    up: Projection
    down: Projection

    def __call__(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        x = ops.linear(self.norm(ops, x) if self.norm else x, self.up)
        return ops.linear(ops.activate(x, "gelu_erf"), self.down)


@dataclass(frozen=True)
class QwenMergers:
    """Each row is one token."""

    max_rows: int
    token_patches: int
    mergers: tuple[Merger, ...]
    layer_states: tuple[LayerState, ...] = ()

    @property
    def vocab_size(self) -> int:
        return sum(merger.down.outputs for merger in self.mergers)

    def arrange(self, given: bytes, tile: Tile) -> StageInput:
        values = np.frombuffer(given, np.float32).reshape(tile.token_count, self.token_patches, len(self.mergers), -1)
        return StageInput(values.transpose(0, 2, 1, 3).reshape(tile.token_count, -1))

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        width = self.mergers[0].up.weight.shape[1]
        merged = [merger(ops, ops.given_embeddings(index * width, width)) for index, merger in enumerate(self.mergers)]
        return output_hidden_states(ops, reduce(ops.concatenate, merged))


@dataclass(frozen=True)
class QwenVision:
    stages: tuple[VisionStage, ...]
    tiling: DynamicResolution
    image_token: int
    deepstack_layers: int
    placeholder: str = "<|image_pad|>"

    def spell(self, rows: int, columns: int) -> str:
        return self.placeholder * (rows * columns)

    def tile(self, start: int, rows: int, columns: int, pixels: bytes) -> Tile:
        return Tile(start, rows * columns, pixels, columns)


def qwen_vision(outer: HFConfig, text_hidden: int, image_token: int, has_deepstack: bool) -> QwenVision:
    config = outer.section("vision_config", "vision.").with_defaults(**_DEFAULTS).with_values(layer_norm_epsilon=1e-6)
    config.choice("in_channels", COLOURS)
    if config.count("out_hidden_size") != text_hidden:
        raise config.invalid("out_hidden_size", f"the text model's hidden size, {text_hidden}")
    processor = read_processor(outer.source.parent)
    processor = processor.with_defaults(**_CLIP_COLOURS if processor.values else _PUBLISHED_PROCESSOR)
    patch_pixels, merged = config.count("patch_size"), config.count("spatial_merge_size")
    tiling = read_dynamic_resolution(processor, patch_pixels, merged)
    max_tokens = tiling.max_tokens
    indexes = config.integers("deepstack_visual_indexes", (8, 16, 24)) if has_deepstack else ()
    if list(indexes) != sorted(set(indexes) & set(range(config.count("depth")))):
        raise config.invalid("deepstack_visual_indexes", "layers of the encoder, in ascending order")
    scope = WeightScope(config) / "model.visual"
    normalization = read_normalization(replace(processor, used=outer.used, label="image."))
    encoder = _encoder(scope, max_tokens * merged**2, tuple(indexes), normalization)
    width = config.count("hidden_size") * merged**2

    def merger(own: WeightScope, has_norm: bool) -> Merger:
        norm = layer_norm(WeightScope(config.unrecorded.with_values(hidden_size=width), own.prefix) / "norm")
        up, down = (own.projection(f"linear_fc{n}", size, width, True) for n, size in ((1, width), (2, text_hidden)))
        return Merger(norm if has_norm else None, up, down)

    # The first merger normalizes each patch alone, so the encoder applies that norm.
    inner = (merger(scope / "deepstack_merger_list" / index, has_norm=True) for index in range(len(indexes)))
    mergers = QwenMergers(max_tokens, merged**2, (merger(scope / "merger", has_norm=False), *inner))
    return QwenVision((encoder, mergers), tiling, outer.count("image_token_id", image_token, least=0), len(indexes))


def _encoder(scope: WeightScope, max_rows: int, indices: tuple[int, ...], normalization: Normalization) -> QwenEncoder:
    config = scope.config
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads, activation = config.divisor("num_heads", "hidden_size"), read_activation(config, "hidden_act", "gelu")
    size, frames = config.count("patch_size"), config.count("temporal_patch_size")
    if isqrt(positions := config.count("num_position_embeddings")) ** 2 != positions:
        raise config.invalid("num_position_embeddings", "a square number")

    def make_layer(layer: WeightScope) -> VisionLayer:
        up = layer.projection("mlp.linear_fc1", inner, hidden, True)
        down = layer.projection("mlp.linear_fc2", hidden, inner, True)
        return VisionLayer(
            AttentionState(heads, hidden // heads),
            layer_norm(layer / "norm1"),
            tuple(layer.fused_projections("attn.qkv", [hidden] * 3, hidden, True)),
            OutputProjection(layer.projection("attn.proj", hidden, hidden, True)),
            layer_norm(layer / "norm2"),
            MLP(None, up, OutputProjection(down), activation),
        )

    theta = config.section("rope_parameters", "vision.").positive("rope_theta", 10_000)
    each_axis = read_rotary(HFConfig({"rope_theta": theta}, config.source), hidden // heads // 2).frequencies
    patches = scope / "patch_embed.proj"
    kernel = patches.weight("weight", hidden, COLOURS, frames, size, size).reshape(hidden, -1)
    return QwenEncoder(
        max_rows,
        size,
        config.count("spatial_merge_size"),
        frames,
        normalization,
        Projection(kernel, patches.weight("bias", hidden)),
        scope.weight("pos_embed.weight", positions, hidden, keeps_precision=True).transpose(1, 0),
        Rotary(each_axis * 2, axes=tuple(axis for axis in (_HEIGHT_AXIS, _WIDTH_AXIS) for _ in each_axis)),
        tuple(make_layer(scope / "blocks" / index) for index in range(config.count("depth"))),
        indices,
        layer_norm(scope / "merger.norm"),
    )


def _interpolation(count: int, side: int) -> NDArray[np.float32]:
    """[count][side]: the weights that stretch `side` points linearly to `count`, with the ends aligned."""
    points = np.arange(count) * ((side - 1) / max(count - 1, 1))
    return np.asarray(np.maximum(1 - np.abs(points[:, None] - np.arange(side)), 0), np.float32)
