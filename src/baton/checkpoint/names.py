"""Maps stored tensor names to canonical ones, whichever version of transformers saved the checkpoint."""

import re
from collections.abc import Container, Iterable, Iterator

from baton.checkpoint.stored import StoredTensor

_BASE_PREFIX = "model."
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
# Older versions of transformers kept these buffers with the weights. They follow from the config.
OLD_BUFFER = re.compile(r"(\brotary_emb\.inv_freq|\battn\.(masked_)?bias|\bposition_ids)$")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv|)")


def normalize_names(tensors: Iterable[StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each tensor under its normalized name, and splits fused MoE tensors by expert."""
    for tensor in tensors:
        name = _renamed(tensor.name)
        if len(tensor.shape) == 3 and tensor.size_bytes and (fused := _FUSED_EXPERTS.fullmatch(name)):
            yield from _each_expert(tensor, prefix=fused[1], parts=fused[2].split("_"), suffix=fused[3])
        else:
            yield name, tensor


def canonical_name(name: str, known: Container[str]) -> str:
    """Adds or removes the "model." prefix to match a known name. transformers accepts both forms too."""
    if name in known:
        return name
    others = _renamed(_BASE_PREFIX + name), name.removeprefix(_BASE_PREFIX)
    return next((other for other in others if other in known), name)


def _renamed(name: str) -> str:
    return _RENAMED.sub(lambda found: _RENAMES[found[0]], name)


def _each_expert(fused: StoredTensor, prefix: str, parts: list[str], suffix: str) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's matrix is a contiguous byte range of the fused tensor, so it can be read alone."""
    experts, rows, columns = fused.shape
    if rows % len(parts):
        return
    names = [f"{prefix}.{expert}.{part}_proj.weight{suffix}" for expert in range(experts) for part in parts]
    piece = fused._replace(size_bytes=fused.size_bytes // len(names), shape=(rows // len(parts), columns))
    for index, name in enumerate(names):
        yield name, piece._replace(offset_bytes=fused.offset_bytes + index * piece.size_bytes)
