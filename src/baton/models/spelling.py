"""Gives each tensor one name, whichever version of transformers saved it, so that models know of only one."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_RENAMES = {
    "transformer.": "",  # GPT-2 was published without it
    "language_model.lm_head.": "lm_head.",  # the text part of a model that also reads images
    "model.language_model.model.": "model.",
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.": "model.",
    "model.text_model.": "model.",
    "block_sparse_moe.": "mlp.",  # Mixtral
    "w1.": "gate_proj.",
    "w2.": "down_proj.",
    "w3.": "up_proj.",
}
_RENAMED = re.compile(rf"\b(?:{'|'.join(map(re.escape, _RENAMES))})")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv|)")


class StoredTensor(NamedTuple):
    name: str  # in the file
    path: Path
    offset_bytes: int
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]


def respell(tensors: Iterable[StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    for tensor in tensors:
        name = _RENAMED.sub(lambda found: _RENAMES[found[0]], tensor.name)
        if len(tensor.shape) == 3 and tensor.size_bytes and (fused := _FUSED_EXPERTS.fullmatch(name)):
            yield from _each_expert(tensor, prefix=fused[1], parts=fused[2].split("_"), suffix=fused[3])
        else:
            yield name, tensor


def _each_expert(fused: StoredTensor, prefix: str, parts: list[str], suffix: str) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's matrix is a run of the fused tensor's bytes, and so is read without the others."""
    experts, rows, columns = fused.shape
    if rows % len(parts):
        return
    names = [f"{prefix}.{expert}.{part}_proj.weight{suffix}" for expert in range(experts) for part in parts]
    piece = fused._replace(size_bytes=fused.size_bytes // len(names), shape=(rows // len(parts), columns))
    for index, name in enumerate(names):
        yield name, piece._replace(offset_bytes=fused.offset_bytes + index * piece.size_bytes)
