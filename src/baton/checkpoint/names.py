"""Maps stored tensor names to canonical ones, whichever version of transformers saved the checkpoint."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cache

from baton.checkpoint.stored import StoredTensor
from baton.models.tensor_names import TensorNames

_BASE_PREFIX = "model."
# The text part of a model that also reads images. A checkpoint or an adapter that was cut from one keeps the prefix.
_TEXT_PREFIXES = {
    "language_model.lm_head.": "lm_head.",
    "model.language_model.model.": "model.",
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.": "model.",
}
# Older versions of transformers kept these buffers with the weights. They follow from the config.
OLD_BUFFER = re.compile(r"(\brotary_emb\.inv_freq|\battn\.(masked_)?bias|\bposition_ids)$")


def normalize_names(tensors: Iterable[StoredTensor], names: TensorNames) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each tensor under its normalized name, and splits stacked MoE tensors by expert."""
    renames = _TEXT_PREFIXES | dict(names.renames)
    for tensor in tensors:
        module, _, leaf = (name := _renamed(tensor.name, renames)).rpartition(".")
        if module.endswith(".experts") and leaf in names.stacks and len(tensor.shape) > 1 and tensor.size_bytes:
            yield from _each_expert(tensor, module, names.stacks[leaf])
        else:
            yield name, tensor


def canonical_name(name: str, known: Container[str]) -> str:
    """Adds or removes the "model." prefix to match a known name. transformers accepts both forms too."""
    if name in known:
        return name
    others = _renamed(_BASE_PREFIX + name, _TEXT_PREFIXES), name.removeprefix(_BASE_PREFIX)
    return next((other for other in others if other in known), name)


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    return _pattern(*renames).sub(lambda found: renames[found[0]], name)


@cache
def _pattern(*parts: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(map(re.escape, parts))})")


def _each_expert(stack: StoredTensor, module: str, parts: tuple[str, ...]) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's matrix is a contiguous byte range of the stack, so it can be read alone."""
    experts, rows, *columns = stack.shape
    if rows % len(parts):
        return
    names = [f"{module}.{expert}.{part}" for expert in range(experts) for part in parts]
    piece = stack._replace(size_bytes=stack.size_bytes // len(names), shape=(rows // len(parts), *columns))
    for index, name in enumerate(names):
        yield name, piece._replace(offset_bytes=stack.offset_bytes + index * piece.size_bytes)
