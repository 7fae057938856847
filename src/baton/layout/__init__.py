"""What each layer keeps for a token, and where that lies in a page."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

KVDtype = Literal["float16", "float32"]

_VALUE_BYTES: dict[KVDtype, int] = {"float16": 2, "float32": 4}
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class AttentionState:
    """One layer's keys and values. Heads are the axis along which ranks may share it out."""

    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class PageLayout:
    """A page holds `page_size` tokens for every layer, so that it moves between workers in one piece.

    Inside, it is ordered by layer and then by head. A head is its keys as [head_dim][page_size], which lets
    one vector load serve many tokens' scores, followed by its values as [page_size][head_dim].
    """

    layers: tuple[AttentionState, ...]
    page_size: int
    dtype: KVDtype

    def head_bytes(self, layer: AttentionState) -> int:
        return 2 * layer.head_dim * self.page_size * _VALUE_BYTES[self.dtype]

    @cached_property
    def layer_offsets_bytes(self) -> tuple[int, ...]:
        """Where each layer starts in a page, and last, where the page ends."""
        return (0, *accumulate(layer.kv_heads * self.head_bytes(layer) for layer in self.layers))

    @property
    def page_bytes(self) -> int:
        return self.layer_offsets_bytes[-1]

    @cached_property
    def page_stride_bytes(self) -> int:
        """An odd number of cache lines, or one head's pieces of all pages would share a few cache sets."""
        return (-(-self.page_bytes // _CACHE_LINE_BYTES) | 1) * _CACHE_LINE_BYTES
