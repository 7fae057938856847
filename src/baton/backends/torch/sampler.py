"""The reference for sampling. It sorts where the native sampler selects."""

import torch
from msgspec.structs import replace
from torch import Tensor

from baton.core.step import LogprobOptions, Logprobs, Readout

_LARGEST = torch.finfo(torch.float32).max
_SMALLEST = torch.finfo(torch.float32).tiny


def sample(logits: Tensor, readout: Readout, hidden_state: Tensor) -> tuple[int, Logprobs | None]:
    logits = _finite(logits)
    token = _choose(_adjust(logits, readout), readout) if readout.given_token is None else readout.given_token
    if readout.logprobs is None:
        return token, None
    state_bytes = hidden_state.numpy().tobytes() if readout.logprobs.hidden_state else b""
    return token, replace(_report(logits, token, readout.logprobs), hidden_state=state_bytes)


def _finite(values: Tensor) -> Tensor:
    """Leave -inf to mean "forbidden", so that a forbidden token is chosen only if there is no other."""
    return values.nan_to_num(nan=-_LARGEST)


def _adjust(logits: Tensor, readout: Readout) -> Tensor:
    sampling = readout.sampling
    history = torch.tensor(list(readout.history), dtype=torch.int64)
    seen = history.bincount(minlength=len(logits)) > 0
    outputs = history[readout.prompt_length :].bincount(minlength=len(logits))
    repeated = torch.where(logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty)
    penalties = torch.where(outputs > 0, sampling.frequency_penalty * outputs + sampling.presence_penalty, 0)
    logits = _finite(torch.where(seen, repeated, logits) - penalties)
    for token, bias in sampling.logit_bias:
        logits[token] = _finite(logits[token] + bias)
    logits[list(readout.banned)] = -torch.inf
    if readout.allowed is not None:
        bits = torch.tensor(list(readout.allowed))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -torch.inf
    return logits


def _choose(logits: Tensor, readout: Readout) -> int:
    sampling = readout.sampling
    if sampling.temperature == 0 or logits.max() == -torch.inf:
        return int(logits.argmax())
    scale = min(max(1 / sampling.temperature, _SMALLEST), _LARGEST)
    weights = ((logits - logits.max()) * scale).exp().double()
    if 0 < sampling.top_k < len(logits):
        weights[logits < logits.topk(sampling.top_k).values[-1]] = 0
    if sampling.top_p < 1:
        ranked = weights.sort(descending=True).values
        running = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(running, sampling.top_p * running[-1])]] = 0
    weights[weights < min(sampling.min_p, 1)] = 0  # the likeliest token weighs 1
    kept = weights.nonzero().flatten()
    running = weights[kept].cumsum(0)
    return int(kept[torch.searchsorted(running[:-1], readout.draw * running[-1], right=True)])


def _report(logits: Tensor, token: int, options: LogprobOptions) -> Logprobs:
    logprobs = _finite(logits.double().log_softmax(0).float())
    top = logits.sort(descending=True, stable=True).indices[: options.top].tolist() if options.top else []
    return Logprobs(
        float(logprobs[token]),
        tuple(zip(top, logprobs[top].tolist(), strict=True)),
        tuple(logprobs[list(options.token_ids)].tolist()),
    )
