"""Builds weights' checkpoint names, and slices fused or sharded projections."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.models.config import HFConfig
from baton.ops.protocol import Projection, Weight


@dataclass(frozen=True)
class WeightScope:
    """The model's config and a weight name prefix. `scope / "self_attn"` extends the prefix, as with a path."""

    config: HFConfig
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "WeightScope":
        return WeightScope(self.config, f"{self.prefix}{name}.")

    def weight(self, name: str, *shape: int, keeps_precision: bool = False) -> Weight:
        return Weight(self.prefix + name, shape, keeps_precision)

    def projection(
        self, name: str, outputs: int, inputs: int, has_bias: bool = False, *, keeps_precision: bool = False
    ) -> Projection:
        weight = self.weight(f"{name}.weight", outputs, inputs, keeps_precision=keeps_precision)
        return Projection(weight, self.weight(f"{name}.bias", outputs) if has_bias else None)


def head_rows(projection: Projection, heads: int, rows: Sequence[int]) -> Projection:
    """Keeps only the outputs `rows` of each head, which splits a fused projection."""

    def pick(weight: Weight) -> Weight:
        inputs = weight.shape[1:]
        return weight.reshape(heads, -1, *inputs).take(rows, axis=1).reshape(-1, *inputs)

    return Projection(pick(projection.weight), projection.bias and pick(projection.bias))


def head_indices(heads: range, width: int) -> range:
    """The row or column indices that these heads cover, at `width` per head."""
    return range(heads.start * width, heads.stop * width)


def slice_outputs(projection: Projection, rows: range) -> Projection:
    return Projection(projection.weight.take(rows), projection.bias and projection.bias.take(rows))
