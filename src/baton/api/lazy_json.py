"""JSON whose long lists are made and encoded a batch at a time.

A reply may have millions of values. As objects they would take many times the reply's size, and one call to encode
them would hold the GIL for seconds.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from baton.http.dialects import Dialect

_BATCH_VALUES = 2048
_REPEATED_PIECE_BYTES = 2**18
_GAP = b"\0"  # marks the place of a lazy list's items; JSON has this byte nowhere else
_EMPTY_LIST = msgspec.Raw(b"[%b]" % _GAP)


class LazyList:
    """A list that can be read only once. By default each item is encoded as a batch of its own."""

    def __init__(self, items: Iterable[Any], values_per_item: int = _BATCH_VALUES) -> None:
        self._items = items
        self._batch_items = max(_BATCH_VALUES // max(values_per_item, 1), 1)
        self._encoded_items = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def encode_items(self) -> Iterator[bytes]:
        return self._encode_more(iter(self))

    def _encode_more(self, items: Iterator[Any]) -> Iterator[bytes]:
        while batch := list(islice(items, self._batch_items)):
            outline, lists = _outline(batch)
            yield from _fill(b"," * bool(self._encoded_items) + outline[1:-1], lists)
            self._encoded_items += len(batch)


class GrowingList(LazyList):
    """A list that each event of a stream repeats. An item is encoded once, and then copied."""

    def __init__(self, items_from: Callable[[int], Iterable[Any]], values_per_item: int) -> None:
        super().__init__((), values_per_item)
        self._items_from = items_from
        self._encoded = bytearray()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items_from(0))

    def encode_items(self) -> Iterator[bytes]:
        for start in range(0, len(self._encoded), _REPEATED_PIECE_BYTES):
            yield bytes(self._encoded[start : start + _REPEATED_PIECE_BYTES])
        for piece in self._encode_more(iter(self._items_from(self._encoded_items))):
            self._encoded += piece
            yield piece


def encode(value: Any) -> Iterator[bytes]:
    """The JSON in pieces, each of which takes little time to make."""
    return _fill(*_outline(value))


def encode_events(events: Iterable[Any], dialect: Dialect) -> Iterator[bytes]:
    for event in events:
        outline, lists = _outline(event)
        yield from _fill(dialect.frame(event, outline), lists)


def to_builtins(value: Any) -> Any:
    """A copy with ordinary lists."""
    return msgspec.to_builtins(value, enc_hook=list)


def _outline(value: Any) -> tuple[bytes, list[LazyList]]:
    """The JSON with a gap in each lazy list, and those lists in order."""
    lists: list[LazyList] = []

    def leave_gap(lazy: LazyList) -> msgspec.Raw:
        lists.append(lazy)
        return _EMPTY_LIST

    return msgspec.json.encode(value, enc_hook=leave_gap), lists


def _fill(outline: bytes, lists: list[LazyList]) -> Iterator[bytes]:
    first, *rest = outline.split(_GAP)
    yield first
    for lazy, after in zip(lists, rest, strict=True):
        yield from lazy.encode_items()
        yield after
