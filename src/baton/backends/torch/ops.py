"""The ops for one step. They are written to be plainly right, since every kernel is tested against them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.ops import Activation, Expert, Projection, Routing, Weight
from baton.backends.torch import int8
from baton.backends.torch.collectives import Collectives
from baton.backends.torch.state import LayerPages
from baton.core.step import StepPlan
from baton.layout import PoolLayout, RecurrentState

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class TorchOps:
    def __init__(
        self,
        plan: StepPlan,
        weight: Callable[[Weight], Tensor],
        pool: Tensor,
        layout: PoolLayout,
        is_int8: bool,
        collectives: Collectives,
    ) -> None:
        self._plan = plan
        self._weight = weight
        self._pool = pool
        self._layout = layout
        self._is_int8 = is_int8
        self._collectives = collectives
        self._positions = [segment.start + i for segment in plan.segments for i in range(len(segment.tokens))]
        self.hidden_states = torch.empty(len(plan.readouts), 0)

    def embed(self, table: Weight, scale: float = 1.0, first_token: int = 0) -> Tensor:
        indices = [token - first_token for segment in self._plan.segments for token in segment.tokens]
        own_rows = [row for row, index in enumerate(indices) if 0 <= index < table.shape[0]]
        rows = torch.zeros(len(indices), table.shape[1])
        rows[own_rows] = self._rows_of(table, [indices[row] for row in own_rows]) * scale
        first_row = 0
        for segment in self._plan.segments:
            if segment.embeddings:
                given = torch.frombuffer(bytearray(segment.embeddings), dtype=torch.float32).view(-1, table.shape[1])
                rows[first_row : first_row + len(given)] = 0 if first_token else given
            first_row += len(segment.tokens)
        return rows

    def embed_positions(self, table: Weight) -> Tensor:
        return self._rows_of(table, self._positions)

    def rms_norm(self, x: Tensor, scale: Weight, epsilon: float) -> Tensor:
        runs = torch.unflatten(x, 1, (-1, scale.shape[0]))
        return (runs * torch.rsqrt(runs.square().mean(dim=2, keepdim=True) + epsilon) * self._weight(scale)).flatten(1)

    def layer_norm(self, x: Tensor, scale: Weight, bias: Weight, epsilon: float) -> Tensor:
        return functional.layer_norm(x, scale.shape, self._weight(scale), self._weight(bias), epsilon)

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        if self._is_rounded(projections[0].weight):
            x = int8.round_inputs(x)
        outputs = [
            functional.linear(x, self._weight(weight), None if bias is None else self._weight(bias))
            for weight, bias in projections
        ]
        y = torch.cat(outputs, dim=1)
        return y if add is None else y + add

    def gated_linear(self, x: Tensor, gate: Projection, up: Projection, activation: Activation = "silu") -> Tensor:
        return self.gate(self.linear(x, up), self.linear(x, gate), activation)

    def head_linear(self, x: Tensor, weight: Weight, heads: int) -> Tensor:
        by_head = torch.unflatten(self._weight(weight), 0, (heads, -1))
        return torch.einsum("rhi,hoi->rho", torch.unflatten(x, 1, (heads, -1)), by_head).flatten(1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return x * self.activate(gates, activation)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def rotary_angles(self, frequencies: Sequence[float], scale: float = 1.0) -> Tensor:
        angles = torch.outer(torch.tensor(self._positions, dtype=torch.float32), torch.tensor(frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=2)
        half = cos.shape[2]
        a, b, rest = torch.split(torch.unflatten(x, 1, (-1, head_dim)), [half, half, head_dim - 2 * half], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float) -> Tensor:
        return self._by_segment(partial(LayerPages.attend, scale=scale), layer, queries, keys, values)

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, latents: Tensor, rotary_keys: Tensor, layer: int, scale: float
    ) -> Tensor:
        attend = partial(LayerPages.attend_to_latents, scale=scale)
        return self._by_segment(attend, layer, queries, rotary_queries, latents, rotary_keys)

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        scores = logits.softmax(dim=1) if routing.scoring == "softmax" else logits.sigmoid()
        merits = scores if routing.bias is None else scores + self._weight(routing.bias)
        groups = torch.unflatten(merits, 1, (routing.groups, -1))
        best_groups = _best(groups.topk(routing.scores_per_group).values.sum(dim=2), routing.top_groups)
        handicaps = torch.full(groups.shape[:2], -torch.inf).scatter(1, best_groups, 0)
        chosen = _best((groups + handicaps[:, :, None]).flatten(1), routing.top_k).sort().values
        weights = scores.gather(1, chosen)
        if routing.normalizes:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        return torch.cat([chosen.float(), weights * routing.scale], dim=1)

    def experts(
        self, x: Tensor, routes: Tensor, experts: Sequence[Expert], add: Tensor | None, first: int = 0
    ) -> Tensor:
        chosen, weights = routes.chunk(2, dim=1)
        total = torch.zeros(len(x), experts[0].down.shape[0]) if add is None else add.clone()
        for index, (gate, up, down) in enumerate(experts, first):
            rows, places = torch.where(chosen == index)
            if len(rows):
                output = self.linear(self.gated_linear(x[rows], Projection(gate), Projection(up)), Projection(down))
                total[rows] += output * weights[rows, places, None]
        return total

    def short_convolution(self, x: Tensor, weight: Weight, layer: int) -> Tensor:
        return self._by_segment(partial(LayerPages.convolve, weight=self._weight(weight)), layer, x)

    def gated_delta(self, x: Tensor, write: Tensor, step: Tensor, rate: Weight, bias: Weight, layer: int) -> Tensor:
        if not self._plan.segments:
            state = self._layout.pages.layers[layer]
            assert isinstance(state, RecurrentState)
            return torch.empty(0, step.shape[1] * state.value_dim)
        decays = torch.exp(-self._weight(rate).exp() * functional.softplus(step + self._weight(bias)))
        return self._by_segment(LayerPages.apply_delta_rule, layer, x, write.sigmoid(), decays)

    def readout_rows(self, x: Tensor) -> Tensor:
        return x[[readout.row for readout in self._plan.readouts]]

    def report_hidden_state(self, x: Tensor) -> None:
        self.hidden_states = x

    def all_reduce(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        total = self._collectives.all_reduce(x)
        return total if add is None else total + add

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return self._collectives.gather_columns(x, widths)

    def gather_rows(self, x: Tensor) -> Tensor:
        return self._collectives.gather_rows(x)

    def scatter_rows(self, x: Tensor, own: Tensor) -> Tensor:
        return self._collectives.scatter_rows(x, own)

    def send(self, x: Tensor) -> None:
        self._collectives.send(x)

    def receive(self, width: int) -> Tensor:
        return self._collectives.receive(len(self._positions), width)

    def _is_rounded(self, matrix: Weight) -> bool:
        return self._is_int8 and not matrix.keeps_precision

    def _rows_of(self, table: Weight, rows: list[int]) -> Tensor:
        found = self._weight(table)[rows]
        return int8.restore(found, table.shape[1]) if self._is_rounded(table) else found

    def _by_segment(self, op: Callable[..., Tensor], layer: int, *inputs: Tensor) -> Tensor:
        if not (segments := self._plan.segments):
            return inputs[0]
        pieces = [torch.split(x, [len(segment.tokens) for segment in segments]) for x in inputs]
        return torch.cat(
            [
                op(LayerPages(self._pool, self._layout, layer, segment), *rows)
                for segment, *rows in zip(segments, *pieces, strict=True)
            ]
        )


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.sort(descending=True, stable=True).indices[:, :count]
