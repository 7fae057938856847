"""A block's input projections (column-parallel) and its output projection (row-parallel)."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.layout.parallel import Shard
from baton.models.blocks.norm import Norm
from baton.ops.protocol import Ops, Projection, Tensor


def project(ops: Ops[Tensor], x: Tensor, *projections: Projection) -> Sequence[Tensor]:
    """Each projection of x, from one fused GEMM."""
    return ops.split(ops.linear(x, *projections), [projection.outputs for projection in projections])


@dataclass(frozen=True)
class OutputProjection:
    """Projects a block's result and adds it to the residual stream."""

    projection: Projection
    norm: Norm | None = None
    is_partial: bool = False  # tensor parallelism: each rank has a partial sum, so an all-reduce follows

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        add = None if self.norm else residual
        if self.is_partial:
            y = ops.all_reduce(ops.linear(x, self.projection), add)
        else:
            y = ops.linear(x, self.projection, add=add)
        return ops.add(residual, self.norm(ops, y)) if self.norm else y

    def part(self, shard: Shard, inputs: range) -> "OutputProjection":
        """Splits along the inputs. Only the first rank keeps the bias, so the all-reduce adds it once."""
        weight, bias = self.projection
        projection = Projection(weight.take(inputs, axis=1), None if shard.index else bias)
        return OutputProjection(projection, self.norm, is_partial=shard.sizes.tensor > 1)
