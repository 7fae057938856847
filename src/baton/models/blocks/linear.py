"""Projections into a block, and back out of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.layout.parallel import Shard
from baton.models.blocks.norm import Norm
from baton.ops.protocol import Ops, Projection, Tensor


def project(ops: Ops[Tensor], x: Tensor, *projections: Projection) -> Sequence[Tensor]:
    """Each projection of x, from one product."""
    return ops.split(ops.linear(x, *projections), [projection.outputs for projection in projections])


@dataclass(frozen=True)
class OutputProjection:
    """Adds a block's result to the residual stream."""

    projection: Projection
    norm: Norm | None = None
    is_partial: bool = False  # other ranks have the rest of the block

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        add = None if self.norm else residual
        if self.is_partial:
            y = ops.all_reduce(ops.linear(x, self.projection), add)
        else:
            y = ops.linear(x, self.projection, add=add)
        return ops.add(residual, self.norm(ops, y)) if self.norm else y

    def part(self, shard: Shard, inputs: range) -> "OutputProjection":
        weight, bias = self.projection
        projection = Projection(weight.take(inputs, axis=1), None if shard.index else bias)
        return OutputProjection(projection, self.norm, is_partial=shard.sizes.tensor > 1)
