"""The ops for one step. They are written to be plainly right, since every kernel is tested against them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.ops import Projection, Weight
from baton.backends.torch import int8
from baton.core.step import StepPlan
from baton.layout import PageLayout


def view_pages(pool: Tensor, layout: PageLayout, layer: int) -> tuple[Tensor, Tensor]:
    """One layer's keys and values in `pool`, [page][byte], each seen as [page][slot][head][dim]."""
    state = layout.layers[layer]
    start, end = layout.layer_offsets_bytes[layer : layer + 2]
    heads = pool[:, start:end].view(getattr(torch, layout.dtype)).view(len(pool), state.kv_heads, 2, -1)
    keys = heads[:, :, 0].view(len(pool), -1, state.head_dim, layout.page_size)
    values = heads[:, :, 1].view(len(pool), -1, layout.page_size, state.head_dim)
    return keys.permute(0, 3, 1, 2), values.permute(0, 2, 1, 3)


class TorchOps:
    def __init__(
        self, plan: StepPlan, weight: Callable[[Weight], Tensor], pool: Tensor, layout: PageLayout, is_int8: bool
    ) -> None:
        self._plan = plan
        self._weight = weight
        self._pool = pool
        self._layout = layout
        self._is_int8 = is_int8
        self.hidden_states = torch.empty(len(plan.readouts), 0)

    def embed(self, table: Weight) -> Tensor:
        rows = self._weight(table)[[token for segment in self._plan.segments for token in segment.tokens]]
        rows = int8.restore(rows, table.shape[1]) if self._is_int8 else rows
        first_row = 0
        for segment in self._plan.segments:
            if segment.embeddings:
                given = torch.frombuffer(bytearray(segment.embeddings), dtype=torch.float32).view(-1, table.shape[1])
                rows[first_row : first_row + len(given)] = given
            first_row += len(segment.tokens)
        return rows

    def rms_norm(self, x: Tensor, scale: Weight, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(dim=1, keepdim=True) + epsilon) * self._weight(scale)

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        if self._is_int8:
            x = int8.round_inputs(x)
        outputs = [
            functional.linear(x, self._weight(weight), None if bias is None else self._weight(bias))
            for weight, bias in projections
        ]
        y = torch.cat(outputs, dim=1)
        return y if add is None else y + add

    def gated_linear(self, x: Tensor, gate: Projection, up: Projection) -> Tensor:
        return functional.silu(self.linear(x, gate)) * self.linear(x, up)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def rotary_angles(self, frequencies: Sequence[float]) -> Tensor:
        positions = [segment.start + i for segment in self._plan.segments for i in range(len(segment.tokens))]
        angles = torch.outer(torch.tensor(positions, dtype=torch.float32), torch.tensor(frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=2)
        a, b = x.reshape(len(x), -1, angles.shape[1]).chunk(2, dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).flatten(1)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, layer: int) -> Tensor:
        key_pages, value_pages = view_pages(self._pool, self._layout, layer)
        page_size, head_dim = self._layout.page_size, self._layout.layers[layer].head_dim
        queries, keys, values = (x.reshape(len(x), -1, head_dim) for x in (queries, keys, values))
        limit = torch.finfo(key_pages.dtype).max
        outputs = []
        first_row = 0
        for segment in self._plan.segments:
            rows = slice(first_row, first_row + len(segment.tokens))
            first_row = rows.stop
            positions = torch.arange(segment.start + len(segment.tokens))
            pages, slots = torch.tensor(list(segment.pages))[positions // page_size], positions % page_size
            new = slice(segment.start, None)
            key_pages[pages[new], slots[new]] = keys[rows].clamp(-limit, limit).to(key_pages.dtype)
            value_pages[pages[new], slots[new]] = values[rows].clamp(-limit, limit).to(value_pages.dtype)
            attended = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1)[None],
                key_pages[pages, slots].float().transpose(0, 1)[None],
                value_pages[pages, slots].float().transpose(0, 1)[None],
                attn_mask=positions <= positions[new, None],
                enable_gqa=True,
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def readout_rows(self, x: Tensor) -> Tensor:
        return x[[readout.row for readout in self._plan.readouts]]

    def report_hidden_state(self, x: Tensor) -> None:
        self.hidden_states = x
