"""Reads a checkpoint's tensors for a backend, and hashes and validates each on the way."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from baton.checkpoint.finite import check_magnitude, largest_magnitude
from baton.checkpoint.tensors import DenseTensor, Selection, Tensor
from baton.errors import SetupError
from baton.models.config import RESTORE
from baton.ops.formats import Format, QuantizedRows
from baton.ops.weights import LARGEST_BFLOAT16, Weight

_SAMPLED_TENSORS, _SAMPLE_BYTES = 512, 4096


class TensorReader:
    """Refuses any tensor with a magnitude above `limit`."""

    def __init__(self, tensors: Mapping[str, Tensor], limit: float = LARGEST_BFLOAT16) -> None:
        self._tensors = tensors
        self._limit = limit
        self.digests: dict[str, str] = {}

    def read(self, weight: Weight) -> NDArray[Any]:
        self.note(weight)
        return weight.arrange(self._checked_values(self._tensors[weight.name]))

    def format_of(self, weight: Weight) -> Format | None:
        selection = self._select(weight)
        return selection.tensor.format if selection else None

    def read_quantized(self, weight: Weight) -> Iterator[QuantizedRows]:
        self.note(weight)
        selection = self._select(weight)
        assert selection is not None
        return selection.tensor.unpack(selection.rows)

    def input_order(self, weight: Weight) -> NDArray[np.intp]:
        selection = self._select(weight)
        assert selection is not None
        return selection.tensor.input_order()

    def note(self, weight: Weight) -> None:
        if weight.name in self.digests:
            return
        tensor, lines, magnitudes = self._tensors[weight.name], [], {}
        for key, part in tensor.parts.items():
            description, magnitudes[key] = part.scan()
            check_magnitude(part.name, magnitudes[key], self._limit if isinstance(tensor, DenseTensor) else math.inf)
            lines.append(f"{weight.name}{key} {description}")
        if tensor.bound(magnitudes) > self._limit:  # the largest code may not have the largest scale
            self._checked_values(tensor)
        self.digests[weight.name] = "\n".join(lines)

    def digest(self) -> str:
        return weights_id(self.digests)

    def _select(self, weight: Weight) -> Selection | None:
        tensor = self._tensors[weight.name]
        if isinstance(tensor, DenseTensor) or weight.keeps_precision or (outputs := weight.stored_outputs()) is None:
            return None
        return tensor.select(outputs, weight.is_transposed)

    def _checked_values(self, tensor: Tensor) -> NDArray[Any]:
        values = tensor.values()
        if tensor.parts and not isinstance(tensor, DenseTensor):
            check_magnitude(next(iter(tensor.parts.values())).name, largest_magnitude(values), self._limit)
        return values


def weights_id(digests: Mapping[str, str]) -> str:
    return xxh3_128("\n".join(sorted(digests.values())).encode()).hexdigest()


def sampled_id(tensors: Mapping[str, Tensor]) -> str:
    """A cheap fingerprint from the first bytes of some tensors, which tells apart checkpoints of one shape."""
    hasher, names = xxh3_128(), sorted(tensors)
    for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
        for part in tensors[name].parts.values():
            try:
                with part.path.open("rb") as file:
                    file.seek(part.offset_bytes)
                    hasher.update(file.read(min(part.size_bytes, _SAMPLE_BYTES)))
            except OSError as error:
                raise SetupError(f"Cannot read {part.path}: {error.strerror}. {RESTORE}") from error
    return hasher.hexdigest()
