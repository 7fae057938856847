"""Traces a model's forward pass to find its ops and weights, so that no model has to list them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from baton.ops.protocol import Model, Ops, Projection, Weight, draft_pass_of
from baton.ops.vision import vision_of


class OpCall(NamedTuple):
    op: str
    arguments: list[Any]  # None stands for each tensor

    @property
    def projections(self) -> tuple[Projection, ...]:
        """The projections that `linear` or `gated_linear` fuses into one GEMM. Empty for other ops."""
        return tuple(argument for argument in self.arguments if isinstance(argument, Projection))


class _TracingOps:
    def __init__(self) -> None:
        self.calls: list[OpCall] = []

    def split(self, x: None, widths: Sequence[int]) -> list[None]:
        return [None] * len(widths)

    def __getattr__(self, op: str) -> Callable[..., None]:
        return lambda *arguments, **options: self.calls.append(OpCall(op, [*arguments, *options.values()]))


def calls_of(model: Model) -> list[OpCall]:
    tracer = _TracingOps()
    model.forward(cast(Ops[None], tracer))
    if draft_pass := draft_pass_of(model):
        draft_pass(cast(Ops[None], tracer))
    return tracer.calls


def weights_of(model: Model) -> list[Weight]:
    """The model's weights in order of first use, then its vision encoder's."""
    parts = [model, *(vision.stages if (vision := vision_of(model)) else ())]
    return list(dict.fromkeys(weights_in([calls_of(part) for part in parts])))


def weights_in(value: object) -> Iterator[Weight]:
    if isinstance(value, Weight):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from weights_in(item)
