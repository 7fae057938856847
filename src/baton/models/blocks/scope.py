"""Builds weights' checkpoint names, and slices fused or sharded projections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from baton.models.config import HFConfig
from baton.ops.protocol import Projection, Weight


@dataclass(frozen=True)
class WeightScope:
    """The model's config and a weight name prefix. `scope / "self_attn"` extends the prefix, as with a path.

    Blocks ask for modules by Llama's names. `modules` has a family's own name for each that differs.
    """

    config: HFConfig
    prefix: str = ""
    modules: Mapping[str, str] = field(default_factory=dict)

    def __truediv__(self, name: str | int) -> "WeightScope":
        own = self.modules.get(str(name), str(name))
        return replace(self, prefix=f"{self.prefix}{own}.") if own else self

    def weight(self, name: str, *shape: int, keeps_precision: bool = False) -> Weight:
        return Weight(self.prefix + name, shape, keeps_precision)

    def projection(
        self, name: str, outputs: int, inputs: int, has_bias: bool = False, *, keeps_precision: bool = False
    ) -> Projection:
        weight = (self / name).weight("weight", outputs, inputs, keeps_precision=keeps_precision)
        return Projection(weight, (self / name).weight("bias", outputs) if has_bias else None)

    def transposed_projection(self, name: str, outputs: int, inputs: int) -> Projection:
        """One with a bias, whose matrix is stored as [inputs][outputs]."""
        return Projection(
            (self / name).weight("weight", inputs, outputs).transpose(1, 0), (self / name).weight("bias", outputs)
        )

    def fused_projections(
        self, name: str, outputs: Sequence[int], inputs: int, has_bias: bool = False
    ) -> list[Projection]:
        """Projections that the checkpoint keeps as consecutive rows of one matrix."""
        fused = self.projection(name, sum(outputs), inputs, has_bias)
        return [slice_outputs(fused, range(*rows)) for rows in pairwise(accumulate(outputs, initial=0))]


def head_rows(projection: Projection, heads: int, rows: Sequence[int]) -> Projection:
    """Keeps only the outputs `rows` of each head, which splits a fused projection."""

    def pick(weight: Weight) -> Weight:
        inputs = weight.shape[1:]
        return weight.reshape(heads, -1, *inputs).take(rows, axis=1).reshape(-1, *inputs)

    return Projection(pick(projection.weight), projection.bias and pick(projection.bias))


def head_indices(heads: range, width: int) -> range:
    """The row or column indices that these heads cover, at `width` per head."""
    return range(heads.start * width, heads.stop * width)


def slice_outputs(projection: Projection, rows: Sequence[int]) -> Projection:
    return Projection(projection.weight.take(rows), projection.bias and projection.bias.take(rows))
