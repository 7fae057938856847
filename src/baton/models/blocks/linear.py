"""Projections into a block, and back out of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.backends.ops import Ops, Projection, Tensor
from baton.models.blocks.norm import Norm


def project(ops: Ops[Tensor], x: Tensor, *projections: Projection) -> Sequence[Tensor]:
    """Each projection of x, from one product."""
    return ops.split(ops.linear(x, *projections), [projection.outputs for projection in projections])


@dataclass(frozen=True)
class Output:
    """Adds a block's result to the residual stream."""

    projection: Projection
    norm: Norm | None = None

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        if self.norm is None:
            return ops.linear(x, self.projection, add=residual)
        return ops.add(residual, self.norm(ops, ops.linear(x, self.projection)))
