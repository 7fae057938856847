"""Opens a checkpoint: its config, architecture and tensor headers, without loading the weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from baton.checkpoint import fp8
from baton.checkpoint.dummy import DummyReader
from baton.checkpoint.hub import find_model
from baton.checkpoint.names import StoredTensor, canonical_name
from baton.checkpoint.tensors import MappedReader, find_tensors, have_equal_values, stored_tensors
from baton.errors import SetupError
from baton.layout import KVDtype, LayerState
from baton.models.config import ConfigValue, HFConfig
from baton.models.decoder import LM_HEAD, Decoder
from baton.models.registry import find_architecture
from baton.models.vision.encoder import Vision
from baton.ops.trace import weights_of
from baton.ops.weights import LARGEST_BFLOAT16, Weight

_LOADED_WEIGHT_BYTES = 2
_GENERATION_DEFAULTS: dict[str, type[int] | type[float]] = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "max_new_tokens": int,
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    commit: str | None  # on the hub, or None for a local folder
    architecture: str
    model_type: str
    vocab_size: int
    context_length: int
    layer_states: tuple[LayerState, ...] = field(repr=False)
    weight_bytes: int  # once loaded, at 16 bits
    shape: dict[str, ConfigValue]  # every config value that affects the arithmetic
    stop_token_ids: frozenset[int]
    generation_defaults: dict[str, float | int]
    model: Decoder = field(repr=False)
    tensors: dict[str, StoredTensor] = field(repr=False)
    fp8_block: fp8.Block | None
    stored_dtype: KVDtype  # the 16-bit dtype that matches the stored weights
    is_dummy: bool  # --load-format dummy: no tensors are read, and the weights are random

    @property
    def hidden_size(self) -> int:
        return self.model.hidden_size

    @property
    def vision(self) -> Vision | None:
        return self.model.vision

    def reader(self, limit: float = LARGEST_BFLOAT16) -> MappedReader | DummyReader:
        """A reader that refuses any tensor with a magnitude above `limit`."""
        return DummyReader() if self.is_dummy else MappedReader(self.tensors, self.fp8_block, limit)

    def untied(self) -> "Checkpoint":
        """The same model with an untied LM head, which starts as a copy of the embedding."""
        embedding = self.model.embedding
        if self.model.head != embedding:
            return self
        head = replace(embedding, name=LM_HEAD)
        return replace(
            self,
            model=replace(self.model, head=head),
            weight_bytes=self.weight_bytes + loaded_bytes([head]),
            shape=self.shape | {"tie_word_embeddings": False},
            tensors=self.tensors | _aliases(self.tensors, embedding.name, LM_HEAD),
        )


def open_checkpoint(model_path: str, load_format: str = "auto", revision: str | None = None) -> Checkpoint:
    """Opens a folder or a hub name, and downloads what is missing. Any fault raises `SetupError`."""
    is_dummy = load_format == "dummy"
    folder, commit = find_model(model_path, revision, with_weights=not is_dummy)
    if not (folder / "config.json").exists():
        raise SetupError(f"{folder} has no config.json. Give the folder of a model in the transformers format.")
    config = HFConfig.read(folder / "config.json")
    architecture = find_architecture(config)
    model, fp8_block = architecture.build(config), fp8.read_block(config)
    weights = weights_of(model)
    tensors = {}
    if not is_dummy:
        stored = _by_canonical_name(stored_tensors(folder), weights)
        if model.head == model.embedding and LM_HEAD in stored:
            # transformers ties to whichever of the two is stored, and does not tie two that differ.
            stored = _aliases(stored, LM_HEAD, model.embedding.name) | stored
            if not _is_head_a_copy(stored, model.embedding.name):
                config = config.with_values(tie_word_embeddings=False)
                model = architecture.build(config)
                weights = weights_of(model)
        tensors = find_tensors(folder, stored, weights, fp8_block)
    stated_dtype = config.values.get("dtype") or config.values.get("torch_dtype")
    is_float16 = stated_dtype == "float16" if is_dummy else tensors[model.embedding.name].dtype == "F16"
    generation = _generation_config(config)
    stop_token_ids = config.token_ids("eos_token_id") + generation.token_ids("eos_token_id")
    return Checkpoint(
        folder=folder,
        commit=commit,
        architecture=architecture.name,
        model_type=config.unrecorded.text("model_type", architecture.model_type),
        vocab_size=model.vocab_size,
        context_length=model.context_length,
        layer_states=model.layer_states,
        weight_bytes=loaded_bytes(weights),
        shape=config.used,
        stop_token_ids=frozenset(token for token in stop_token_ids if 0 <= token < model.vocab_size),
        generation_defaults=_generation_defaults(generation),
        model=model,
        tensors=tensors,
        fp8_block=fp8_block,
        stored_dtype="float16" if is_float16 else "bfloat16",
        is_dummy=is_dummy,
    )


def loaded_bytes(weights: Iterable[Weight]) -> int:
    """The memory that the weights take at 16 bits."""
    return _LOADED_WEIGHT_BYTES * sum(math.prod(weight.shape) for weight in weights)


def _by_canonical_name(stored: Mapping[str, StoredTensor], weights: Iterable[Weight]) -> dict[str, StoredTensor]:
    known = {
        name + suffix for name in (LM_HEAD, *(each.name for each in weights)) for suffix in ("", fp8.SCALES_SUFFIX)
    }
    return {canonical_name(name, known): tensor for name, tensor in stored.items()} | dict(stored)


def _aliases(tensors: Mapping[str, StoredTensor], name: str, alias: str) -> dict[str, StoredTensor]:
    """A tensor under another name, with its scales if it has any."""
    return {alias + suffix: tensors[name + suffix] for suffix in ("", fp8.SCALES_SUFFIX) if name + suffix in tensors}


def _is_head_a_copy(stored: Mapping[str, StoredTensor], embedding: str) -> bool:
    return all(
        name in stored and (stored[name] == tensor or have_equal_values(stored[name], tensor))
        for name, tensor in _aliases(stored, LM_HEAD, embedding).items()
    )


def _generation_config(config: HFConfig) -> HFConfig:
    """Older versions of transformers kept these settings in config.json."""
    if (path := config.source.with_name("generation_config.json")).exists():
        return HFConfig.read(path)
    outer = {name: value for name, value in config.values.items() if value is not None}
    return HFConfig(config.section("text_config").values | outer, config.source)


def _generation_defaults(generation: HFConfig) -> dict[str, float | int]:
    defaults: dict[str, float | int] = {}
    for name, kind in _GENERATION_DEFAULTS.items():
        if (value := generation.values.get(name)) is None:
            continue
        if type(value) not in (int, kind) or not math.isfinite(value):
            raise generation.invalid(name, "an integer" if kind is int else "a number")
        defaults[name] = kind(value)
    if generation.values.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
