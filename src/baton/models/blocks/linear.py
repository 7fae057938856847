"""A block's input and output projections.

Tensor parallelism splits every matrix along its outputs (column-parallel), and gathers the activations between them.
The usual row-parallel output projection would add the ranks' partial sums, in an order that depends on their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from baton.layout.parallel import Shard
from baton.models.blocks.norm import Norm
from baton.models.blocks.scope import slice_outputs
from baton.ops.protocol import Ops, Projection, Tensor, Weight


def project(ops: Ops[Tensor], x: Tensor, *projections: Projection) -> Sequence[Tensor]:
    """Each projection of x, from one fused GEMM."""
    return ops.split(ops.linear(x, *projections), [projection.outputs for projection in projections])


def gather_columns(ops: Ops[Tensor], x: Tensor, shard: Shard, width: int) -> Tensor:
    """All `width` columns, of which x is this rank's share."""
    return ops.gather_columns(x, shard.column_counts(width)) if shard.sizes.tensor > 1 else x


def embed(ops: Ops[Tensor], table: Weight, scale: float, shard: Shard, takes_given: bool = True) -> Tensor:
    """Vocabulary-parallel embedding: a token's row is on one rank, and the others add zeros to it."""
    tokens = shard.columns(table.shape[0])
    x = ops.embed(table.take(tokens), scale, tokens.start, takes_given)
    return ops.all_reduce(x) if shard.sizes.tensor > 1 else x


def column_parallel(ops: Ops[Tensor], x: Tensor, projection: Projection, shard: Shard) -> Tensor:
    """The whole projection of x, of which each rank computes a share."""
    own = slice_outputs(projection, shard.columns(projection.outputs))
    return gather_columns(ops, ops.linear(x, own), shard, projection.outputs)


def columns_of(ops: Ops[Tensor], x: Tensor, width: int, *runs: range) -> list[Tensor]:
    """Some runs of the `width` columns of x, in ascending order."""
    bounds = [0, *(end for run in runs for end in (run.start, run.stop)), width]
    return list(ops.split(x, [end - start for start, end in pairwise(bounds)])[1::2])


@dataclass(frozen=True)
class OutputProjection:
    """Projects a block's result and adds it to the residual stream."""

    projection: Projection
    norm: Norm | None = None
    scale: float = 1.0  # multiplies the result before it is added
    shard: Shard = Shard()

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        return self.project(ops, self.gather(ops, x), residual)

    def gather(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return gather_columns(ops, x, self.shard, self.projection.weight.shape[1])

    def project(self, ops: Ops[Tensor], gathered: Tensor, residual: Tensor) -> Tensor:
        if self.shard.sizes.tensor == 1 and not self.norm and self.scale == 1:
            return ops.linear(gathered, self.projection, add=residual)
        y = column_parallel(ops, gathered, self.projection, self.shard)
        return ops.add(residual, self.norm(ops, y) if self.norm else y, self.scale)

    def part(self, shard: Shard) -> "OutputProjection":
        return replace(self, shard=shard)
