"""Reads a GGUF file's header: its metadata, and where its tensors lie. No count in it is trusted."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from baton.checkpoint.gguf.types import TYPES
from baton.checkpoint.stored import StoredTensor
from baton.errors import SetupError
from baton.models.config import HFConfig

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE | re.DOTALL)

_MAGIC = b"GGUF"
_AGAIN = "Download it again."
# Real files have under a million items, in some 20 MB. Each item takes a Python object.
_MAX_HEADER_BYTES, _MAX_ITEMS, _MAX_ENTRIES = 2**27, 2**21, 2**16
_MAX_NAME_BYTES, _MAX_DIMENSIONS = 256, 4
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    metadata: HFConfig
    tensors: dict[str, StoredTensor]


def is_gguf(path: Path) -> bool:
    """Ollama's blobs have no suffix."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_MAGIC)) == _MAGIC


def part_names(name: str) -> list[str]:
    """All parts of a split model, given any of them."""
    if not (found := PART.fullmatch(name)):
        return [name]
    count = max(int(found[3]), 1)
    return [f"{found[1]}-{number:05}{name[found.end(2) :]}" for number in range(1, count + 1)]


def read_model(path: Path) -> Header:
    """The first part's metadata, and the tensors of all parts."""
    header = read_header(path)
    if (count := header.metadata.unrecorded.count("split.count", 1, least=0)) <= 1:
        return header
    if len(names := part_names(path.name)) != count:
        raise SetupError(f"{path} is one of {count} parts. Name them as in MODEL-00001-of-{count:05}.gguf.")
    parts = []
    for number, name in enumerate(names):
        if not (part := path.with_name(name)).exists():
            raise SetupError(f"{part}, part {number + 1} of {count} of the model, is missing. Download it.")
        parts.append(header if part == path else read_header(part))
        if parts[-1].metadata.values.get("split.no") != number:
            raise SetupError(f"{part} is not part {number + 1} of this model. {_AGAIN}")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != parts[0].metadata.unrecorded.count("split.tensors.count", len(tensors)):
        raise SetupError(f"The parts beside {path} are not of one model. Download them again.")
    return Header(parts[0].metadata, tensors)


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if (start := file.read(24))[: len(_MAGIC)] != _MAGIC:
                raise SetupError(f"{path} is not a GGUF file: it starts with {start!r}. {_AGAIN}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _HeaderParser(path, content).parse()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


class _HeaderParser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content = path, content
        self._position, self._end = len(_MAGIC), min(len(content), _MAX_HEADER_BYTES)
        self._items_left = _MAX_ITEMS

    def parse(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            kind = "for a big-endian machine" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise SetupError(f"{self._path} is a GGUF file {kind}. Baton reads little-endian versions 2 and 3.")
        tensor_count, key_count = self._count("tensors", _MAX_ENTRIES), self._count("keys", _MAX_ENTRIES)
        metadata = HFConfig({self._name(): self._value(self._number("I")) for _ in range(key_count)}, self._path)
        entries = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.unrecorded.count("general.alignment", 32)
        start_bytes = self._position + -self._position % alignment
        tensors = {each.name: each._replace(offset_bytes=start_bytes + each.offset_bytes) for each in entries}
        if len(tensors) < len(entries):
            raise self._damaged("two tensors have one name")
        taken_bytes = start_bytes
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset_bytes):
            if tensor.offset_bytes < taken_bytes or tensor.offset_bytes % alignment:
                raise self._damaged(f"{tensor.name!r} lies in another tensor or is not aligned")
            if (taken_bytes := tensor.offset_bytes + tensor.size_bytes) > len(self._content):
                raise self._damaged(f"{tensor.name!r} ends at byte {taken_bytes}, of {len(self._content)}")
        return Header(metadata, tensors)

    def _tensor(self) -> StoredTensor:
        name, dimensions = self._name(), self._number("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"{name!r} has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        if (kind := TYPES.get(number := self._number("I"))) is None:
            raise SetupError(
                f"In {self._path}, {name!r} has the type {number}, which Baton does not know. "
                "Use a file of one of llama.cpp's own types, such as Q4_K_M."
            )
        if min(shape) == 0 or shape[-1] % kind.block_values:
            raise self._damaged(f"{name!r} has the shape {list(shape)}, which {kind.name} cannot have")
        size_bytes = math.prod(shape) // kind.block_values * kind.block.itemsize
        return StoredTensor(name, self._path, self._number("Q"), size_bytes, kind.name, shape)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind == _ARRAY:
            kind, count = self._number("I"), self._count("items in an array", self._items_left)
            self._items_left -= count
            return self._strings(count) if kind == _STRING else self._numbers(kind, count).tolist()
        [number] = self._numbers(kind, 1)
        # By its shortest spelling, so that 1e-05 is not 9.99999974e-06.
        return float(str(number)) if isinstance(number, np.float32) else number.item()

    def _numbers(self, kind: int, count: int) -> np.ndarray[Any, Any]:
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> list[str]:
        """This loop is most of the time that a header takes, so it calls no method."""
        content, position, last, strings = self._content, self._position, self._end - _LENGTH.size, []
        try:
            for _ in range(count):
                if position > last:
                    raise self._overrun()
                start = position + _LENGTH.size
                if (position := start + _LENGTH.unpack_from(content, position)[0]) > self._end:
                    raise self._overrun()
                strings.append(content[start:position].decode())
        except UnicodeDecodeError:
            raise self._damaged("a string is not UTF-8") from None
        self._position = position
        return strings

    def _name(self) -> str:
        name = self._take(self._count("bytes in a name", _MAX_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            raise self._damaged(f"the name {name!r:.80} is not text")
        return name

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise self._damaged(f"it claims {count} {what}")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(f"<{code}")), "little")

    def _take(self, size_bytes: int) -> bytes:
        if self._position + size_bytes > self._end:
            raise self._overrun()
        self._position += size_bytes
        return self._content[self._position - size_bytes : self._position]

    def _overrun(self) -> SetupError:
        return self._damaged(f"its header runs past byte {self._end}")

    def _damaged(self, cause: str) -> SetupError:
        return SetupError(f"{self._path} is damaged or cut short: {cause}. {_AGAIN}")
