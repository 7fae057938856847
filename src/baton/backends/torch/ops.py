"""Reference implementations of the ops in plain PyTorch. They favour clarity, as kernels are tested against them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.torch import int8
from baton.backends.torch.adapters import RowGroupAdapters, StepAdapters
from baton.backends.torch.batch import DeviceBatch
from baton.backends.torch.collectives import Collectives
from baton.backends.torch.packed import Matrix
from baton.backends.torch.state import LayerPages, rounded
from baton.backends.torch.weights import DeviceWeights
from baton.layout import PoolLayout, RecurrentState
from baton.layout.parallel import ExpertShards
from baton.ops.protocol import Activation, ClampedSwiGLU, Expert, Gating, Pooling, Projection, Routing, Weight

Gather = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "gelu_erf": functional.gelu,
    "relu2": lambda x: functional.relu(x).square(),
    "tanh": torch.tanh,
    "identity": lambda x: x,
}


def are_rows_finite(x: Tensor) -> Tensor:
    """Two reductions, since `isfinite` would make copies as large as x."""
    return torch.maximum(x.amax(dim=1), -x.amin(dim=1)) < torch.inf


class Choices(NamedTuple):
    """A `route` op's output."""

    routes: Tensor
    expert_count: int
    is_for_sample_rows: bool


class TorchOps:
    """Runs one step. Tensors have the weights' dtype. RoPE angles, routes and the work within an op are float32."""

    def __init__(
        self, batch: DeviceBatch, weights: DeviceWeights, pool: Tensor, layout: PoolLayout, collectives: Collectives
    ) -> None:
        self.adapters: StepAdapters = RowGroupAdapters([], [])
        self.await_layer: Callable[[int], None] = lambda _: None  # called before a layer's pages are touched
        self.choices: list[Choices] = []
        self.stage_input: Tensor | None = None  # the launcher receives and sends these, outside any graph
        self.stage_output: Tensor | None = None
        self._has_sampled_rows = False
        self._batch = batch
        self._weights = weights
        self._pool = pool
        self._layout = layout
        self._collectives = collectives
        self.hidden_states = pool.new_empty(len(batch.sampled_rows), 0)
        self.finite_rows = pool.new_ones(batch.rows, dtype=torch.bool)

    def embed(self, table: Weight, scale: float = 1.0, first_token: int = 0, takes_given: bool = True) -> Tensor:
        indices = self._batch.tokens - first_token
        own_indices = indices.clamp(0, table.shape[0] - 1)
        rows = torch.where((own_indices == indices)[:, None], self._rows_of(table, own_indices) * scale, 0)
        for places, given in self._given(table.shape[1]) if takes_given else ():
            rows[places] = 0 if first_token else given[:, : table.shape[1]].to(rows)
        return rows

    def given_embeddings(self, first_column: int, width: int) -> Tensor:
        rows = self._pool.new_zeros(self._batch.rows, width, dtype=self._weights.dtype)
        for places, given in self._given(None):
            if given.shape[1] >= first_column + width:
                rows[places] = given[:, first_column : first_column + width].to(rows)
        return rows

    def _given(self, leading_width: int | None) -> Iterator[tuple[list[int], Tensor]]:
        """The step's rows that have embeddings, and those embeddings. Leading ones only if their width is known."""
        first_row = 0
        for segment in self._batch.plan.segments:
            if segment.embedded_rows or (segment.embeddings and leading_width):
                values = torch.frombuffer(bytearray(segment.embeddings), dtype=torch.float32)
                offsets = segment.embedded_rows or range(len(values) // (leading_width or 1))
                yield [first_row + offset for offset in offsets], values.view(len(offsets), -1)
            first_row += len(segment.tokens)

    def concatenate(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], dim=1)

    def embed_positions(self, table: Weight) -> Tensor:
        return self._rows_of(table, self._batch.positions)

    def embed_token_types(self, table: Weight) -> Tensor:
        return self._rows_of(table, self._batch.token_types)

    def rms_norm(self, x: Tensor, scale: Weight | None, epsilon: float, group: int | None = None) -> Tensor:
        groups = torch.unflatten(x.float(), 1, (-1, group or (scale.shape[0] if scale else x.shape[1])))
        normed = (groups * torch.rsqrt(groups.square().mean(dim=2, keepdim=True) + epsilon)).flatten(1)
        if scale:
            normed = (torch.unflatten(normed, 1, (-1, scale.shape[0])) * self._weights.vector(scale)).flatten(1)
        return normed.to(x.dtype)

    def layer_norm(self, x: Tensor, scale: Weight, bias: Weight | None, epsilon: float) -> Tensor:
        scales, biases = self._weights.vector(scale), self._vector(bias)
        return functional.layer_norm(x.float(), scale.shape, scales, biases, epsilon).to(x.dtype)

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        y = self._project(x, *projections)
        return y if add is None else (y + add).to(add.dtype)

    def gated_linear(self, x: Tensor, gate: Projection, up: Projection, activation: Activation = "silu") -> Tensor:
        gates, values = self._project(x, gate, up).chunk(2, dim=1)
        return self.gate(values, gates, activation)

    def head_linear(self, x: Tensor, weight: Weight, heads: int) -> Tensor:
        by_head = torch.unflatten(_dense(*self._weights.matrices(weight)), 0, (heads, -1))
        return torch.einsum("rhi,hoi->rho", torch.unflatten(x, 1, (heads, -1)), by_head).flatten(1)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def scale(self, x: Tensor, factor: Weight | float) -> Tensor:
        return (x * (self._weights.vector(factor) if isinstance(factor, Weight) else factor)).to(x.dtype)

    def scale_by_position(self, x: Tensor, growth: float, period: int) -> Tensor:
        return (x * (1 + growth * torch.log1p((self._batch.positions[:, None] // period).float()))).to(x.dtype)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def gate(self, x: Tensor, gates: Tensor, activation: Gating) -> Tensor:
        if isinstance(activation, ClampedSwiGLU):
            (alpha, limit), gates = activation, gates.clamp(max=activation.limit)
            return (x.clamp(-limit, limit) + 1) * gates * torch.sigmoid(alpha * gates)
        return (x * self.activate(gates, activation)).to(x.dtype)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def rotary_angles(self, frequencies: Sequence[float], scale: float = 1.0, axes: Sequence[int] = ()) -> Tensor:
        batch = self._batch
        positions = (
            batch.rotary_positions[:, self._weights.constants(axes).long()] if axes else batch.positions[:, None]
        )
        angles = positions.float() * self._weights.constants(frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=2)
        half = cos.shape[2]
        a, b, rest = torch.split(torch.unflatten(x, 1, (-1, head_dim)), [half, half, head_dim - 2 * half], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1).to(x.dtype)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float, sinks: Weight | None = None
    ) -> Tensor:
        attend = partial(LayerPages.attend, scale=scale, sinks=self._vector(sinks))
        return self._by_segment(attend, layer, queries, keys, values)

    def shared_attention(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        return self._by_segment(partial(LayerPages.attend, keys=None, values=None, scale=scale), layer, queries)

    def bidirectional_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float, radius: int | None = None
    ) -> Tensor:
        attend = partial(LayerPages.attend, scale=scale, is_causal=False, radius=radius)
        return self._by_segment(attend, layer, queries, keys, values)

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, latents: Tensor, rotary_keys: Tensor, layer: int, scale: float
    ) -> Tensor:
        attend = partial(LayerPages.attend_to_latents, scale=scale)
        return self._by_segment(attend, layer, queries, rotary_queries, latents, rotary_keys)

    def store_kv(self, keys: Tensor, values: Tensor, layer: int) -> None:
        self._by_segment(LayerPages.store, layer, keys, values)

    def store_hidden_states(self, x: Tensor, layer: int) -> None:
        rows, pages, slots = self._hidden_states_at(layer, self._batch.positions)
        rows[pages, slots] = rounded(x.float(), rows.dtype)

    def previous_hidden_states(self, layer: int) -> Tensor:
        positions = self._batch.positions
        rows, pages, slots = self._hidden_states_at(layer, (positions - 1).clamp(min=0))
        return torch.where(positions[:, None] > 0, rows[pages, slots], 0).to(self._weights.dtype)

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        routes = self._choose_experts(logits, routing)
        if routing.expert_scales:
            routes[:, routing.top_k :] *= self._weights.vector(routing.expert_scales)[routes[:, : routing.top_k].long()]
        self.choices.append(Choices(routes, logits.shape[1], self._has_sampled_rows))
        return routes

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Sequence[Expert],
        add: Tensor,
        shards: ExpertShards | None = None,
        activation: Gating = "silu",
    ) -> Tensor:
        if not shards:
            return self._apply_experts(x, routes, experts, activation, add, 0, lambda inner: inner)
        gather = partial(self._collectives.gather_expert_columns, shards)
        own = self._apply_experts(x, routes, experts, activation, None, shards.own.experts.start, gather)
        return self.add(add, self._collectives.sum_experts(shards, own, add))

    def short_convolution(
        self, x: Tensor, weight: Weight, layer: int, bias: Weight | None = None, activation: Activation = "silu"
    ) -> Tensor:
        convolve = partial(LayerPages.convolve, weight=self._weights.vector(weight), bias=self._vector(bias))
        return self.activate(self._by_segment(convolve, layer, x.float()), activation).to(x.dtype)

    def gated_delta(self, x: Tensor, write: Tensor, step: Tensor, rate: Weight, bias: Weight, layer: int) -> Tensor:
        return self._scan(x, write, step, rate, bias, None, layer)

    def selective_scan(self, x: Tensor, step: Tensor, rate: Weight, bias: Weight, skip: Weight, layer: int) -> Tensor:
        return self._scan(x, None, step, rate, bias, skip, layer)

    def sampled_rows(self, x: Tensor, pooling: Pooling = "last") -> Tensor:
        self.adapters.switch_to_sample_rows()
        self._has_sampled_rows = True
        self.finite_rows &= are_rows_finite(x)
        rows = self._batch.sampled_rows
        if pooling in ("last", "cls") or not len(rows):
            return x.index_select(0, rows - self._batch.positions[rows] if pooling == "cls" else rows)
        segments = torch.split(x.float(), [len(segment.tokens) for segment in self._batch.plan.segments])
        pooled = torch.stack([each.mean(dim=0) if pooling == "mean" else each.amax(dim=0) for each in segments])
        return pooled[self._batch.row_segments[rows]].to(x.dtype)

    def report_hidden_state(self, x: Tensor) -> None:
        self.hidden_states = x

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._collectives.all_reduce(x)

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return self._collectives.gather_columns(x, widths)

    def gather_rows(self, x: Tensor) -> Tensor:
        return self._collectives.gather_rows(x)

    def send(self, x: Tensor) -> None:
        self.stage_output = x.contiguous()

    def receive(self, width: int) -> Tensor:
        assert self.stage_input is not None
        return self.stage_input

    def _hidden_states_at(self, layer: int, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The layer as [page][slot][value], and each row's page and slot for its position."""
        self.await_layer(layer)
        layout, batch = self._layout.pages, self._batch
        state = layout.layers[layer]
        pages = self._pool[: self._layout.start_bytes(0, is_state=True)].view(self._layout.page_count, -1)
        own = pages[:, layout.offset_bytes(layer) :][:, : layout.head_bytes(state)]
        rows = torch.unflatten(own.view(getattr(torch, layout.dtype_of(state))), 1, (layout.page_size, -1))
        entries = batch.page_starts[batch.row_segments] + positions // layout.page_size
        return rows, batch.tables[entries], positions % layout.page_size

    def _vector(self, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self._weights.vector(weight)

    def _scan(
        self, x: Tensor, write: Tensor | None, step: Tensor, rate: Weight, bias: Weight, skip: Weight | None, layer: int
    ) -> Tensor:
        if not self._batch.rows:
            state = self._layout.pages.layers[layer]
            assert isinstance(state, RecurrentState)
            return x.new_empty(0, step.shape[1] * state.value_dim)
        times = functional.softplus(step + self._weights.vector(bias))
        decays = torch.exp(-self._weights.vector(rate).exp() * times)
        strengths = times if write is None else write.float().sigmoid()
        return self._by_segment(partial(LayerPages.scan, skip=self._vector(skip)), layer, x, strengths, decays)

    def _choose_experts(self, logits: Tensor, routing: Routing) -> Tensor:
        scores = logits.float().softmax(dim=1) if routing.scoring == "softmax" else logits.float().sigmoid()
        ranking = scores if routing.bias is None else scores + self._weights.vector(routing.bias)
        groups = torch.unflatten(ranking, 1, (routing.groups, -1))
        best_groups = _best(groups.topk(routing.scores_per_group).values.sum(dim=2), routing.top_groups)
        group_mask = groups.new_full(groups.shape[:2], -torch.inf).scatter(1, best_groups, 0)
        chosen = _best((groups + group_mask[:, :, None]).flatten(1), routing.top_k).sort().values
        weights = scores.gather(1, chosen)
        if routing.normalizes:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        return torch.cat([chosen.float(), weights * routing.scale], dim=1)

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
        """The sum over `experts`, whose indices start at `first`. `gather` completes each choice's inner columns."""
        chosen, weights = routes.chunk(2, dim=1)
        stack, (gate, up, down) = self._weights.experts(experts), experts[0]
        choices = [torch.where(chosen == first + index) for index in range(len(experts))]
        used = [(index, rows, places) for index, (rows, places) in enumerate(choices) if len(rows)]

        def multiply(x: Tensor, like: Projection, matrices: Matrix, biases: Tensor | None, index: int) -> Tensor:
            bias = None if biases is None else biases[index]
            return functional.linear(self._input_for(like.weight, x), _dense(matrices[index]), bias)

        inner = x.new_zeros(*chosen.shape, up.outputs)
        for index, rows, places in used:
            y = multiply(x[rows], up, stack.up, stack.up_bias, index)
            gates, values = y[:, : -up.outputs], y[:, -up.outputs :]
            inner[rows, places] = (
                self.gate(values, gates, activation) if gate else self.activate(y, cast(Activation, activation))
            )
        inner = torch.unflatten(gather(inner.flatten(0, 1)), 0, chosen.shape)
        total = routes.new_zeros(len(x), down.outputs) if add is None else add.to(routes, copy=True)
        for index, rows, places in used:
            output = multiply(inner[rows, places], down, stack.down, stack.down_bias, index)
            total[rows] += output * weights[rows, places, None]
        return total.to(x.dtype)

    def _project(self, x: Tensor, *projections: Projection) -> Tensor:
        matrices = self._weights.matrices(*(projection.weight for projection in projections))
        y = self._multiply(self._input_for(projections[0].weight, x), matrices, self._weights.bias(*projections))
        return self.adapters.apply(x, projections, y)

    def _multiply(self, x: Tensor, matrices: Sequence[Matrix], bias: Tensor | None) -> Tensor:
        matrix = _dense(*matrices)
        return functional.linear(x.to(matrix.dtype), matrix, bias)

    def _input_for(self, matrix: Weight, x: Tensor) -> Tensor:
        return int8.round_inputs(x) if self._weights.is_rounded(matrix) else x

    def _rows_of(self, table: Weight, rows: Tensor) -> Tensor:
        found = _dense(*self._weights.matrices(table)).index_select(0, rows)
        return int8.restore(found, table.shape[1]) if self._weights.is_rounded(table) else found

    def _by_segment(self, op: Callable[..., Tensor], layer: int, *inputs: Tensor) -> Tensor:
        if not (segments := self._batch.plan.segments):
            return inputs[0]
        self.await_layer(layer)
        pieces = [torch.split(x.float(), [len(segment.tokens) for segment in segments]) for x in inputs]
        outputs = [
            op(LayerPages(self._pool, self._layout, layer, segment), *rows)
            for segment, *rows in zip(segments, *pieces, strict=True)
        ]
        return torch.cat(outputs).to(inputs[0].dtype)


def _dense(matrix: Matrix) -> Tensor:
    assert isinstance(matrix, Tensor)  # only Triton's kernels are given packed weights
    return matrix


def _best(ranking: Tensor, count: int) -> Tensor:
    return ranking.sort(descending=True, stable=True).indices[:, :count]
