"""Finds a folder's safetensors files, and reads their headers."""

import json
from collections.abc import Container, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from baton.checkpoint.names import normalize_names
from baton.checkpoint.stored import StoredTensor
from baton.errors import SetupError
from baton.models.config import RESTORE, HFConfig
from baton.models.tensor_names import TensorNames

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
HEADER_LENGTH_BYTES = 8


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


def stored_tensors(folder: Path, names: TensorNames) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    if not (folder / (entry := weights_entry(folder))).exists():
        raise no_safetensors(str(folder), entry)
    for file_name in weight_file_names(folder):
        stored.update(normalize_names(read_header(folder / file_name), names))
    return stored


def no_safetensors(where: str, entry: str) -> SetupError:
    if entry != SINGLE_FILE:
        return SetupError(f"{where} lacks {entry}, which its config.json names in transformers_weights. {RESTORE}")
    return SetupError(
        f"{where} has neither {SINGLE_FILE} nor {INDEX_FILE}, and Baton does not read .bin weights. "
        "Use a safetensors checkpoint, which transformers' save_pretrained writes, or a GGUF file."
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
