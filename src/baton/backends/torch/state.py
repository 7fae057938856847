"""Reference implementations of paged attention, MLA and recurrent layers, for one segment at a time."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.runner import MAX_SLICE_SCORES
from baton.backends.torch import int8
from baton.core.step import NO_PAGE, Segment
from baton.layout import AttentionState, LatentState, PoolLayout, RecurrentState, uses_state_pages


class LayerPages:
    """One layer's part of the pool, as one sequence sees it."""

    def __init__(self, pool: Tensor, layout: PoolLayout, layer: int, segment: Segment) -> None:
        self._layout = pages = layout.pages
        self._state = state = pages.layers[layer]
        is_state = uses_state_pages(state)
        count = layout.state_count if is_state else layout.page_count
        all_pages = pool[layout.start_bytes(0, is_state) : layout.start_bytes(count, is_state)].view(count, -1)
        own_bytes = all_pages[:, pages.offset_bytes(layer) :][:, : state.heads * pages.head_bytes(state)]
        self._heads = own_bytes.view(count, state.heads, -1)  # [page][head][byte]
        self._table = segment.state_pages if is_state else segment.pages
        self._start, self._end = segment.start, segment.start + len(segment.tokens)
        self._draft_pages = segment.draft_state_pages
        self._first_key = pages.first_key(layer)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        scale: float,
        sinks: Tensor | None = None,
        is_causal: bool = True,
        radius: int | None = None,
    ) -> Tensor:
        """Without keys and values, those of the segment are in the pages already."""
        state = self._state
        assert isinstance(state, AttentionState)
        window = state.window or self._end
        keys, values = self._extend_both(keys, values, window)
        window, queries = window if radius is None else radius + 1, torch.unflatten(queries, 1, (-1, state.head_dim))
        return self._rotated(_attend(queries, keys, values, window, scale, sinks, is_causal)).flatten(1)

    def store(self, keys: Tensor, values: Tensor) -> Tensor:
        """The result is unused. It is there because `TorchOps._by_segment` joins the segments' results."""
        self._extend_both(keys, values, window=1)
        return keys

    def attend_to_latents(
        self, queries: Tensor, rotary_queries: Tensor, latents: Tensor, rotary_keys: Tensor, scale: float
    ) -> Tensor:
        state = self._state
        assert isinstance(state, LatentState)
        rotary_keys, latents = self._extend_both(rotary_keys, latents, self._end)
        keys = torch.cat([latents, rotary_keys], dim=2)
        halves = [
            self._rotated(torch.unflatten(queries, 1, (-1, state.rank))),
            torch.unflatten(rotary_queries, 1, (-1, state.rotary_dim)),
        ]
        return self._rotated(_attend(torch.cat(halves, dim=2), keys, latents, self._end, scale)).flatten(1)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        state = self._state
        assert isinstance(state, RecurrentState)
        kept = self._heads[:, :, : state.convolution_bytes].view(torch.float32)
        kept = torch.unflatten(kept, 2, (-1, state.channels))
        inputs = torch.cat([self._resume(kept).transpose(0, 1).flatten(1), x])
        for row, page in self._saving_rows().items():
            kept[page] = torch.unflatten(inputs[row + 1 : row + state.taps], 1, (state.heads, -1)).transpose(0, 1)
        return (inputs.unfold(0, state.taps, 1) * weight.T).sum(dim=2) + (0 if bias is None else bias)

    def scan(self, x: Tensor, strengths: Tensor, decays: Tensor, skip: Tensor | None) -> Tensor:
        """Mamba-2's scan if there is a `skip`, and otherwise the delta rule."""
        state = self._state
        assert isinstance(state, RecurrentState)
        shape = (state.values_per_head, state.key_dim, state.value_dim)
        kept = self._heads[:, :, state.convolution_bytes :].view(getattr(torch, self._layout.recurrent_dtype))
        kept = torch.unflatten(kept[:, :, : shape[0] * shape[1] * shape[2]], 2, shape)
        # All are [row][head][value head][1][dim], and a size of 1 where they have no such axis.
        heads = x.reshape(len(x), state.heads, 1, 1, -1)
        queries, keys, values = torch.split(heads, [state.key_dim, state.key_dim, shape[0] * shape[2]], dim=4)
        if skip is None:
            queries, keys = (y * torch.rsqrt(y.square().sum(dim=4, keepdim=True) + 1e-6) for y in (queries, keys))
            queries = queries * state.key_dim**-0.5
        values, strengths, decays = (
            y.reshape(len(x), state.heads, shape[0], 1, -1) for y in (values, strengths, decays)
        )
        matrices, saving_rows, outputs = self._resume(kept).float(), self._saving_rows(), []
        for row in range(len(x)):
            matrices = matrices * decays[row]
            change = values[row] - keys[row] @ matrices if skip is None else values[row]
            matrices = rounded(matrices + keys[row].mT * (change * strengths[row]), kept.dtype).float()
            outputs.append(queries[row] @ matrices)
            if row in saving_rows:
                kept[saving_rows[row]] = matrices.to(kept.dtype)
        return (torch.stack(outputs) + (0 if skip is None else values * skip.view(state.heads, -1, 1, 1))).flatten(1)

    def _extend_both(self, keys: Tensor | None, values: Tensor | None, window: int) -> tuple[Tensor, Tensor]:
        """`_extend` for keys and values, or for RoPE keys and latents."""
        state, page_size = self._state, self._layout.page_size
        if isinstance(state, LatentState):
            rows = torch.unflatten(self._kv_pages(state.rank + state.rotary_dim), 2, (page_size, -1))
            value_pages, key_pages = torch.split(rows.transpose(1, 2), [state.rank, state.rotary_dim], dim=3)
        else:
            assert isinstance(state, AttentionState)
            key_pages, value_pages = self._kv_pages(2 * state.head_dim).chunk(2, dim=2)
            key_pages = torch.unflatten(key_pages, 2, (-1, page_size)).permute(0, 3, 1, 2)  # [page][slot][head][dim]
            value_pages = torch.unflatten(value_pages, 2, (page_size, -1)).permute(0, 2, 1, 3)
        by_head = partial(torch.unflatten, dim=1, sizes=(state.heads, -1))
        keys = self._extend(key_pages, None if keys is None else by_head(keys), window, is_value=False)
        values = None if values is None else self._rotated(by_head(values))
        values = self._extend(value_pages, values, window, is_value=True)
        return keys[self._first_key :], values[self._first_key :]

    def _kv_pages(self, token_values: int) -> Tensor:
        """[page][head][value], after any header."""
        values = self._heads[:, :, self._layout.header_bytes :].view(getattr(torch, self._layout.dtype))
        return values[:, :, : token_values * self._layout.page_size]

    def _rotated(self, values: Tensor) -> Tensor:
        return int8.rotate_blocks(values) if self._layout.dtype == "int8" else values

    def _extend(self, pages: Tensor, rows: Tensor | None, window: int, is_value: bool) -> Tensor:
        """Stores any rows of the segment, and returns all rows from its first token's window onward."""
        positions = torch.arange(max(self._start - window + 1, 0), self._end, device=pages.device)
        table = torch.tensor(list(self._table), device=pages.device)[positions // self._layout.page_size]
        slots = positions % self._layout.page_size
        new = table[self._start - self._end :], slots[self._start - self._end :]
        if pages.dtype != torch.int8:
            if rows is not None:
                pages[new] = rounded(rows, pages.dtype)
            return pages[table, slots].float()
        page_size, header = self._layout.page_size, self._heads[:, :, : self._layout.header_bytes]
        # All are [page][slot][head][...].
        scales = header[:, :, : 4 * page_size].view(torch.float16).chunk(2, dim=2)[is_value].transpose(1, 2)[..., None]
        if is_value:
            if rows is not None:
                pages[new], scales[new] = int8.round_values(rows)
            return pages[table, slots] * scales[table, slots].float()
        outliers = torch.unflatten(header[:, :, 4 * page_size :], 2, (page_size, -1)).transpose(1, 2)
        if rows is not None:
            pages[new], scales[new], outliers[new] = int8.round_keys(rows)
        return int8.key_levels(pages[table, slots], outliers[table, slots]) * scales[table, slots].float()

    def _resume(self, kept: Tensor) -> Tensor:
        if self._start == 0:
            return torch.zeros_like(kept[0])
        return kept[self._table[(self._start - 1) // self._layout.page_size]]

    def _saving_rows(self) -> dict[int, int]:
        """Maps each row after which the recurrent state is saved to its state page."""
        page_size, end = self._layout.page_size, self._end - len(self._draft_pages)
        return {
            min((index + 1) * page_size, end) - 1 - self._start: self._table[index]
            for index in range(self._start // page_size, (end - 1) // page_size + 1)
            if self._table[index] != NO_PAGE and self._start < end
        } | dict(enumerate(self._draft_pages, end - self._start))


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x clamped to the finite range of `dtype`, and cast to it."""
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int,
    scale: float,
    sinks: Tensor | None = None,
    is_causal: bool = True,
) -> Tensor:
    """All are [token][head][dim], and the queries belong to the last keys."""
    positions = torch.arange(len(keys), device=keys.device)
    slice_rows = max(MAX_SLICE_SCORES // (queries.shape[1] * len(keys)), 1)
    if sinks is not None:  # a last key of zeros, whose score comes from the mask
        keys, values = (functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (keys, values))
    outputs = []
    for some_queries, own_positions in zip(
        torch.split(queries, slice_rows), torch.split(positions[-len(queries) :], slice_rows), strict=True
    ):
        ages = own_positions[:, None] - positions
        mask: Tensor | None = (ages >= 0) & (ages < window) if is_causal else None
        if not is_causal and window < len(positions):
            mask = ages.abs() < window
        if sinks is not None and mask is not None:
            scores = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([scores, sinks[:, None, None].expand(-1, len(ages), 1)], dim=2)
        attended = functional.scaled_dot_product_attention(
            some_queries.transpose(0, 1)[None],
            keys.transpose(0, 1)[None],
            values.transpose(0, 1)[None],
            attn_mask=mask,
            scale=scale,
            enable_gqa=True,
        )
        outputs.append(attended[0].transpose(0, 1))
    return torch.cat(outputs)
