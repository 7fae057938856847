"""The KV cache's memory layout: what each layer stores for a sequence, and where that lies in the pool.

A **page** holds `page_size` tokens of every full-attention layer. Sliding-window and recurrent layers need only a
sequence's end, and share a **state page** instead. Both are ordered by layer and then by head, so a page moves between
equally sharded workers in one piece, and otherwise in a piece for each layer.

An int8 head starts with a header. That has float16 scales as [2][page_size], of each token's key (in MLA, its RoPE key)
and then of its value (its latent). Then it has [page_size][2][4] bytes: the dimensions of a key's four largest numbers,
and how many times 256 to add to their levels. Each whole block of 32 in a value has had a Hadamard transform.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

FloatDtype = Literal["float16", "bfloat16", "float32"]
KVDtype = Literal[FloatDtype, "int8"]
RecurrentDtype = Literal["float32", "bfloat16", "float16"]

VALUE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int8": 1}
KEY_OUTLIERS = 4
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class AttentionState:
    """The KV of an MHA or GQA layer.

    A head stores its keys as [head_dim][page_size], so that one vector load serves many tokens' scores, and then its
    values as [page_size][head_dim].
    """

    heads: int  # of keys and values
    head_dim: int
    window: int | None = None  # the sliding window in tokens, including the query's own


@dataclass(frozen=True)
class LatentState:
    """The compressed KV of an MLA layer.

    One head serves all queries, as [page_size][rank + rotary_dim]. A row is the key, and its first `rank` numbers are
    also the value.
    """

    rank: int
    rotary_dim: int
    heads: Literal[1] = 1


@dataclass(frozen=True)
class RecurrentState:
    """The state of a Gated DeltaNet, Mamba-2 or convolution layer, after the last token computed in the page.

    A head stores the convolution's latest inputs, oldest first, as [taps - 1][channels] in float32, and then its
    matrices as [values_per_head][key_dim][value_dim]. A head is what Mamba-2 calls a group. A layer that is only a
    convolution has a `key_dim` of 0, and so no matrices.
    """

    heads: int  # of queries and keys
    values_per_head: int
    key_dim: int
    value_dim: int
    taps: int  # the convolution's kernel size

    @property
    def channels(self) -> int:
        """A head's query, key and values, side by side."""
        return 2 * self.key_dim + self.values_per_head * self.value_dim

    @property
    def convolution_bytes(self) -> int:
        return (self.taps - 1) * self.channels * VALUE_BYTES["float32"]


@dataclass(frozen=True)
class HiddenState:
    """Each token's last hidden state, as [page_size][width]. It and the layers after it belong to a draft head."""

    width: int
    heads: Literal[1] = 1


LayerState = AttentionState | LatentState | RecurrentState | HiddenState


def reach_tokens(state: LayerState) -> int | None:
    """How many earlier tokens' pages a token reads in this layer. None for full attention."""
    if isinstance(state, AttentionState) and state.window is not None:
        return state.window - 1
    return 1 if isinstance(state, RecurrentState) else None


def uses_state_pages(state: LayerState) -> bool:
    return reach_tokens(state) is not None


@dataclass(frozen=True)
class PageLayout:
    layers: tuple[LayerState, ...]
    page_size: int
    dtype: KVDtype
    recurrent_dtype: RecurrentDtype = "float32"

    @cached_property
    def model_layers(self) -> int:
        """How many of the layers are not a draft head's."""
        return next((at for at, state in enumerate(self.layers) if isinstance(state, HiddenState)), len(self.layers))

    def first_key(self, layer: int) -> int:
        """The first position that a layer attends to. A draft head has no input at position 0."""
        return int(layer >= self.model_layers)

    def dtype_of(self, state: LayerState) -> KVDtype:
        if isinstance(state, RecurrentState):
            return self.recurrent_dtype
        return "float16" if isinstance(state, HiddenState) and self.dtype == "int8" else self.dtype

    def head_bytes(self, state: LayerState) -> int:
        match state:
            case HiddenState():
                return self.page_size * state.width * VALUE_BYTES[self.dtype_of(state)]
            case AttentionState():
                return self._kv_bytes(2 * state.head_dim)
            case LatentState():
                return self._kv_bytes(state.rank + state.rotary_dim)
            case RecurrentState():
                values = state.values_per_head * state.key_dim * state.value_dim
                return _round_up(state.convolution_bytes + values * VALUE_BYTES[self.recurrent_dtype], 4)

    def offset_bytes(self, layer: int) -> int:
        """Where a layer starts in its kind of page."""
        return self._size_bytes(self.layers[:layer], uses_state_pages(self.layers[layer]))

    @cached_property
    def page_bytes(self) -> int:
        return self._size_bytes(self.layers, is_state=False)

    @cached_property
    def draft_head_bytes(self) -> int:
        """A draft head's share of a page, which lies at its end."""
        return self._size_bytes(self.layers[self.model_layers :], is_state=False)

    @cached_property
    def state_bytes(self) -> int:
        return self._size_bytes(self.layers, is_state=True)

    @cached_property
    def page_stride_bytes(self) -> int:
        return _stride_bytes(self.page_bytes)

    @cached_property
    def state_stride_bytes(self) -> int:
        return _stride_bytes(self.state_bytes)

    @property
    def header_bytes(self) -> int:
        """Of one head in one page."""
        return self.page_size * (2 * VALUE_BYTES["float16"] + 2 * KEY_OUTLIERS) if self.dtype == "int8" else 0

    def _kv_bytes(self, token_values: int) -> int:
        size_bytes = token_values * self.page_size * VALUE_BYTES[self.dtype]
        return _round_up(self.header_bytes + size_bytes, 4) if self.header_bytes else size_bytes

    def _size_bytes(self, states: tuple[LayerState, ...], is_state: bool) -> int:
        return sum(state.heads * self.head_bytes(state) for state in states if uses_state_pages(state) == is_state)


@dataclass(frozen=True)
class PoolLayout:
    """All pages, and then all state pages. Each kind is numbered from 0."""

    pages: PageLayout
    page_count: int
    state_count: int = 0

    def start_bytes(self, page: int, is_state: bool) -> int:
        if is_state:
            return self.page_count * self.pages.page_stride_bytes + page * self.pages.state_stride_bytes
        return page * self.pages.page_stride_bytes

    def page_bytes(self, is_state: bool) -> int:
        return self.pages.state_bytes if is_state else self.pages.page_bytes

    @property
    def size_bytes(self) -> int:
        return self.start_bytes(self.state_count, is_state=True)


def _round_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes


def _stride_bytes(size_bytes: int) -> int:
    """Round up to an odd number of cache lines, or one head's data in all pages would share a few CPU cache sets."""
    return _round_up(size_bytes, _CACHE_LINE_BYTES) | _CACHE_LINE_BYTES
