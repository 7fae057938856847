"""`TorchOps` with Triton kernels for the hot ops. Dense GEMMs and rare ops stay with PyTorch."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from baton.backends.torch.kernels import quantized
from baton.backends.torch.kernels.activation import gate
from baton.backends.torch.kernels.attention import KeySplits, attend, split_keys
from baton.backends.torch.kernels.deferred import Rotated, Sum, plain
from baton.backends.torch.kernels.experts import apply_experts
from baton.backends.torch.kernels.hidden_states import store_hidden_states
from baton.backends.torch.kernels.int8_kv import rotate_heads
from baton.backends.torch.kernels.norm import add_and_norm
from baton.backends.torch.kernels.pages import Pages, layer_pages
from baton.backends.torch.kernels.recurrent import convolve, scan
from baton.backends.torch.kernels.rotary import rotate_and_store
from baton.backends.torch.kernels.routing import route
from baton.backends.torch.ops import Gather, TorchOps
from baton.backends.torch.packed import Matrix, PackedMatrix
from baton.layout import AttentionState, LatentState, RecurrentState
from baton.ops.protocol import Activation, Expert, Gating, Projection, Routing, Weight


class TritonOps(TorchOps):
    """No op reads a device value on the host, so a CUDA graph can capture a whole step."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return Sum.of(torch.add, plain(x), plain(y) if scale == 1 else y * scale)

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        y = super().linear(x, *projections)
        return y if add is None else self.add(y.to(self._weights.dtype), add)

    def rms_norm(self, x: Tensor, scale: Weight | None, epsilon: float, group: int | None = None) -> Tensor:
        if scale is None or group not in (None, scale.shape[0]):
            return super().rms_norm(x, scale, epsilon, group)
        if isinstance(x, Sum) and x.inputs:
            total, normed = add_and_norm(x.inputs[0], x.inputs[1], self._weights.vector(scale), epsilon)
            x.settle(total)
            return normed
        return add_and_norm(plain(x), None, self._weights.vector(scale), epsilon)[1]

    def gate(self, x: Tensor, gates: Tensor, activation: Gating) -> Tensor:
        return gate(plain(x), plain(gates), activation)

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        return Rotated.of(partial(super().rotary, head_dim=head_dim), plain(x), angles)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float, sinks: Weight | None = None
    ) -> Tensor:
        return self._attend(None, queries, keys, values, layer, scale, self._vector(sinks))

    def shared_attention(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        return self._read_pages(plain(queries), None, layer, scale, None) if self._batch.rows else queries

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, latents: Tensor, rotary_keys: Tensor, layer: int, scale: float
    ) -> Tensor:
        return self._attend(queries, rotary_queries, rotary_keys, latents, layer, scale)

    def store_kv(self, keys: Tensor, values: Tensor, layer: int) -> None:
        if self._batch.rows:
            self._write_pages(keys := plain(keys), keys, values, None, layer)

    def store_hidden_states(self, x: Tensor, layer: int) -> None:
        if self._batch.rows:
            dtype = self._layout.pages.dtype_of(self._layout.pages.layers[layer])
            store_hidden_states(plain(x), self._pages(layer, dtype), self._batch)

    def _multiply(self, x: Tensor, matrices: Sequence[Matrix], bias: Tensor | None) -> Tensor:
        if not any(isinstance(each, PackedMatrix) for each in matrices):
            return super()._multiply(x, matrices, bias)
        x = plain(x)
        parts = [quantized.multiply(x, each) if isinstance(each, PackedMatrix) else x @ each.T for each in matrices]
        y = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return y if bias is None else y.add_(bias)

    def _rows_of(self, table: Weight, rows: Tensor) -> Tensor:
        [matrix] = self._weights.matrices(table)
        if isinstance(matrix, PackedMatrix):
            return quantized.gather(matrix, rows, rows.new_empty(len(rows), matrix.inputs, dtype=self._weights.dtype))
        return super()._rows_of(table, rows)

    def _choose_experts(self, logits: Tensor, routing: Routing) -> Tensor:
        return route(plain(logits), self._vector(routing.bias), routing)

    def _apply_experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Sequence[Expert],
        activation: Gating,
        add: Tensor | None,
        first: int,
        gather: Gather,
    ) -> Tensor:
        if not len(x):  # on every rank of the expert group, so none waits in `gather`
            return x.new_empty(0, experts[0].down.outputs)
        stack, add = self._weights.experts(experts), None if add is None else plain(add)
        return apply_experts(plain(x), plain(routes), stack, experts[0].up.outputs, activation, add, first, gather)

    def short_convolution(
        self, x: Tensor, weight: Weight, layer: int, bias: Weight | None = None, activation: Activation = "silu"
    ) -> Tensor:
        state, pages = self._layout.pages.layers[layer], self._pages(layer, "float32")
        assert isinstance(state, RecurrentState)
        return convolve(
            plain(x), self._weights.vector(weight), self._vector(bias), activation, pages, self._batch, state
        )

    def _scan(
        self, x: Tensor, write: Tensor | None, step: Tensor, rate: Weight, bias: Weight, skip: Weight | None, layer: int
    ) -> Tensor:
        state = self._layout.pages.layers[layer]
        assert isinstance(state, RecurrentState)
        pages = self._pages(layer, self._layout.pages.recurrent_dtype, state.convolution_bytes)
        vectors = self._weights.vector(rate), self._weights.vector(bias), self._vector(skip)
        return scan(plain(x), None if write is None else plain(write), plain(step), *vectors, pages, self._batch, state)

    def _attend(
        self,
        latent_queries: Tensor | None,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: int,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """In an MLA layer, `queries` and `keys` are the RoPE parts."""
        if not self._batch.rows:
            return queries if latent_queries is None else latent_queries
        queries, keys, angles = _unwrap_rope(queries, keys)
        rotated = self._write_pages(queries, keys, values, angles, layer)
        if latent_queries is None:
            return self._read_pages(rotated, None, layer, scale, sinks)
        return self._read_pages(plain(latent_queries), rotated, layer, scale, None)

    def _write_pages(self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor | None, layer: int) -> Tensor:
        state, pages = self._layout.pages.layers[layer], self._pages(layer, self._layout.pages.dtype)
        assert isinstance(state, AttentionState | LatentState)
        values = rotate_heads(values, values.shape[1] // state.heads) if pages.header_bytes else plain(values)
        return rotate_and_store(queries, keys, values, angles, pages, self._batch, state)

    def _read_pages(
        self, queries: Tensor, rotary_queries: Tensor | None, layer: int, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """int8 values are stored rotated. So are MLA's latents, which are keys too."""
        state, pages = self._layout.pages.layers[layer], self._pages(layer, self._layout.pages.dtype)
        assert isinstance(state, AttentionState | LatentState)
        if pages.header_bytes and isinstance(state, LatentState):
            queries = rotate_heads(queries, state.rank).to(queries.dtype)
        output = attend(queries, rotary_queries, pages, self._batch, state, scale, sinks, self._key_splits)
        head_dim = state.rank if isinstance(state, LatentState) else state.head_dim
        return rotate_heads(output, head_dim).to(output.dtype) if pages.header_bytes else output

    @cached_property
    def _key_splits(self) -> Callable[[int, int, int], KeySplits]:
        return cache(partial(split_keys, self._batch))

    def _pages(self, layer: int, dtype: str, skip_bytes: int = 0) -> Pages:
        self.await_layer(layer)
        return layer_pages(self._pool, self._layout, self._batch, layer, dtype, skip_bytes)


def _unwrap_rope(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Unwraps a pending RoPE into queries, keys and angles. The angles are None if there is nothing to fuse."""
    if isinstance(queries, Rotated) and isinstance(keys, Rotated) and queries.inputs and keys.inputs:
        (raw_queries, angles), (raw_keys, key_angles) = queries.inputs, keys.inputs
        if angles is key_angles:
            return raw_queries, raw_keys, angles.contiguous()
    return plain(queries), plain(keys), None
