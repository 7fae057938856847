"""Reads a LoRA adapter in PEFT's format, and slices its factors to match the model's sharded weights."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.adapter_config import ModuleSettings, read_adapter_config
from baton.checkpoint.adapter_copies import is_copy_of_base
from baton.checkpoint.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_adapter
from baton.checkpoint.names import normalize_names
from baton.checkpoint.reader import TensorReader
from baton.checkpoint.safetensors_files import read_header
from baton.checkpoint.stored import PLAIN_DTYPES, StoredTensor
from baton.checkpoint.tensors import DenseTensor, Tensor
from baton.errors import SetupError
from baton.models.decoder import Decoder
from baton.models.tensor_names import TensorNames
from baton.ops.adapter import LoraFactors
from baton.ops.protocol import Model, Weight
from baton.ops.trace import calls_of

_FACTOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_HEAD = "lm_head"
_MERGE = "Train the adapter without it, or merge the adapter into its model."
_SAVE_AGAIN = "Save the adapter again with PEFT."


class _Delta(NamedTuple):
    """The LoRA update to one whole stored matrix."""

    factors: LoraFactors
    is_transposed: bool  # the matrix is stored as [inputs, outputs]


@dataclass(frozen=True)
class LoraAdapter:
    changes: dict[str, _Delta]  # by the weight's name
    digest: bytes  # a hash of everything that affects the adapter's outputs

    def factors(self, weight: Weight) -> LoraFactors | None:
        if (change := self.changes.get(weight.name)) is None:
            return None
        outputs, inputs = _stored_rows_and_columns(replace(weight, name=""), change.is_transposed)
        return LoraFactors(change.factors.down.take(inputs, axis=1), change.factors.up.take(outputs, axis=0))


class _Module(NamedTuple):
    name: str  # the adapter's own name for the module
    tensors: dict[str, StoredTensor]  # "A" and "B"


def read_adapter(
    path: str,
    model: Decoder,
    tensors: Mapping[str, Tensor],
    revision: str | None = None,
    download_dir: str | None = None,
) -> LoraAdapter:
    """Loads an adapter, from a folder or a hub name, for the unsharded model. Any fault raises `SetupError`."""
    folder = find_adapter(path, revision, download_dir).path
    config, file = read_adapter_config(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    weights = {weight.name.removesuffix(".weight"): weight for weight in projection_weights(model)}
    weights[_HEAD] = weights.pop(model.head.name.removesuffix(".weight"))  # which may be the embedding's matrix
    factors = [tensor for tensor in read_header(file) if not is_copy_of_base(tensor, model, tensors)]
    modules = _find_modules(file, factors, weights.keys(), model.names)
    if config.ensure_weight_tying and _HEAD in modules and model.head == model.embedding:
        raise SetupError(f"{path} has ensure_weight_tying, so it changes the embedding too. {_MERGE}")
    absent = _absent_modules(modules, weights.keys())
    settings = ModuleSettings(config, folder / ADAPTER_CONFIG, [*(module.name for module in modules.values()), *absent])
    _check_targets(settings, modules, absent, file)
    changes = {weights[name].name: _read_delta(settings, module, weights[name]) for name, module in modules.items()}
    hasher = blake2b(digest_size=32)
    for name, ((down, up), _) in sorted(changes.items()):
        for part in (f"{name} {down.shape} {up.shape}".encode(), down.data, up.data):
            hasher.update(part)
    return LoraAdapter(changes, hasher.digest())


def projection_weights(model: Model) -> Iterator[Weight]:
    """The weights that a LoRA adapter can change."""
    return (projection.weight for call in calls_of(model) for projection in call.projections)


def _find_modules(
    file: Path, factors: list[StoredTensor], known: Collection[str], names: TensorNames
) -> dict[str, _Module]:
    """The adapter's modules, keyed by the model's canonical names."""
    modules: dict[str, _Module] = {}
    for tensor in factors:
        if not (found := _FACTOR_NAME.fullmatch(tensor.name)):
            raise SetupError(f"{file} has the tensor {tensor.name!r:.200}, which is not a lora_A or lora_B. {_MERGE}")
        [(name, _)] = normalize_names([tensor._replace(name=f"{found['module']}.")], names)
        # An adapter for embeddings was trained on the model without its head.
        canonical_name = next((each for each in (name[:-1], f"model.{name[:-1]}") if each in known), None)
        if canonical_name is None:
            raise SetupError(
                f"{file} has the tensor {tensor.name!r:.200}, which is for no projection that Baton can adapt in "
                f"this model. Embeddings, routed experts, image encoders and kv_b_proj are not among those. {_MERGE}"
            )
        module = modules.setdefault(canonical_name, _Module(found["module"], {}))
        if module.tensors.setdefault(found["side"], tensor) is not tensor:
            raise SetupError(f"{file} has the tensor {tensor.name} under two names. {_SAVE_AGAIN}")
    if not modules:
        raise SetupError(f"{file} has no tensors. {_SAVE_AGAIN}")
    return modules


def _check_targets(settings: ModuleSettings, modules: dict[str, _Module], absent: list[str], file: Path) -> None:
    """Requires the config and the tensors to agree. PEFT ignores a mismatch, and applies part of the adapter."""
    for module in modules.values():
        if not settings.targets(module.name):
            raise SetupError(
                f"{file} has tensors for {module.name}, which target_modules, exclude_modules or "
                f"layers_to_transform leaves out. Use the {ADAPTER_CONFIG} that belongs to them."
            )
    if lacking := next(filter(settings.targets, absent), None):
        raise SetupError(f"{file} lacks the tensor {lacking}.lora_A.weight, which is targeted. {_SAVE_AGAIN}")


def _absent_modules(modules: dict[str, _Module], known: Collection[str]) -> list[str]:
    """The model's modules that the adapter has no tensors for, named in the adapter's style."""
    prefixes = {_prefixes(name, module.name) for name, module in modules.items() if name != _HEAD}

    def adapter_name(name: str) -> str:
        candidates = [theirs + name.removeprefix(own) for own, theirs in prefixes if name.startswith(own)]
        return name if name == _HEAD else min(candidates, default=name)

    return [adapter_name(name) for name in known if name not in modules]


def _prefixes(own: str, theirs: str) -> tuple[str, str]:
    """What remains of two names once their common suffix is removed."""
    while own and own[-1:] == theirs[-1:]:
        own, theirs = own[:-1], theirs[:-1]
    return own, theirs


def _read_delta(settings: ModuleSettings, module: _Module, weight: Weight) -> _Delta:
    is_transposed = _is_transposed(replace(weight, name=""))
    outputs, inputs = weight.stored_shape[::-1] if is_transposed else weight.stored_shape
    rank = settings.rank(module.name)
    down = _read_factor(module, "A", (rank, inputs), 1.0)
    up = _read_factor(module, "B", (outputs, rank), settings.scale(module.name))
    return _Delta(LoraFactors(down, up), is_transposed)


def _read_factor(module: _Module, side: str, shape: tuple[int, int], scale: float) -> NDArray[np.float32]:
    if (tensor := module.tensors.get(side)) is None:
        [other] = module.tensors.values()
        raise SetupError(f"{other.path} lacks the tensor {module.name}.lora_{side}.weight. {_SAVE_AGAIN}")
    where = f"In {tensor.path}, {tensor.name}"
    if tensor.dtype not in PLAIN_DTYPES:
        raise SetupError(f"{where} has the dtype {tensor.dtype}. Save it in bfloat16, float16 or float32.")
    if tensor.shape != shape:
        raise SetupError(
            f"{where} has the shape {list(tensor.shape)}, but the model, r and rank_pattern imply {list(shape)}. "
            "Use an adapter that was trained on this model."
        )
    stored = TensorReader({tensor.name: DenseTensor(tensor)}).read(Weight(tensor.name, shape))
    with np.errstate(all="ignore"):
        values = stored.astype(np.float32) * np.float32(scale)
    if not np.isfinite(values).all():
        raise SetupError(f"{where} has values that are not finite, or are not once lora_alpha scales them. Retrain it.")
    return values


def _stored_indices(weight: Weight, axis: int) -> NDArray[Any]:
    """For each of the weight's values, its index along this axis of the stored matrix."""
    size = weight.stored_shape[axis]
    indices = np.expand_dims(np.arange(size, dtype=np.min_scalar_type(size)), 1 - axis)
    return weight.arrange(np.broadcast_to(indices, weight.stored_shape))


# Callers blank the weight's name, so that all layers share one cache entry.
@lru_cache(256)
def _is_transposed(weight: Weight) -> bool:
    return bool(np.ptp(_stored_indices(weight, 0)[0]))


@lru_cache(256)
def _stored_rows_and_columns(weight: Weight, is_transposed: bool) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The stored matrix's output and input indices that the weight keeps, in the weight's order."""
    outputs, inputs = _stored_indices(weight, int(is_transposed)), _stored_indices(weight, int(not is_transposed))
    return outputs[:, 0].astype(np.intp), inputs[0].astype(np.intp)
