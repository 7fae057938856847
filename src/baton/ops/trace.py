"""Finds a model's weights by running it against ops that do nothing, so that no model has to list them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from baton.ops.protocol import Model, Ops, Projection, Weight
from baton.ops.vision import vision_of


class OpCall(NamedTuple):
    op: str
    arguments: list[Any]  # None stands for each tensor

    @property
    def projections(self) -> tuple[Projection, ...]:
        """Those of `linear` or `gated_linear`, which make one product. No other op has any."""
        return tuple(argument for argument in self.arguments if isinstance(argument, Projection))


class _TracingOps:
    def __init__(self) -> None:
        self.calls: list[OpCall] = []

    def split(self, x: None, widths: Sequence[int]) -> list[None]:
        return [None] * len(widths)

    def __getattr__(self, op: str) -> Callable[..., None]:
        return lambda *arguments, **options: self.calls.append(OpCall(op, [*arguments, *options.values()]))


def calls_of(model: Model) -> list[OpCall]:
    survey = _TracingOps()
    model.forward(cast(Ops[None], survey))
    return survey.calls


def weights_of(model: Model) -> list[Weight]:
    """In order of first use, and then those of its vision encoder."""
    parts = [model, *(vision.stages if (vision := vision_of(model)) else ())]
    return list(dict.fromkeys(weights_in([calls_of(part) for part in parts])))


def weights_in(value: object) -> Iterator[Weight]:
    if isinstance(value, Weight):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from weights_in(item)
