"""Finds each of a model's weights among a GGUF file's tensors, and undoes what llama.cpp's converter did to it."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.gguf.architectures import LONGROPE_DIVISORS, ROPE_DIVISORS
from baton.checkpoint.gguf.header import Header
from baton.checkpoint.gguf.names import NUMBERED_ROLES, gguf_name
from baton.checkpoint.gguf.types import TYPES_BY_NAME
from baton.checkpoint.stored import FP8_DTYPE, StoredTensor
from baton.checkpoint.tensors import (
    Arrays,
    ComputedTensor,
    DenseTensor,
    PermutedTensor,
    QuantizedTensor,
    Rows,
    Tensor,
    TransposedTensor,
)
from baton.errors import SetupError
from baton.models.config import HFConfig
from baton.ops.elementary import log
from baton.ops.formats import BLOCK_DEPTH, FACTOR_DTYPES, Factor, QuantizedRows
from baton.ops.weights import Shape, Weight

_LAYER = re.compile(r"(?:model\.layers|h)\.(\d+)\.(.*)")
_EXPERT = re.compile(r"(?:\w+\.)?experts\.(\d+)\.(\w+?)(?:_proj)?\.(weight|bias)")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
# llama.cpp rotates adjacent pairs of a head in these, where transformers rotates its two halves.
_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
# Qwen3.5's projections that may share a tensor, by that tensor's name.
_JOINED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}


def find_tensors(header: Header, config: HFConfig, weights: Iterable[Weight]) -> dict[str, Tensor]:
    finder, tensors = _Finder(header, config.unrecorded), {}
    for weight in weights:
        if weight.name not in tensors:
            tensors[weight.name] = finder.find(weight)
    finder.check_all_found()
    return tensors


def find_draft_tensors(header: Header, config: HFConfig, weights: Iterable[Weight]) -> dict[str, Tensor]:
    finder = _Finder(header, config.unrecorded)
    return {weight.name: finder.find(weight) for weight in weights}


class _BlockTensor(QuantizedTensor):
    def _unpack(self, arrays: Arrays, rows: Rows) -> QuantizedRows:
        kind = TYPES_BY_NAME[self.format.name]
        assert kind.unpack is not None
        is_run = bool(np.all(np.diff(rows) == 1))  # which need not be copied
        stored = arrays[""][rows[0] : rows[-1] + 1] if is_run else arrays[""][rows]
        codes, *factors = kind.unpack(stored.view(kind.block).reshape(-1))
        if len(factors) < len(self.format.factors):
            scale = arrays[".scale"].flat[0] if ".scale" in arrays else 1
            factors.append(np.full((len(rows), -(-self.shape[1] // BLOCK_DEPTH)), scale, np.float32))
        numbers = [
            np.ascontiguousarray(each).view(FACTOR_DTYPES[factor.type]).reshape(len(rows), -1)
            for factor, each in zip(self.format.factors, factors, strict=True)
        ]
        return QuantizedRows(self.format, codes.reshape(len(rows), -1), numbers)


@dataclass(frozen=True)
class _ReorderedBlockTensor(_BlockTensor):
    order: Rows

    def input_order(self) -> Rows:
        return self.order


def _with_columns(tensor: Tensor, places: Rows) -> Tensor:
    """Blocks cannot be cut, so a quantized matrix keeps its columns and has its inputs reordered."""
    if not isinstance(tensor, _BlockTensor):
        return ComputedTensor(lambda values: values[:, places], tensor)
    return _ReorderedBlockTensor(
        tensor.parts, tensor.shape, replace(tensor.format, is_reordered=True), np.argsort(places)
    )


class _Finder:
    def __init__(self, header: Header, config: HFConfig) -> None:
        self._stored, self._config = header.tensors, config
        self._architecture = header.metadata.values["general.architecture"]
        self._unused = dict.fromkeys(header.tensors.keys() - {ROPE_DIVISORS, *LONGROPE_DIVISORS.values()})

    def find(self, weight: Weight) -> Tensor:
        layer = _LAYER.fullmatch(weight.name)
        prefix, local = (f"blk.{layer[1]}.", layer[2]) if layer else ("", weight.name)
        if expert := _EXPERT.fullmatch(local):
            role = NUMBERED_ROLES.get(expert[2], expert[2])
            return self._expert_part(prefix, role, int(expert[1]), expert[3], weight)
        if local.startswith("shared_mlp."):
            return self._granite_mlp(prefix, "input" in local, weight.stored_shape)
        name, shape = gguf_name(self._architecture, local), weight.stored_shape
        if weight.is_transposed:
            return TransposedTensor(self._tensor(prefix + name, shape[::-1]))
        if name == "attn_kv_b.weight" and prefix + name not in self._stored:
            return self._latent_expansion(prefix, shape)
        if name == "ssm_in.weight" and prefix + name not in self._stored:
            return self._recurrent_inputs(prefix, shape)
        is_tiled = local.startswith("linear_attn.") and self._architecture.startswith("qwen35")
        tensor = self._tiled(prefix, name, shape) if is_tiled else self._tensor(prefix + name, shape)
        if name == "ssm_a":
            return ComputedTensor(_log_of_negated, tensor)
        if weight.shift:
            return ComputedTensor(lambda values: values.astype(np.float32) - np.float32(weight.shift), tensor)
        if self._architecture in _INTERLEAVED_ROPE and name.startswith(("attn_q.", "attn_k.")):
            order = np.arange(shape[0]).reshape(-1, self._config.count("head_dim") // 2, 2).transpose(0, 2, 1)
            return PermutedTensor(order.ravel(), (tensor, shape[0]))
        return tensor

    def check_all_found(self) -> None:
        """A tensor that is left over belongs to a variant of the architecture, whose answers would be wrong."""
        for name in sorted(self._unused):
            block = _BLOCK.match(name)
            is_draft_layer = block and int(block[1]) >= self._config.count("num_hidden_layers")
            # Gemma 4's layers that share another's KV were published with projections for their own.
            is_spare = self._architecture == "gemma4" and re.search(r"\.attn_(k|v|k_norm)\.weight$", name)
            is_head = name == "output.weight"  # which an embedding model does not use
            if not (is_draft_layer or is_spare or is_head) and not name.endswith(".input_scale"):
                raise SetupError(
                    f"{self._config.source} has the tensor {name!r}, which Baton's {self._architecture} models do not "
                    "have. Use a file of the plain architecture, or the model's safetensors checkpoint."
                )

    def _expert_part(self, prefix: str, role: str, index: int, leaf: str, weight: Weight) -> Tensor:
        """gpt-oss's checkpoints have transposed matrices, and gate and up interleaved. A file has neither."""
        shape = weight.stored_shape[::-1] if weight.is_transposed else weight.stored_shape
        if role == "gate_up":
            rows = shape[0] // 2
            halves = [(self._expert(prefix, each, index, leaf, (rows, *shape[1:])), rows) for each in ("gate", "up")]
            tensor: Tensor = PermutedTensor(np.arange(2 * rows).reshape(2, rows).T.ravel(), *halves)
        else:
            tensor = self._expert(prefix, role, index, leaf, shape)
        return TransposedTensor(tensor) if weight.is_transposed else tensor

    def _expert(self, prefix: str, role: str, index: int, leaf: str, shape: Shape) -> Tensor:
        """A layer's experts are stacked, and each one's gate and up may be too."""
        (outputs, *inputs), count = shape, self._config.count("num_experts")
        is_fused = role != "down" and f"{prefix}ffn_gate_up_exps.{leaf}" in self._stored
        name = f"{prefix}ffn_{'gate_up' if is_fused else role}_exps.{leaf}"
        stack = self._checked(name, (count, outputs * (1 + is_fused), *inputs))
        stack = stack._replace(shape=(math.prod(stack.shape[:2]), *inputs))
        first = (2 * index + (role == "up") if is_fused else index) * outputs
        is_routing_scale = self._architecture == "gemma4" and role == "down"  # and so is applied by its router
        scales = None if is_routing_scale else self._scales(name, count)
        return as_tensor(stack.rows(first, outputs), scales and scales.rows(index, 1))

    def _granite_mlp(self, prefix: str, is_input: bool, shape: Shape) -> Tensor:
        name = f"{prefix}ffn_{{}}{'_shexp' * (self._config.count('num_experts', least=0) > 0)}.weight"
        if not is_input:
            return self._tensor(name.format("down"), shape)
        rows = shape[0] // 2
        halves = [(self._tensor(name.format(role), (rows, shape[1])), rows) for role in ("gate", "up")]
        return PermutedTensor(np.arange(2 * rows), *halves)

    def _tiled(self, prefix: str, name: str, shape: Shape) -> Tensor:
        """Qwen3.5's value heads go key head by key head. A file has each key head's first, then each one's second."""
        heads, value_heads = self._config.count("linear_num_key_heads"), self._config.count("linear_num_value_heads")
        value_dim = self._config.count("linear_value_head_dim")

        def places(length: int, width: int) -> Rows:
            """Where the file has each of `length` rows, of which the last are the value heads', `width` for each."""
            lead = length - value_heads * width
            tiles = np.arange(lead, length).reshape(-1, heads, width)
            return np.concatenate([np.arange(lead), tiles.transpose(1, 0, 2).ravel()])

        if name == "ssm_norm.weight":
            return self._tensor(prefix + name, shape)
        if name == "ssm_out.weight":
            tensor = self._tensor(prefix + name, shape)
            return tensor if heads == value_heads else _with_columns(tensor, places(shape[1], value_dim))
        order, stored_shape = places(shape[0], 1 if shape[0] == value_heads else value_dim), shape
        for joined, parts in _JOINED.items():
            if name in parts and (stored := self._stored.get(prefix + joined)):
                other_rows = value_heads if shape[0] == value_heads else value_heads * value_dim
                rows = shape[0] + other_rows if name == parts[0] else stored.shape[0]
                name, stored_shape, order = (
                    joined,
                    (rows, shape[1]),
                    order + (0 if name == parts[0] else max(rows - shape[0], 0)),
                )
                break
        return PermutedTensor(order, (self._tensor(prefix + name, stored_shape), stored_shape[0]))

    def _latent_expansion(self, prefix: str, shape: Shape) -> Tensor:
        """MLA's `kv_b_proj` is split into keys, which are transposed, and values."""
        heads, rank = self._config.count("num_attention_heads"), shape[1]
        keys = self._tensor(f"{prefix}attn_k_b.weight", (heads, rank, self._config.count("qk_nope_head_dim")))
        values = self._tensor(f"{prefix}attn_v_b.weight", (heads, self._config.count("v_head_dim"), rank))

        def join(keys: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
            halves = [keys.reshape(heads, rank, -1).transpose(0, 2, 1), values.reshape(heads, -1, rank)]
            return np.concatenate([half.astype(np.float32) for half in halves], axis=1).reshape(shape)

        return ComputedTensor(join, keys, values)

    def _recurrent_inputs(self, prefix: str, shape: Shape) -> Tensor:
        """`in_proj_qkvz` goes head by head. The file has all queries, all keys and all values, and the gates apart."""
        count = self._config.count
        heads, keys = count("linear_num_key_heads"), count("linear_num_key_heads") * count("linear_key_head_dim")
        values = count("linear_num_value_heads") * count("linear_value_head_dim")
        kinds = np.split(np.arange(shape[0]), [keys, 2 * keys, 2 * keys + values])
        pieces = [("attn_qkv", 2 * keys + values), ("attn_gate", values)]
        return PermutedTensor(
            np.hstack([kind.reshape(heads, -1) for kind in kinds]).ravel(),
            *((self._tensor(f"{prefix}{name}.weight", (rows, shape[1])), rows) for name, rows in pieces),
        )

    def _tensor(self, name: str, shape: Shape) -> Tensor:
        return as_tensor(self._checked(name, shape), self._scales(name, 1))

    def _scales(self, name: str, count: int) -> StoredTensor | None:
        """FP4 and FP8 tensors may have one more scale, for the whole of a matrix."""
        own = name.removesuffix("weight") + "scale"
        if own not in self._stored or self._stored[name].dtype not in ("NVFP4", FP8_DTYPE):
            return None
        if (scales := self._checked(own, (count,))).dtype != "F32":
            raise SetupError(f"In {scales.path}, {own} has the type {scales.dtype}, and not F32. Download it again.")
        return scales

    def _checked(self, name: str, shape: Shape) -> StoredTensor:
        if (stored := self._stored.get(name)) is None:
            raise SetupError(f"{self._config.source} lacks the tensor {name}. Download the model again.")
        found = [math.prod(stored.shape)] if len(shape) == 1 else stored.shape  # a norm's vector may be in groups
        if [size for size in found if size > 1] != [size for size in shape if size > 1]:
            raise SetupError(
                f"In {stored.path}, {name} has the shape {list(stored.shape)}, but the metadata implies {list(shape)}. "
                "Download the model again."
            )
        self._unused.pop(name, None)
        return stored._replace(shape=shape)


def as_tensor(stored: StoredTensor, scale: StoredTensor | None = None) -> Tensor:
    if (weight_format := TYPES_BY_NAME[stored.dtype].format) is None:
        return DenseTensor(stored)
    if scale or not weight_format.factors:
        weight_format = replace(
            weight_format, factors=(*weight_format.factors, Factor("scale", "float32", BLOCK_DEPTH))
        )
    shape = (math.prod(stored.shape[:-1]), stored.shape[-1])
    parts = {"": stored._replace(shape=shape)} | ({".scale": scale} if scale else {})
    matrix = _BlockTensor(parts, shape, weight_format)
    return matrix if shape == stored.shape else ComputedTensor(lambda values: values.reshape(stored.shape), matrix)


def _log_of_negated(values: NDArray[Any]) -> NDArray[np.float32]:
    """The file has -exp(A_log). One that has underflowed to 0 stands for a decay too slow to matter."""
    return np.array([log(max(-value, 1e-45)) for value in values.astype(float).tolist()], np.float32)
