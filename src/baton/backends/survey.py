"""Finds a model's weights by running it against ops that do nothing, so that no model has to list them."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from baton.backends.ops import Model, Ops, Weight


class _Survey:
    def __init__(self) -> None:
        self.weights: list[Weight] = []

    def split(self, x: None, widths: Sequence[int]) -> list[None]:
        return [None] * len(widths)

    def __getattr__(self, op: str) -> Callable[..., None]:
        return lambda *arguments, **options: self.weights.extend(_weights_in([*arguments, *options.values()]))


def weights_of(model: Model) -> list[Weight]:
    """In order of first use."""
    survey = _Survey()
    model.forward(cast(Ops[None], survey))
    return list(dict.fromkeys(survey.weights))


def _weights_in(value: object) -> Iterator[Weight]:
    if isinstance(value, Weight):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _weights_in(item)
