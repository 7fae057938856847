"""Validated access to the keys of a GGUF file that describe its model."""

from typing import Any

from baton.checkpoint.gguf.header import Header
from baton.checkpoint.stored import PLAIN_DTYPES
from baton.errors import SetupError


class ModelKeys:
    """The keys under the architecture's name, and the tensors."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.keys, self.tensors, self._prefix = header.metadata.unrecorded, header.tensors, f"{architecture}."
        self._longest_axis = max((max(tensor.shape) for tensor in header.tensors.values()), default=0)

    def get(self, key: str) -> Any:
        return self.keys.values.get(self._prefix + key)

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int | None = None) -> int:
        """At most the longest axis of any tensor, by default, since a huge size would make the model slow to build."""
        most = self._longest_axis if most is None else most
        if (size := self.keys.count(self._prefix + key, default, least=least)) > most:
            raise self.keys.invalid(self._prefix + key, f"at most {most}, to fit the file's tensors")
        return size

    def count(self, key: str, default: int | None = None) -> int:
        return self.keys.count(self._prefix + key, default, least=0)

    def positive(self, key: str, default: float | None = None) -> float:
        return self.keys.positive(self._prefix + key, default)

    def choice(self, key: str, *supported: Any) -> Any:
        return self.keys.choice(self._prefix + key, *supported)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def by_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """A key may have one number for all layers, or a list. Flags count as 0 and 1."""
        if not isinstance(values := self.get(key), list):
            return [self.count(key, default)] * layers
        if len(values) < layers or not all(isinstance(value, int) and value >= 0 for value in values):
            raise self.keys.invalid(self._prefix + key, f"a list of {layers} integers")
        return list(map(int, values[:layers]))

    def shared_size(self, key: str, layers: int, default: int | None = None) -> int:
        """Of the first layer that has such a part. Another layer's tensors would not fit it if they differed."""
        size = next(filter(None, self.by_layer(key, layers, default)), 1)
        if size > self._longest_axis:
            raise self.keys.invalid(self._prefix + key, f"at most {self._longest_axis}, to fit the file's tensors")
        return size

    def has_in_layer(self, index: int, name: str) -> bool:
        return f"blk.{index}.{name}" in self.tensors

    def rope_divisors(self, name: str, count: int) -> list[float]:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.dtype not in PLAIN_DTYPES or tensor.shape != (count,):
            raise SetupError(f"In {self.keys.source}, {name} does not fit the other rotary settings.")
        divisors: list[float] = tensor.map().astype(float).tolist()
        return divisors
