"""Estimates how much GPU memory is left for a rank's KV pool, without touching the GPU.

The estimates err on the high side. The runner checks them at start, by running its largest step.
"""

import math
from dataclasses import dataclass, replace

from baton.backends.cpu.quantization import quantizing
from baton.backends.runner import MAX_SLICE_SCORES
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.errors import SetupError
from baton.layout import VALUE_BYTES, AttentionState
from baton.layout.parallel import Shard
from baton.models.decoder import Decoder
from baton.ops.formats import Format, common_format
from baton.ops.trace import calls_of, weights_in, weights_of
from baton.ops.vision import vision_of
from baton.ops.weights import Weight

_FLOAT_BYTES = VALUE_BYTES["float32"]
_LIVE_HIDDEN_STATES, _LIVE_PROJECTIONS = 8, 4  # of a row, at a layer's fullest
_SAMPLER_ROWS, _SAMPLER_BYTES_PER_LOGIT = 256, 48  # copies of the logits, and 64-bit weights and their sums
_RUNTIME_BYTES = 10**9  # loaded kernels, the libraries' workspaces and the allocator's gaps
_EXCHANGE_BYTES = 10**9  # NCCL's buffers
_GRAPH_BYTES = 300 * 10**6  # the graphs themselves, which share their activations
_GRAPH_OUTPUT_COPIES = 7  # each bucket keeps its logits, and adapters or a draft head have buckets of their own


@dataclass(frozen=True)
class MemoryNeeds:
    """The GPU memory that a rank needs apart from its KV pool."""

    weight_bytes: int
    working_bytes: int


def needs_of(config: EngineConfig, checkpoint: Checkpoint, shard: Shard, max_rows: int, graph_rows: int) -> MemoryNeeds:
    """Assumes that every row of a step needs logits, as when prompt logprobs are requested."""
    part, sizes, dtype = checkpoint.model.part(shard), shard.sizes, config.compute_dtype
    tables = {part.embedding.name, part.head.name, part.positions and part.positions.name}
    text_weights = weights_of(replace(part, vision=None))
    widest = max(max(weight.shape) for weight in text_weights if weight.name not in tables)
    row_values = (_LIVE_HIDDEN_STATES + 2 * sizes.expert_ranks) * part.hidden_size
    row_values += max(_LIVE_PROJECTIONS, 2 * part.experts_per_token) * widest
    row_bytes = _FLOAT_BYTES * row_values * (sizes.data if sizes.shares_experts else 1)
    logits = part.vocab_size if part.shard.is_last_stage else 0
    row_bytes += logits * (VALUE_BYTES[dtype] * (3 if sizes.tensor > 1 else 1) + _FLOAT_BYTES)
    working_bytes = _RUNTIME_BYTES + (max_rows + graph_rows) * row_bytes
    working_bytes += min(max_rows, _SAMPLER_ROWS) * logits * _SAMPLER_BYTES_PER_LOGIT
    working_bytes += _GRAPH_BYTES * (graph_rows > 0) + _EXCHANGE_BYTES * (sizes.expert_ranks * sizes.pipeline > 1)
    working_bytes += _GRAPH_OUTPUT_COPIES * graph_rows * logits * VALUE_BYTES[dtype]
    working_bytes += encoder_working_bytes(part)
    return MemoryNeeds(device_weight_bytes(config, checkpoint, part), working_bytes)


def device_weight_bytes(config: EngineConfig, checkpoint: Checkpoint, part: Decoder) -> int:
    """On the torch backend, where Triton's kernels keep a quantized matrix packed."""
    reader = quantizing(checkpoint.reader(), config.quantization, rounds_inputs=False)
    text = replace(part, vision=None)
    formats = {weight: reader.format_of(weight) for weight in weights_of(text) if config.attention_backend == "triton"}
    for call in calls_of(text):
        if call.op == "experts":
            for half in ([each.inputs for each in call.arguments[2]], [each.down for each in call.arguments[2]]):
                matrices = [weight for weight in weights_in(half) if len(weight.shape) == 2]
                formats |= dict.fromkeys(matrices, common_format(map(formats.get, matrices)))

    def size_bytes(weight: Weight) -> float:
        packing: Format | None = formats.get(weight)
        return math.prod(weight.shape) * (packing.device_bytes if packing else VALUE_BYTES[config.compute_dtype])

    return round(sum(map(size_bytes, weights_of(part))))


def encoder_working_bytes(part: Decoder) -> int:
    """The vision encoder's memory for one image tile: activations, keys, values and attention scores."""
    if not ((vision := vision_of(part)) and vision.stages):
        return 0
    encoder = vision.stages[0]
    [state] = encoder.layer_states
    assert isinstance(state, AttentionState)
    widest = max(projection.outputs for call in calls_of(encoder) for projection in call.projections)
    row_values = (_LIVE_HIDDEN_STATES + 2) * encoder.vocab_size + _LIVE_PROJECTIONS * widest
    return _FLOAT_BYTES * (encoder.max_rows * row_values + 2 * min(state.heads * encoder.max_rows**2, MAX_SLICE_SCORES))


def pool_room_bytes(needs: MemoryNeeds, free_bytes: int, total_bytes: int, fraction: float, sharers: int) -> int:
    """For one of the `sharers` of a card. As in SGLang, `fraction` of it bounds the weights and the pool alone."""
    needed_bytes = needs.weight_bytes + needs.working_bytes
    if needed_bytes >= free_bytes // sharers:
        raise SetupError(
            f"a rank needs {needed_bytes / 1e9:.1f} GB of GPU memory, {needs.weight_bytes / 1e9:.1f} GB of it for "
            f"weights, and {free_bytes / 1e9:.1f} GB is free{f' for {sharers} workers' * (sharers > 1)}; "
            f"{'run fewer workers (--unified 1), ' * (sharers > 1)}choose a smaller model or "
            "--chunked-prefill-size, use more GPUs with --tp-size, or pass --device cpu"
        )
    if (allowed_bytes := int(fraction * total_bytes) // sharers) <= needs.weight_bytes:
        raise SetupError(
            f"--mem-fraction-static {fraction:g} allows a rank {allowed_bytes / 1e9:.1f} GB, and its weights take "
            f"{needs.weight_bytes / 1e9:.1f} GB; pass a larger fraction"
        )
    return min(free_bytes // sharers - needed_bytes, allowed_bytes - needs.weight_bytes)
