"""Parses a body that may hold millions of numbers in slices, so that the event loop keeps running."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, structs

from baton import limits
from baton.errors import RequestError
from baton.http import web
from baton.http.json_scan import JsonScan
from baton.runtime.tasks import TimeSlice

Body = TypeVar("Body", bound=Struct)

# These have no limit on a list's length, so their slices can be checked apart.
_SLICED_FIELDS = ("prompt", "input", "input_ids", "input_embeds", "items", "query", "tokens", "session_history")
_ROUTER_FIELDS = ("relay_resume",)  # exempt from the limit, since a refusal would lose a resumed answer
_SLICE_BYTES = 2**17
_SMALL_BODY_BYTES = 2**19
_COMMA = re.compile(b",")


async def parse(body: bytearray, kind: type[Body]) -> Body:
    """As `web.parse`, but other tasks run meanwhile."""
    if len(body) <= _SMALL_BODY_BYTES:
        return web.parse(body, kind)
    given = {name: memoryview(raw) for name, raw in structs.asdict(web.parse(body, _raw_fields(kind))).items()}
    time_slice, scan, rest = TimeSlice(), JsonScan(), bytearray()
    sliced = [name for name in given.keys() & _SLICED_FIELDS if await _has_only_numbers(given[name], time_slice)]
    for name in filter(given.get, given):
        rest += b'%b"%b":' % (b"," if rest else b"{", name.encode())
        for piece in [b"[]"] if name in sliced else _slices(given[name]):
            rest += piece
            scan.feed(b"" if name in _ROUTER_FIELDS else piece)
            await time_slice.yield_if_spent()
        if scan.values > limits.MAX_OTHER_VALUES:
            raise RequestError(f"{name} is over the limit of {limits.MAX_OTHER_VALUES} JSON values", field=name)
    rest += b"}" if rest else b"{}"
    parsed = web.parse(rest, kind)
    await web.yield_after_parse(len(rest))
    for name in sliced:
        setattr(parsed, name, await _parse_list(given[name], name, _one_field(kind, name), time_slice))
    return parsed


def _slices(text: memoryview) -> Iterator[bytes]:
    return (bytes(text[start : start + _SLICE_BYTES]) for start in range(0, len(text), _SLICE_BYTES))


async def _has_only_numbers(text: memoryview, time_slice: TimeSlice) -> bool:
    """Only such a list can be cut at commas, since a string could hold commas and brackets of its own."""
    for piece in _slices(text):
        if b'"' in piece or b"{" in piece:
            return False
        await time_slice.yield_if_spent()
    return bytes(text[:1]) == b"["


async def _parse_list(text: memoryview, name: str, kind: type[Struct], time_slice: TimeSlice) -> list[Any]:
    """Cuts the text at commas. Each slice gets the brackets that it lacks, so that the field's own type checks it."""
    whole: list[Any] = []
    start, depth = 1, 1
    while start < len(text):
        end = comma.start() if (comma := _COMMA.search(text, start + _SLICE_BYTES)) else len(text)
        piece = bytes(text[start:end])
        next_depth = depth + piece.count(b"[") - piece.count(b"]")
        try:
            parsed = web.parse(b'{"%b":%b%b%b}' % (name.encode(), b"[" * depth, piece, b"]" * next_depth), kind)
        except RequestError as error:  # its indices count from the start of the slice
            raise RequestError(re.sub(r"(\[\d+\])+", "", error.message, count=1), field=name) from None
        _join(whole, getattr(parsed, name), depth)
        start, depth = end + 1, next_depth
        await time_slice.yield_if_spent()
    return whole


def _join(whole: list[Any], more: list[Any], depth: int) -> None:
    """The cut was inside `depth` lists, which go on in `more`."""
    if depth > 1:
        _join(whole[-1], more.pop(0), depth - 1)
    whole += more


@cache
def _raw_fields(kind: type[Struct]) -> type[Struct]:
    """Unknown fields are skipped, and the others left unparsed."""
    return msgspec.defstruct("RawFields", [(name, Raw, Raw()) for name in kind.__struct_encode_fields__])


@cache
def _one_field(kind: type[Struct], name: str) -> type[Struct]:
    return msgspec.defstruct("OneField", [(name, each.type) for each in structs.fields(kind) if each.name == name])
