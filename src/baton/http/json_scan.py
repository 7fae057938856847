"""Checks a JSON body's size and depth as it arrives. Parsing holds the GIL, so slow bodies are refused before it."""

from array import array
from itertools import accumulate
from operator import countOf

from baton import limits
from baton.errors import RequestError

_NOT_MARKS = bytes(set(range(256)) - set(b'[{]}",'))
_DEPTH_STEPS = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")
_BYTES_PER_VALUE, _BYTES_PER_NODE = 40, 100  # of Python objects


class JsonScan:
    """An incremental scanner. It takes time linear in each chunk, and keeps no chunk."""

    def __init__(self, name: str = "the body") -> None:
        self._name = name
        self._size_bytes = 0
        self._fields = 0
        self.values = 0
        self._marks = 0  # quotes and brackets: two for each string, list or object
        self._depth = 0
        self._is_object = False
        self._is_in_string = False
        self._is_escaped = False

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory for the text so far and its parsed form together."""
        return 2 * self._size_bytes + _BYTES_PER_VALUE * self.values + _BYTES_PER_NODE * self._marks // 2

    @property
    def fields(self) -> int:
        return self._fields + 1

    def feed(self, chunk: bytes) -> None:
        self._size_bytes += len(chunk)
        if self._is_escaped or b"\\" in chunk:
            chunk = (b"\\" * self._is_escaped + chunk).replace(b"\\\\", b"")
            self._is_escaped = chunk.endswith(b"\\")
            chunk = chunk.replace(b'\\"', b"")
        pieces = chunk.translate(None, _NOT_MARKS).split(b'"')
        outside_strings = b"".join(pieces[self._is_in_string :: 2])
        self._is_in_string ^= len(pieces) % 2 == 0
        self._is_object |= self._depth == 0 and outside_strings.startswith(b"{")
        steps = outside_strings.translate(_DEPTH_STEPS, b",")
        self.values += len(outside_strings) - len(steps)
        self._marks += len(pieces) - 1 + len(steps)
        depths = list(accumulate(array("b", steps), initial=self._depth))
        self._depth = depths[-1]
        if self._is_object and 1 in depths:
            all_steps = array("b", outside_strings.translate(_DEPTH_STEPS))
            places = zip(all_steps, accumulate(all_steps, initial=depths[0]), strict=False)
            self._fields += countOf(places, (0, 1))  # commas of the outermost object
        if max(depths) > limits.MAX_JSON_DEPTH:
            raise RequestError(f"{self._name}'s JSON is nested deeper than the limit of {limits.MAX_JSON_DEPTH}")
        if self._marks > 2 * limits.MAX_JSON_NODES:
            raise RequestError(f"{self._name} is over the limit of {limits.MAX_JSON_NODES} strings, lists and objects")
        if self.values >= limits.MAX_JSON_VALUES:
            raise RequestError(f"{self._name} is over the limit of {limits.MAX_JSON_VALUES} JSON values")
