"""Finds tensors in safetensors files, and maps them one at a time."""

import json
import mmap
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128

from baton.backends.ops import Weight
from baton.errors import SetupError
from baton.models.config import RESTORE, Config

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
_HEADER_LENGTH_BYTES = 8


class StoredTensor(NamedTuple):
    path: Path
    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]


class WeightReader(Protocol):
    def read(self, weight: Weight) -> NDArray[Any]:
        """A read-only view in the stored dtype, which takes memory only while it is held."""

    def digest(self) -> str:
        """Identifies the tensors read so far, whatever their order and their files."""


class MappedReader:
    """Hashes each tensor when it is first read."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors
        self._digests: dict[str, str] = {}

    def read(self, weight: Weight) -> NDArray[Any]:
        path, offset_bytes, dtype, shape = self._tensors[weight.name]
        lead_bytes = offset_bytes % mmap.ALLOCATIONGRANULARITY
        length_bytes = lead_bytes + prod(shape) * _DTYPES[dtype].itemsize
        try:
            with path.open("rb") as file:
                mapping = mmap.mmap(
                    file.fileno(), length_bytes, access=mmap.ACCESS_READ, offset=offset_bytes - lead_bytes
                )
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {weight.name} from {path} ({error}). {RESTORE}") from error
        data = np.frombuffer(mapping, np.uint8, offset=lead_bytes)
        if weight.name not in self._digests:
            self._digests[weight.name] = f"{weight.name} {dtype} {shape} {xxh3_128(data.data).hexdigest()}"
        return weight.arrange(data.view(_DTYPES[dtype]).reshape(shape))

    def digest(self) -> str:
        return xxh3_128("\n".join(sorted(self._digests.values())).encode()).hexdigest()


def weight_file_names(folder: Path) -> list[str]:
    """The files that should hold the weights, whether or not they are there."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = Config.read(folder / INDEX_FILE)
    names = index.section("weight_map").values.values()
    if not names:
        raise index.invalid("weight_map", "an object that gives each tensor's file")
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise SetupError(f"{index.source} names {name!r}, which is not a safetensors file beside it. {RESTORE}")
    return sorted(set(names))


def find_tensors(folder: Path, weights: Iterable[Weight]) -> dict[str, StoredTensor]:
    """Check from the headers alone that each weight is there as the config describes it."""
    stored: dict[str, StoredTensor] = {}
    for name in weight_file_names(folder):
        if name == SINGLE_FILE and not (folder / name).exists():
            raise no_safetensors(str(folder))
        stored |= _read_header(folder / name)
    needed = {}
    for weight in weights:
        name, shape = weight.name, weight.stored_shape
        if (tensor := stored.get(name)) is None:
            raise SetupError(
                f"The weights in {folder} lack the tensor {name}. "
                "Check that config.json belongs to them, or download the model again."
            )
        if tensor.dtype not in _DTYPES:
            raise SetupError(
                f"In {tensor.path}, {name} has the dtype {tensor.dtype}. "
                "Use the model's bfloat16, float16 or float32 checkpoint."
            )
        if tensor.shape != shape:
            raise SetupError(
                f"In {tensor.path}, {name} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that belongs to these weights."
            )
        needed[name] = tensor
    return needed


def no_safetensors(where: str) -> SetupError:
    return SetupError(
        f"{where} has neither {SINGLE_FILE} nor {INDEX_FILE}, and Baton does not read .bin or GGUF weights. "
        "Use a safetensors checkpoint, which transformers' save_pretrained writes."
    )


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header against the file, but does not tell where a tensor starts.
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            length_bytes = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(length_bytes))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror or error}. {RESTORE}") from error
    except SafetensorError as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"{path} is damaged or cut short ({cause}). {RESTORE}") from error
    header.pop("__metadata__", None)
    start_bytes = _HEADER_LENGTH_BYTES + length_bytes
    return {
        name: StoredTensor(path, start_bytes + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }
