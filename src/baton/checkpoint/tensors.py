"""Finds tensors in safetensors files, and maps them one at a time."""

import json
import math
import mmap
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128

from baton.checkpoint import fp8
from baton.checkpoint.finite import CHUNK_BYTES, check_magnitude, largest_magnitude
from baton.checkpoint.names import StoredTensor, normalize_names
from baton.errors import SetupError
from baton.models.config import RESTORE, HFConfig
from baton.ops.protocol import Weight
from baton.ops.weights import LARGEST_BFLOAT16

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

PLAIN_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
_DTYPES = {**PLAIN_DTYPES, fp8.DTYPE: np.dtype(float8_e4m3fn)}
HEADER_LENGTH_BYTES = 8
_SAMPLED_TENSORS, _SAMPLE_BYTES = 512, 4096
_COMPARED_VALUES = 2**15


class MappedReader:
    """Memory-maps tensors. The first read of each hashes it and checks that no magnitude is above `limit`."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], block: fp8.Block | None, limit: float = LARGEST_BFLOAT16
    ) -> None:
        self._tensors = tensors
        self._block = block
        self._limit = limit
        self.digests: dict[str, str] = {}

    def read(self, weight: Weight) -> NDArray[Any]:
        return weight.arrange(self._values(weight.name))

    def note(self, name: str) -> None:
        """Hashes and validates the tensor without returning its values."""
        if name in self.digests:
            return
        tensor, magnitude, digests = self._tensors[name], 1.0, {}
        for each in (name, name + fp8.SCALES_SUFFIX) if self._is_scaled(name) else (name,):
            digests[each], largest = _scan(each, self._tensors[each])
            check_magnitude(self._tensors[each].name, largest, math.inf)
            magnitude *= largest
        if magnitude > self._limit and self._is_scaled(name):  # the largest value may not have the largest scale
            with np.errstate(over="ignore"):
                magnitude = largest_magnitude(self._dequantized(name))
        check_magnitude(tensor.name, magnitude, self._limit)
        self.digests |= digests

    def digest(self) -> str:
        return weights_id(self.digests)

    def _is_scaled(self, name: str) -> bool:
        return self._block is not None and self._tensors[name].dtype == fp8.DTYPE

    def _values(self, name: str) -> NDArray[Any]:
        self.note(name)
        return self._dequantized(name) if self._is_scaled(name) else _narrowed(_map(self._tensors[name]))

    def _dequantized(self, name: str) -> NDArray[np.float32]:
        assert self._block is not None
        codes, scales = _map(self._tensors[name]), _map(self._tensors[name + fp8.SCALES_SUFFIX])
        return fp8.dequantize(codes.view(np.uint8), _narrowed(scales), self._block)


def _map(tensor: StoredTensor) -> NDArray[Any]:
    name, path, offset_bytes, size_bytes, dtype, shape = tensor
    lead_bytes = offset_bytes % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(
                file.fileno(), lead_bytes + size_bytes, access=mmap.ACCESS_READ, offset=offset_bytes - lead_bytes
            )
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {name} from {path} ({error}). {RESTORE}") from error
    values: NDArray[Any] = np.frombuffer(mapping, np.uint8, offset=lead_bytes).view(_DTYPES[dtype])
    return values.reshape(shape)


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """No backend computes in float64."""
    return values.astype(np.float32) if values.dtype == np.float64 else values


def _chunks(tensor: StoredTensor, length: int) -> Iterator[NDArray[Any]]:
    values = _map(tensor).reshape(-1)
    return (values[start : start + length] for start in range(0, len(values), length))


def _scan(name: str, tensor: StoredTensor) -> tuple[str, float]:
    """The tensor's digest and largest magnitude, from one pass over its memory."""
    hasher, magnitudes = xxh3_128(), [0.0]
    for chunk in _chunks(tensor, CHUNK_BYTES // _DTYPES[tensor.dtype].itemsize):
        hasher.update(chunk.view(np.uint8).data)
        magnitudes.append(largest_magnitude(chunk))
    return f"{name} {tensor.dtype} {tensor.shape} {hasher.hexdigest()}", float(np.max(magnitudes))


def have_equal_values(first: StoredTensor, second: StoredTensor) -> bool:
    if first.shape != second.shape or not {first.dtype, second.dtype} <= _DTYPES.keys():
        return False

    def are_equal(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
        if ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes():  # which is much the faster test
            return True
        return np.array_equal(ours.astype(np.float32), theirs.astype(np.float32))

    return all(map(are_equal, _chunks(first, _COMPARED_VALUES), _chunks(second, _COMPARED_VALUES)))


def sampled_id(tensors: Mapping[str, StoredTensor]) -> str:
    """A cheap fingerprint from the first bytes of some tensors, which tells apart checkpoints of one shape."""
    hasher, names = xxh3_128(), sorted(tensors)
    for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
        tensor = tensors[name]
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset_bytes)
                hasher.update(file.read(min(tensor.size_bytes, _SAMPLE_BYTES)))
        except OSError as error:
            raise SetupError(f"Cannot read {tensor.path}: {error.strerror}. {RESTORE}") from error
    return hasher.hexdigest()


def weights_id(digests: Mapping[str, str]) -> str:
    return xxh3_128("\n".join(sorted(digests.values())).encode()).hexdigest()


def weights_entry(folder: Path, listed: Container[str] | None = None) -> str:
    """The file with the weights or their index, chosen as transformers does. `listed` names the files on the hub."""
    config = HFConfig.read(folder / "config.json")
    if config.has("transformers_weights"):
        name = config.text("transformers_weights", "")
        if not name.endswith((".safetensors", ".safetensors.index.json")) or not _is_inside(name):
            raise config.invalid("transformers_weights", "a safetensors file or index in the model's folder")
        return name
    names = SINGLE_FILE, INDEX_FILE
    return next((name for name in names if ((folder / name).exists() if listed is None else name in listed)), names[0])


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def weight_file_names(folder: Path) -> list[str]:
    """The files that should hold the weights, whether or not they are there."""
    if (entry := weights_entry(folder)).endswith(".safetensors"):
        return [entry]
    index = HFConfig.read(folder / entry)
    names = index.section("weight_map").values.values()
    if not names:
        raise index.invalid("weight_map", "an object that gives each tensor's file")
    for name in names:
        if not isinstance(name, str) or not _is_inside(name) or not name.endswith(".safetensors"):
            raise SetupError(f"{index.source} names {name!r}, which is not a safetensors file beside it. {RESTORE}")
    return sorted(set(names))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    if not (folder / (entry := weights_entry(folder))).exists():
        raise no_safetensors(str(folder), entry)
    for file_name in weight_file_names(folder):
        stored.update(normalize_names(read_header(folder / file_name)))
    return stored


def find_tensors(
    folder: Path, stored: Mapping[str, StoredTensor], weights: Iterable[Weight], block: fp8.Block | None
) -> dict[str, StoredTensor]:
    """Check from the headers alone that each weight is there as the config describes it, with its scales if any."""
    needed = {}

    def find(name: str, shape: tuple[int, ...], dtypes: Container[str]) -> StoredTensor:
        if (tensor := stored.get(name)) is None:
            raise SetupError(
                f"The weights in {folder} lack the tensor {name}. "
                "Check that config.json belongs to them, or download the model again."
            )
        if tensor.dtype not in dtypes:
            raise SetupError(
                f"In {tensor.path}, {tensor.name} has the dtype {tensor.dtype}. Use the model's bfloat16, float16 or "
                "float32 checkpoint, or a block-scaled fp8 one with its quantization_config."
            )
        if tensor.shape != shape:
            raise SetupError(
                f"In {tensor.path}, {tensor.name} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(shape)}. Use the config.json that belongs to these weights."
            )
        needed[name] = tensor
        return tensor

    for weight in weights:
        name, shape = weight.name, weight.stored_shape
        tensor = find(name, shape, _DTYPES if block and len(shape) == 2 else PLAIN_DTYPES)
        if block and tensor.dtype == fp8.DTYPE:
            find(name + fp8.SCALES_SUFFIX, block.grid(shape), PLAIN_DTYPES)
    return needed


def no_safetensors(where: str, entry: str) -> SetupError:
    if entry != SINGLE_FILE:
        return SetupError(f"{where} lacks {entry}, which its config.json names in transformers_weights. {RESTORE}")
    return SetupError(
        f"{where} has neither {SINGLE_FILE} nor {INDEX_FILE}, and Baton does not read .bin or GGUF weights. "
        "Use a safetensors checkpoint, which transformers' save_pretrained writes."
    )


def read_header(path: Path) -> Iterator[StoredTensor]:
    try:
        # The library checks the header against the file, but does not tell where a tensor starts.
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            file.seek(0)  # on macOS, a file that is opened by its descriptor shares its position
            length_bytes = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(length_bytes))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror or error}. {RESTORE}") from error
    except SafetensorError as error:
        cause = " ".join(str(error).split())
        raise SetupError(f"{path} is damaged or cut short ({cause}). {RESTORE}") from error
    header.pop("__metadata__", None)
    start_bytes = HEADER_LENGTH_BYTES + length_bytes
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        yield StoredTensor(name, path, start_bytes + first, end - first, entry["dtype"], tuple(entry["shape"]))
