"""`TorchOps` with Triton kernels for the hot ops. Dense GEMMs and rare ops stay with PyTorch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from baton.backends.torch.kernels.activation import gate
from baton.backends.torch.kernels.attention import attend
from baton.backends.torch.kernels.deferred import Rotated, Sum, plain
from baton.backends.torch.kernels.experts import apply_experts
from baton.backends.torch.kernels.norm import add_and_norm
from baton.backends.torch.kernels.pages import Pages, layer_pages
from baton.backends.torch.kernels.recurrent import convolve, scan
from baton.backends.torch.kernels.rotary import rotate_and_store
from baton.backends.torch.kernels.routing import route
from baton.backends.torch.ops import Gather, TorchOps
from baton.layout import AttentionState, LatentState, RecurrentState
from baton.ops.protocol import Activation, Expert, Gating, Projection, Routing, Weight


class TritonOps(TorchOps):
    """No op reads a device value on the host, so a CUDA graph can capture a whole step."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return Sum.of(torch.add, plain(x), plain(y) if scale == 1 else y * scale)

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        y = super().linear(x, *projections)
        return y if add is None else self.add(y, add)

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
        state, pages = self._layout.pages.layers[layer], self._pages(layer, self._layout.pages.dtype)
        assert isinstance(state, AttentionState)
        return attend(plain(queries), None, pages, self._batch, state, scale) if self._batch.rows else queries

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, latents: Tensor, rotary_keys: Tensor, layer: int, scale: float
    ) -> Tensor:
        return self._attend(queries, rotary_queries, rotary_keys, latents, layer, scale)

    def store_kv(self, keys: Tensor, values: Tensor, layer: int) -> None:
        state, pages = self._layout.pages.layers[layer], self._pages(layer, self._layout.pages.dtype)
        assert isinstance(state, AttentionState | LatentState)
        if self._batch.rows:
            rotate_and_store(keys := plain(keys), keys, plain(values), None, pages, self._batch, state)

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
        stack, prepare = self._weights.experts(experts), partial(self._input_for, experts[0].up.weight)
        add = None if add is None else plain(add)
        return apply_experts(
            plain(x), plain(routes), stack, experts[0].up.outputs, activation, add, first, prepare, gather
        )

    def short_convolution(
        self, x: Tensor, weight: Weight, layer: int, bias: Weight | None = None, activation: Activation = "silu"
    ) -> Tensor:
        if self._batch.has_draft_states:  # the kernels save a state only at a page's end
            return super().short_convolution(plain(x), weight, layer, bias, activation)
        state, pages = self._layout.pages.layers[layer], self._pages(layer, "float32")
        assert isinstance(state, RecurrentState)
        return convolve(
            plain(x), self._weights.vector(weight), self._vector(bias), activation, pages, self._batch, state
        )

    def _scan(
        self, x: Tensor, write: Tensor | None, step: Tensor, rate: Weight, bias: Weight, skip: Weight | None, layer: int
    ) -> Tensor:
        if self._batch.has_draft_states:
            return super()._scan(
                plain(x), None if write is None else plain(write), plain(step), rate, bias, skip, layer
            )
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
        state, pages = self._layout.pages.layers[layer], self._pages(layer, self._layout.pages.dtype)
        assert isinstance(state, AttentionState | LatentState)
        queries, keys, angles = _unwrap_rope(queries, keys)
        rotated = rotate_and_store(queries, keys, plain(values), angles, pages, self._batch, state)
        if latent_queries is None:
            return attend(rotated, None, pages, self._batch, state, scale, sinks)
        return attend(plain(latent_queries), rotated, pages, self._batch, state, scale)

    def _pages(self, layer: int, dtype: str, skip_bytes: int = 0) -> Pages:
        return layer_pages(self._pool, self._layout, self._batch, layer, dtype, skip_bytes)


def _unwrap_rope(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Unwraps a pending RoPE into queries, keys and angles. The angles are None if there is nothing to fuse."""
    if isinstance(queries, Rotated) and isinstance(keys, Rotated) and queries.inputs and keys.inputs:
        (raw_queries, angles), (raw_keys, key_angles) = queries.inputs, keys.inputs
        if angles is key_angles:
            return raw_queries, raw_keys, angles.contiguous()
    return plain(queries), plain(keys), None
