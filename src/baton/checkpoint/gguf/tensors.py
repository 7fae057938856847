"""Finds each of a model's weights among a GGUF file's tensors, and undoes what llama.cpp's converter did to it."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.gguf.config import ROPE_DIVISORS
from baton.checkpoint.gguf.header import Header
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
_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
# By transformers' name for a module, within its layer.
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    **{f"self_attn.{name}_layernorm": f"attn_{name}_norm" for name in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"mlp.shared_expert{s}.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down") for s in ("", "s")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_PARAMETERS = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}


def find_tensors(header: Header, config: HFConfig, weights: Iterable[Weight]) -> dict[str, Tensor]:
    finder, tensors = _Finder(header, config.unrecorded), {}
    for weight in weights:
        if weight.name not in tensors:
            tensors[weight.name] = finder.find(weight)
    finder.check_all_found()
    return tensors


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


class _Finder:
    def __init__(self, header: Header, config: HFConfig) -> None:
        self._stored, self._config = header.tensors, config
        self._architecture = header.metadata.values["general.architecture"]
        self._unused = dict.fromkeys(header.tensors.keys() - {ROPE_DIVISORS})

    def find(self, weight: Weight) -> Tensor:
        layer = _LAYER.fullmatch(weight.name)
        prefix, local = (f"blk.{layer[1]}.", layer[2]) if layer else ("", weight.name)
        if expert := _EXPERT.fullmatch(local):
            return self._expert(prefix, expert[2], int(expert[1]), weight.stored_shape)
        name, shape = self._own_name(local), weight.stored_shape
        if weight.is_transposed:
            return TransposedTensor(self._tensor(prefix + name, shape[::-1]))
        if name == "attn_kv_b.weight" and prefix + name not in self._stored:
            return self._latent_expansion(prefix, shape)
        if name == "ssm_in.weight" and prefix + name not in self._stored:
            return self._recurrent_inputs(prefix, shape)
        tensor = self._tensor(prefix + name, shape)
        if name == "ssm_a":
            return ComputedTensor(_log_of_negated, tensor)
        if weight.shift:
            return ComputedTensor(lambda values: values.astype(np.float32) - np.float32(weight.shift), tensor)
        if self._architecture == "llama" and name.startswith(("attn_q.", "attn_k.")):
            # llama.cpp rotates adjacent pairs of a head, where transformers rotates its two halves.
            order = np.arange(shape[0]).reshape(-1, self._config.count("head_dim") // 2, 2).transpose(0, 2, 1)
            return PermutedTensor(order.ravel(), (tensor, shape[0]))
        return tensor

    def check_all_found(self) -> None:
        """A tensor that is left over belongs to a variant of the architecture, whose answers would be wrong."""
        for name in sorted(self._unused):
            block = _BLOCK.match(name)
            is_draft_layer = block and int(block[1]) >= self._config.count("num_hidden_layers")
            if not is_draft_layer and not name.endswith(".input_scale"):
                raise SetupError(
                    f"{self._config.source} has the tensor {name!r}, which Baton's {self._architecture} models do not "
                    "have. Use a file of the plain architecture, or the model's safetensors checkpoint."
                )

    def _own_name(self, local: str) -> str:
        module, _, leaf = local.rpartition(".")
        if module == "post_attention_layernorm" and self._architecture in ("gemma3", "qwen3next"):
            return f"post_attention_norm.{leaf}"
        return _PARAMETERS.get(local) or f"{_MODULES[module]}.{leaf}"

    def _expert(self, prefix: str, role: str, index: int, shape: Shape) -> Tensor:
        """A layer's experts are stacked, and each one's gate and up may be too."""
        (outputs, inputs), count = shape, self._config.count("num_experts")
        is_fused = role != "down" and f"{prefix}ffn_gate_up_exps.weight" in self._stored
        name = f"{prefix}ffn_{'gate_up' if is_fused else role}_exps.weight"
        stack = self._checked(name, (count, outputs * (1 + is_fused), inputs))
        stack = stack._replace(shape=(math.prod(stack.shape[:-1]), inputs))
        first = (2 * index + (role == "up") if is_fused else index) * outputs
        scales = self._scales(name, count)
        return as_tensor(stack.rows(first, outputs), scales and scales.rows(index, 1))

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
        if [size for size in stored.shape if size > 1] != [size for size in shape if size > 1]:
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
