"""The device-side sampler: penalties, logit bias, grammar masks, top-k, top-p, min-p and logprobs.

The host reads nothing until the step has ended. With `SortingSelection`, this is the reference for the native sampler.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from baton.backends.torch.device import Device
from baton.core.step import LogprobOptions, Logprobs, SampleRow, StepResult

_LARGEST = torch.finfo(torch.float32).max
_SMALLEST = torch.finfo(torch.float32).tiny
_SLICE_ROWS = 256  # bounds the working memory, which is several copies of the logits
# Probabilities are summed as integers, since a GPU's float cumsum is neither monotonic nor deterministic.
WEIGHT_UNITS = 2.0**40


class LogitSelection(Protocol):
    """Finds the least logit that top-k or top-p keeps. Other arguments and the results are [row][1]."""

    def by_count(self, logits: Tensor, top_k: Tensor) -> Tensor: ...

    def by_weight(self, logits: Tensor, peak: Tensor, scale: Tensor, top_p: Tensor) -> Tensor: ...


class SortingSelection:
    def by_count(self, logits: Tensor, top_k: Tensor) -> Tensor:
        return logits.sort(dim=1, descending=True).values.gather(1, top_k.long() - 1)

    def by_weight(self, logits: Tensor, peak: Tensor, scale: Tensor, top_p: Tensor) -> Tensor:
        ranked = logits.sort(dim=1, descending=True).values
        running = _weigh(ranked, peak, scale).cumsum(dim=1)
        last_kept = torch.searchsorted(running, (top_p * running[:, -1:]).ceil().long())
        return ranked.gather(1, last_kept.clamp(max=logits.shape[1] - 1))


class Sampler:
    def __init__(self, device: Device, max_sample_rows: int, selection: LogitSelection) -> None:
        self._selection = selection
        self._device = device
        self._sampled_tokens = torch.zeros(max_sample_rows, dtype=torch.int32, device=device.torch)

    def fill_pending(self, tokens: Tensor) -> Tensor:
        """Replaces each `pending_token` with the previous step's sampled token, without a host sync."""
        sampled = self._sampled_tokens.index_select(0, (-1 - tokens).clamp(min=0))
        return torch.where(tokens < 0, sampled, tokens)

    def sample(
        self, logits: Tensor, hidden_states: Tensor, sample_rows: Sequence[SampleRow]
    ) -> Callable[[], StepResult]:
        """Queue the work, and return a function that reads its result once the device has done it."""
        chosen, reports = [], []
        for first in range(0, len(sample_rows), _SLICE_ROWS):
            rows = slice(first, min(first + _SLICE_ROWS, len(sample_rows)))
            some_logits = _finite(logits[rows].float())
            chosen.append(self._choose(some_logits, sample_rows[rows]))
            reports.append(self._report(some_logits, chosen[-1], hidden_states[rows], sample_rows[rows]))
        if chosen:  # written last, because the histories above may refer to the previous step's tokens
            self._sampled_tokens[: len(sample_rows)] = torch.cat(chosen)
        tokens = self._device.download(self._sampled_tokens[: len(sample_rows)])
        return lambda: StepResult(tokens.tolist(), [logprobs for report in reports for logprobs in report()])

    def _choose(self, logits: Tensor, sample_rows: Sequence[SampleRow]) -> Tensor:
        logits = self._forbid(self._add_biases(self._penalize(logits, sample_rows), sample_rows), sample_rows)
        tokens = logits.argmax(dim=1)
        if any(sample_row.sampling.temperature and sample_row.given_token is None for sample_row in sample_rows):
            tokens = self._draw(logits, tokens, sample_rows)
        if any(sample_row.given_token is not None for sample_row in sample_rows):
            given = self._upload(
                [-1 if each.given_token is None else each.given_token for each in sample_rows], np.int64
            )
            tokens = torch.where(given < 0, tokens, given)
        return tokens

    def _penalize(self, logits: Tensor, sample_rows: Sequence[SampleRow]) -> Tensor:
        if not any(sample_row.history for sample_row in sample_rows):
            return logits
        histories = [np.asarray(sample_row.history, np.int32) for sample_row in sample_rows]
        places = self._places(logits, [len(history) for history in histories])
        places += self.fill_pending(self._device.upload(np.concatenate(histories)))
        is_output = np.concatenate([np.arange(len(each.history)) >= each.prompt_length for each in sample_rows])
        seen = logits.new_zeros(logits.numel(), dtype=torch.bool).index_fill_(0, places, True).view_as(logits)
        outputs = logits.new_zeros(logits.numel()).index_add_(0, places, self._upload(is_output, np.float32))
        outputs = outputs.view_as(logits)
        repetition, frequency, presence = self._columns(
            [(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s in (r.sampling for r in sample_rows)]
        ).float()
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        penalties = torch.where(outputs > 0, frequency * outputs + presence, 0)
        return _finite(torch.where(seen, repeated, logits) - penalties)

    def _add_biases(self, logits: Tensor, sample_rows: Sequence[SampleRow]) -> Tensor:
        if not (biases := [pair for sample_row in sample_rows for pair in sample_row.sampling.logit_bias]):
            return logits
        tokens, amounts = self._columns(biases)[:, :, 0]
        places = (
            self._places(logits, [len(sample_row.sampling.logit_bias) for sample_row in sample_rows]) + tokens.long()
        )
        return _finite(logits.flatten().index_add(0, places, amounts.float()).view_as(logits))

    def _forbid(self, logits: Tensor, sample_rows: Sequence[SampleRow]) -> Tensor:
        if banned := list(chain.from_iterable(sample_row.banned for sample_row in sample_rows)):
            places = self._places(logits, [len(each.banned) for each in sample_rows]) + self._upload(banned, np.int64)
            logits = logits.flatten().index_fill(0, places, -torch.inf).view_as(logits)
        if any(sample_row.allowed is not None for sample_row in sample_rows):
            masks = np.full((len(sample_rows), -(-logits.shape[1] // 8)), 0xFF, np.uint8)
            for mask, sample_row in zip(masks, sample_rows, strict=True):
                if sample_row.allowed is not None:
                    mask[:] = np.frombuffer(sample_row.allowed, np.uint8, len(mask))
            bits = self._device.upload(masks)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)
            logits = logits.masked_fill((bits & 1).flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
        return logits

    def _draw(self, logits: Tensor, likeliest: Tensor, sample_rows: Sequence[SampleRow]) -> Tensor:
        size = logits.shape[1]
        settings = [
            (s.temperature, s.top_k if 0 < s.top_k < size else size, s.top_p, min(s.min_p, 1), draw)
            for s, draw in ((sample_row.sampling, sample_row.draw) for sample_row in sample_rows)
        ]
        temperature, top_k, top_p, min_p, draw = self._columns(settings)
        peak, scale = logits.amax(dim=1, keepdim=True), (1 / temperature).clamp(_SMALLEST, _LARGEST).float()
        if any(k < size for _, k, _, _, _ in settings):
            logits = logits.masked_fill(logits < self._selection.by_count(logits, top_k), -torch.inf)
        weights, least_weight = _weigh(logits, peak, scale), (min_p * WEIGHT_UNITS).long()
        if any(p < 1 for _, _, p, _, _ in settings):
            least_logit = self._selection.by_weight(logits, peak, scale, top_p)
            least_weight = least_weight.maximum(torch.where(top_p < 1, _weigh(least_logit, peak, scale), 0))
        running = weights.masked_fill(weights < least_weight, 0).cumsum(dim=1)
        point = (draw * running[:, -1:]).long().minimum(running[:, -1:] - 1)
        drawn = torch.searchsorted(running, point, right=True)
        return torch.where((temperature > 0) & (peak > -torch.inf), drawn, likeliest[:, None])[:, 0]

    def _report(
        self, logits: Tensor, tokens: Tensor, hidden_states: Tensor, sample_rows: Sequence[SampleRow]
    ) -> Callable[[], list[Logprobs | None]]:
        asked: list[LogprobOptions] = [sample_row.logprobs or LogprobOptions() for sample_row in sample_rows]
        if all(sample_row.logprobs is None for sample_row in sample_rows):
            return lambda: [None] * len(sample_rows)
        named = np.zeros((len(asked), max(len(options.token_ids) for options in asked)), np.int64)
        for ids, options in zip(named, asked, strict=True):
            ids[: len(options.token_ids)] = options.token_ids
        columns = [tokens[:, None], self._device.upload(named)]
        if top := max(options.top for options in asked):
            columns.append(_likeliest(logits, min(top, logits.shape[1])))
        all_ids = torch.cat(columns, dim=1)
        all_logprobs = _finite(logits.double().log_softmax(dim=1).gather(1, all_ids).float())
        states = hidden_states if any(options.hidden_state for options in asked) else hidden_states[:, :0]
        copies = [self._device.download(values) for values in (all_ids, all_logprobs, states.float())]

        def read(options: LogprobOptions, ids: list[int], logprobs: list[float], state: Tensor) -> Logprobs:
            tops = slice(1 + named.shape[1], 1 + named.shape[1] + options.top)
            return Logprobs.pack(
                logprobs[0],
                tuple(zip(ids[tops], logprobs[tops], strict=True)),
                tuple(logprobs[1 : 1 + len(options.token_ids)]),
                state.numpy().tobytes() if options.hidden_state else b"",
            )

        return lambda: [
            read(sample_row.logprobs, *row) if sample_row.logprobs else None
            for sample_row, *row in zip(sample_rows, copies[0].tolist(), copies[1].tolist(), copies[2], strict=True)
        ]

    def _upload(self, values: Any, dtype: type[np.generic]) -> Tensor:
        return self._device.upload(np.asarray(values, dtype))

    def _columns(self, rows: Sequence[Sequence[float]]) -> Tensor:
        """[setting][row][1], in float64."""
        return self._upload(rows, np.float64).T[:, :, None]

    def _places(self, logits: Tensor, counts: Sequence[int]) -> Tensor:
        """Each row's offset in the flattened logits, repeated by its count."""
        return self._upload(np.repeat(np.arange(len(counts)) * logits.shape[1], counts), np.int64)


def _weigh(logits: Tensor, peak: Tensor, scale: Tensor) -> Tensor:
    """The likeliest token weighs `WEIGHT_UNITS`."""
    return (torch.exp((logits - peak) * scale).nan_to_num(0) * WEIGHT_UNITS).long()


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The ids of the largest logits, and among equals the lowest. `topk` alone breaks ties as it likes."""
    least = logits.topk(count, sorted=False).values.amin(dim=1, keepdim=True)
    by_id = -torch.arange(logits.shape[1], dtype=torch.float32, device=logits.device)
    priorities = torch.where(logits == least, by_id, (logits - least) * torch.inf)
    ids = priorities.topk(count, sorted=False).indices.sort(dim=1).values
    return ids.gather(1, logits.gather(1, ids).sort(dim=1, descending=True, stable=True).indices)


def _finite(values: Tensor) -> Tensor:
    """Clamps to finite values. -inf is reserved for masked tokens, which are then chosen only if all are masked."""
    return values.nan_to_num(nan=-_LARGEST)
