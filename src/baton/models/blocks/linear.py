"""A block's input and output projections.

Tensor parallelism splits every matrix along its outputs (column-parallel), and gathers the activations between them.
The usual row-parallel output projection would add the ranks' partial sums, in an order that depends on their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.layout.parallel import Shard
from baton.models.blocks.norm import Norm
from baton.models.blocks.scope import slice_outputs
from baton.ops.protocol import Ops, Projection, Tensor


def project(ops: Ops[Tensor], x: Tensor, *projections: Projection) -> Sequence[Tensor]:
    """Each projection of x, from one fused GEMM."""
    return ops.split(ops.linear(x, *projections), [projection.outputs for projection in projections])


def gather_columns(ops: Ops[Tensor], x: Tensor, shard: Shard, width: int) -> Tensor:
    """All `width` columns, of which x is this rank's share."""
    return ops.gather_columns(x, shard.column_counts(width)) if shard.sizes.tensor > 1 else x


@dataclass(frozen=True)
class OutputProjection:
    """Projects a block's result and adds it to the residual stream."""

    projection: Projection
    norm: Norm | None = None
    shard: Shard = Shard()

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        return self.project(ops, self.gather(ops, x), residual)

    def gather(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return gather_columns(ops, x, self.shard, self.projection.weight.shape[1])

    def project(self, ops: Ops[Tensor], gathered: Tensor, residual: Tensor) -> Tensor:
        if self.shard.sizes.tensor == 1 and not self.norm:
            return ops.linear(gathered, self.projection, add=residual)
        own = slice_outputs(self.projection, self.shard.columns(self.projection.outputs))
        y = gather_columns(ops, ops.linear(gathered, own), self.shard, self.projection.outputs)
        return ops.add(residual, self.norm(ops, y) if self.norm else y)

    def part(self, shard: Shard) -> "OutputProjection":
        return replace(self, shard=shard)
