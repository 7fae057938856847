"""Opens a checkpoint: its config, architecture and tensor headers, without loading the weights."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from baton.checkpoint.dummy import DummyReader
from baton.checkpoint.gguf import config as gguf_config
from baton.checkpoint.gguf import tensors as gguf_tensors
from baton.checkpoint.gguf.header import read_model
from baton.checkpoint.hub import BeforeWeights, find_model
from baton.checkpoint.quantized.methods import LEAVES, canonical_part_name, find_tensor, read_method
from baton.checkpoint.quantized.module import Method, StoredModule
from baton.checkpoint.reader import TensorReader
from baton.checkpoint.safetensors_files import stored_tensors
from baton.checkpoint.sentence_transformers import with_pooler
from baton.checkpoint.stored import StoredTensor
from baton.checkpoint.tensors import Tensor
from baton.errors import SetupError
from baton.layout import FloatDtype, LayerState
from baton.models.config import SERVED_CONTEXT, TRANSPOSED_EXPERTS, ConfigValue, HFConfig
from baton.models.decoder import LM_HEAD, Decoder
from baton.models.pooling import PoolingModel
from baton.models.registry import find_architecture
from baton.models.vision.base import Vision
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

FindTensors = Callable[[list[Weight]], dict[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # a folder in transformers' format, or a GGUF file
    commit: str | None  # on the hub, or None for a local path
    architecture: str
    model_type: str
    vocab_size: int
    context_length: int
    served_context_tokens: int | None  # the `context_tokens` that it was opened with
    layer_states: tuple[LayerState, ...] = field(repr=False)
    weight_bytes: int  # once loaded, at 16 bits
    shape: dict[str, ConfigValue]  # every config value that affects the arithmetic
    stop_token_ids: frozenset[int]
    generation_defaults: dict[str, float | int]
    model: Decoder = field(repr=False)
    tensors: dict[str, Tensor] = field(repr=False)
    method: Method | None  # the quantization method of a safetensors checkpoint
    stored_dtype: FloatDtype  # the 16-bit dtype that matches the stored weights
    is_dummy: bool  # --load-format dummy: no tensors are read, and the weights are random
    find_tensors: FindTensors = field(repr=False, compare=False)  # looks up more weights: a draft head's
    draft_tensor_names: frozenset[str] = frozenset()  # left out of the weights' id: no answer depends on them

    @property
    def hidden_size(self) -> int:
        return self.model.hidden_size

    @property
    def vision(self) -> Vision | None:
        return self.model.vision

    @property
    def pooling_model(self) -> PoolingModel | None:
        return self.model if isinstance(self.model, PoolingModel) else None

    def reader(self, limit: float = LARGEST_BFLOAT16) -> TensorReader:
        """A reader that refuses any tensor with a magnitude above `limit`."""
        return (DummyReader if self.is_dummy else TensorReader)(self.tensors, limit)

    @property
    def stores_draft_head(self) -> bool:
        """Whether the files hold at least part of a draft head. A config may name one that was never saved."""
        if self.model.make_draft_head is None or self.pooling_model or self.is_dummy:
            return False
        try:
            return bool(self.find_tensors([self.model.make_draft_head().projection.weight]))
        except SetupError:
            return False

    def with_draft_head(self, tensors: Mapping[str, Tensor] | None = None) -> "Checkpoint":
        """The same model with its draft head, from its own files unless `tensors` are given. Raises `SetupError`."""
        if self.model.make_draft_head is None or self.pooling_model:
            raise SetupError(f"Baton knows no draft head for {self.architecture}.")
        model = replace(self.model, draft_head=self.model.make_draft_head())
        own_names = {weight.name for weight in weights_of(self.model)}
        weights = [weight for weight in weights_of(model) if weight.name not in own_names]
        if tensors is None:
            tensors = {} if self.is_dummy else self.find_tensors(weights)
        return replace(
            self,
            model=model,
            layer_states=model.layer_states,
            weight_bytes=self.weight_bytes + loaded_bytes(weights),
            tensors=self.tensors | dict(tensors),
            draft_tensor_names=frozenset(weight.name for weight in weights),
        )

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
            tensors={} if self.is_dummy else self.tensors | {LM_HEAD: self.tensors[embedding.name]},
        )


class _Source(NamedTuple):
    config: HFConfig
    generation: HFConfig
    model: Decoder
    weights: list[Weight]
    tensors: dict[str, Tensor]
    find_tensors: FindTensors
    method: Method | None = None


def open_checkpoint(
    model_path: str,
    load_format: str = "auto",
    revision: str | None = None,
    context_tokens: int | None = None,
    *,
    download_dir: str | None = None,
    before_weights: BeforeWeights | None = None,
) -> Checkpoint:
    """Opens a folder, a GGUF file or a hub name, and downloads what is missing. Any fault raises `SetupError`.

    `context_tokens` is the context length to be served, if that is not the model's own. LongRoPE depends on it.
    """
    is_dummy = load_format == "dummy"
    path, commit = find_model(
        model_path, revision, with_weights=not is_dummy, download_dir=download_dir, before_weights=before_weights
    )
    found_format = "safetensors" if path.is_dir() else "gguf"
    if load_format not in ("auto", "dummy", found_format):
        raise SetupError(f"{path} is in the {found_format} format. Leave out the load format {load_format}.")
    source = (_open_folder if path.is_dir() else _open_gguf)(path, is_dummy, context_tokens)
    config, generation, model, weights, tensors, find_tensors, method = source
    architecture = find_architecture(config)
    stated_dtype = config.values.get("dtype") or config.values.get("torch_dtype")
    embedding_dtypes = [part.dtype for part in tensors[model.embedding.name].parts.values()] if tensors else []
    is_float16 = stated_dtype == "float16" if is_dummy else embedding_dtypes == ["F16"]
    stop_token_ids = config.token_ids("eos_token_id") + generation.token_ids("eos_token_id")
    return Checkpoint(
        path=path,
        commit=commit,
        architecture=architecture.name,
        model_type=config.unrecorded.text("model_type", architecture.model_type),
        vocab_size=model.vocab_size,
        context_length=model.context_length,
        served_context_tokens=context_tokens,
        layer_states=model.layer_states,
        weight_bytes=loaded_bytes(weights),
        shape=dict(config.used),
        stop_token_ids=frozenset(token for token in stop_token_ids if 0 <= token < model.vocab_size),
        generation_defaults=_generation_defaults(generation),
        model=model,
        tensors=tensors,
        method=method,
        stored_dtype="float16" if is_float16 else "bfloat16",
        is_dummy=is_dummy,
        find_tensors=find_tensors,
    )


def loaded_bytes(weights: Iterable[Weight]) -> int:
    """The memory that the weights take at 16 bits."""
    return _LOADED_WEIGHT_BYTES * sum(math.prod(weight.shape) for weight in weights)


def _open_gguf(path: Path, is_dummy: bool, context_tokens: int | None) -> _Source:
    header = read_model(path)
    config = gguf_config.model_config(header).with_values(**{SERVED_CONTEXT: context_tokens})
    model = find_architecture(config).build(config)
    if pooling := gguf_config.pooling(header):
        config.used["pooler pooling"] = pooling
        model = PoolingModel.of(model, pooling=pooling, head=model.embedding)
    weights = weights_of(model)
    tensors = {} if is_dummy else gguf_tensors.find_tensors(header, config, weights)
    find_more = partial(gguf_tensors.find_draft_tensors, header, config)
    return _Source(config, gguf_config.generation_config(header), model, weights, tensors, find_more)


def _open_folder(folder: Path, is_dummy: bool, context_tokens: int | None) -> _Source:
    if not (folder / "config.json").exists():
        raise SetupError(
            f"{folder} has no config.json. Give a model's folder in the transformers format, or a GGUF file."
        )
    config = HFConfig.read(folder / "config.json").with_values(**{SERVED_CONTEXT: context_tokens})
    architecture = find_architecture(config)

    def build(config: HFConfig) -> Decoder:
        return with_pooler(architecture.build(config), config)

    model, method = build(config), read_method(config)
    weights, tensors = weights_of(model), {}
    if not is_dummy:
        stored = _by_canonical_name(stored_tensors(folder, model.names), weights)
        # Qwen3-VL stores its experts either way round, and only their shapes tell which.
        experts = (weight for weight in weights if ".experts." in weight.name and weight.name in stored)
        if any(stored[weight.name].shape != weight.stored_shape for weight in experts):
            weights = weights_of(model := build(config := config.with_values(**{TRANSPOSED_EXPERTS: True})))
            stored = _by_canonical_name(stored_tensors(folder, model.names), weights)
        if model.head == model.embedding and (head := _module(stored, LM_HEAD)):
            # transformers ties to whichever of the two is stored, and does not tie two that differ.
            if not (embedding := _module(stored, model.embedding.name)):
                stored |= {_beside(model.embedding.name, leaf): tensor for leaf, tensor in head.items()}
            elif head.keys() != embedding.keys() or not all(head[leaf].has_values_of(embedding[leaf]) for leaf in head):
                config = config.with_values(tie_word_embeddings=False)
                weights = weights_of(model := build(config))
        tensors = {weight.name: find_tensor(StoredModule(folder, stored, weight), method) for weight in weights}

    def find_more(weights: list[Weight]) -> dict[str, Tensor]:
        named = _by_canonical_name(stored, weights)
        return {weight.name: find_tensor(StoredModule(folder, named, weight), method) for weight in weights}

    return _Source(config, _generation_config(config), model, weights, tensors, find_more, method)


def _by_canonical_name(stored: Mapping[str, StoredTensor], weights: Iterable[Weight]) -> dict[str, StoredTensor]:
    names = {LM_HEAD, *(each.name for each in weights)}
    return {canonical_part_name(name, names): tensor for name, tensor in stored.items()} | dict(stored)


def _beside(name: str, leaf: str) -> str:
    return f"{name.rpartition('.')[0]}.{leaf}"


def _module(stored: Mapping[str, StoredTensor], name: str) -> dict[str, StoredTensor]:
    """All that is stored for a weight, by the last part of each name."""
    return {leaf: stored[_beside(name, leaf)] for leaf in ("weight", *LEAVES) if _beside(name, leaf) in stored}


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
