"""Multi-head and grouped-query attention (MHA, GQA) over the paged KV cache, with an optional sliding window."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from baton.layout import AttentionState
from baton.layout.parallel import Shard
from baton.models.blocks.linear import OutputProjection, project
from baton.models.blocks.norm import Norm, NormKind
from baton.models.blocks.rotary import Rotary, read_rotary
from baton.models.blocks.scope import WeightScope, head_indices, head_rows, slice_outputs
from baton.models.config import HFConfig
from baton.ops.elementary import power
from baton.ops.protocol import Ops, Projection, Tensor, Weight

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"  # in `layer_types`


@dataclass(frozen=True)
class Attention:
    state: AttentionState
    query: Projection
    key: Projection
    value: Projection | None  # None if the key projection also gives the values
    output: OutputProjection
    scale: float
    rotary: Rotary | None = None
    head_norms: tuple[Norm, Norm] | None = None  # QK norm: one for queries, one for keys
    gate: Projection | None = None
    value_norm: Norm | None = None
    sinks: Weight | None = None
    query_growth: tuple[float, int] | None = None  # the arguments of `scale_by_position`

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        q, k, *others = project(ops, x, self.query, self.key, *filter(None, [self.value, self.gate]))
        v = others[0] if self.value else k
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        if self.value_norm:
            v = self.value_norm(ops, v)
        if self.query_growth:
            q = ops.scale_by_position(q, *self.query_growth)
        if self.rotary:
            q, k = (ops.rotary(heads, angles[self.rotary], self.state.head_dim) for heads in (q, k))
        attended = ops.attention(q, k, v, layer, self.scale, self.sinks)
        return ops.gate(attended, others[-1], "sigmoid") if self.gate else attended

    def store(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> None:
        """Only writes the KV."""
        assert self.value and self.rotary and not self.value_norm
        k, v = project(ops, x, self.key, self.value)
        k = self.head_norms[1](ops, k) if self.head_norms else k
        ops.store_kv(ops.rotary(k, angles[self.rotary], self.state.head_dim), v, layer)

    def part(self, shard: Shard) -> "Attention":
        """Tensor parallelism splits by head. KV heads are replicated if there are fewer of them than ranks."""
        dim, kv_heads = self.state.head_dim, shard.heads_of(self.state)
        heads = shard.heads(self.query.outputs // dim)
        query_rows, kv_rows = head_indices(heads, dim), head_indices(kv_heads, dim)
        return replace(
            self,
            state=replace(self.state, heads=len(kv_heads)),
            query=slice_outputs(self.query, query_rows),
            key=slice_outputs(self.key, kv_rows),
            value=self.value and slice_outputs(self.value, kv_rows),
            sinks=self.sinks and self.sinks.take(heads),
            gate=self.gate and slice_outputs(self.gate, query_rows),
            output=self.output.part(shard),
        )


@dataclass(frozen=True)
class SharedAttention:
    """Attends to the KV cache of an earlier layer, and keeps none of its own."""

    layers_back: int  # from the latest layer that has a state, counting only such layers
    head_dim: int
    query: Projection
    query_norm: Norm
    output: OutputProjection
    scale: float
    rotary: Rotary
    state: None = None

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        q = ops.rotary(self.query_norm(ops, ops.linear(x, self.query)), angles[self.rotary], self.head_dim)
        return ops.shared_attention(q, layer - self.layers_back, self.scale)

    def part(self, shard: Shard) -> "SharedAttention":
        rows = head_indices(shard.heads(self.query.outputs // self.head_dim), self.head_dim)
        return replace(self, query=slice_outputs(self.query, rows), output=self.output.part(shard))


@dataclass(frozen=True)
class BidirectionalAttention:
    """An encoder's attention. No later step reads its KV, so all layers use the first one's pages."""

    heads: Attention
    is_first: bool
    radius: int | None = None  # of a window to both sides

    @property
    def state(self) -> AttentionState | None:
        return self.heads.state if self.is_first else None

    @property
    def rotary(self) -> Rotary | None:
        return self.heads.rotary

    @property
    def output(self) -> OutputProjection:
        return self.heads.output

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        heads = self.heads
        assert heads.value is not None
        q, k, v = project(ops, x, heads.query, heads.key, heads.value)
        if heads.rotary:
            q, k = (ops.rotary(each, angles[heads.rotary], heads.state.head_dim) for each in (q, k))
        return ops.bidirectional_attention(q, k, v, layer, heads.scale, self.radius)

    def part(self, shard: Shard) -> "BidirectionalAttention":
        return replace(self, heads=self.heads.part(shard))


def attention(
    layer: WeightScope,
    *,
    window: int | None = None,
    has_bias: bool = False,
    has_output_bias: bool | None = None,  # defaults to `has_bias`
    head_norm: NormKind | None = None,
    output_norm: Norm | None = None,
    is_gated: bool = False,  # q_proj also holds an output gate for each head
    is_fused: bool = False,  # one qkv_proj holds all three projections
    scale: float | None = None,
    rotary: Rotary | None = None,  # defaults to the config's
    has_rotary: bool = True,
) -> Attention:
    config, scope = layer.config, layer / "self_attn"
    config.refuse("attn_logit_softcapping", "dual_chunk_attention_config", "use_bidirectional_attention")
    hidden, heads, dim = config.count("hidden_size"), config.count("num_attention_heads"), head_dim(config)
    kv_heads = config.divisor("num_key_value_heads", "num_attention_heads", heads)
    outputs, gate = [heads * dim * (2 if is_gated else 1), kv_heads * dim, kv_heads * dim], None
    if is_fused:
        query, key, value = scope.fused_projections("qkv_proj", outputs, hidden, has_bias)
    else:
        query, key, value = (
            scope.projection(f"{name}_proj", size, hidden, has_bias) for name, size in zip("qkv", outputs, strict=True)
        )
    if is_gated:
        query, gate = head_rows(query, heads, range(dim)), head_rows(query, heads, range(dim, 2 * dim))
    output = scope.projection("o_proj", hidden, heads * dim, has_bias if has_output_bias is None else has_output_bias)
    return Attention(
        AttentionState(kv_heads, dim, window),
        query,
        key,
        value,
        output=OutputProjection(output, output_norm),
        scale=scale or power(dim, -0.5),
        rotary=(rotary or read_rotary(config, dim)) if has_rotary else None,
        head_norms=(head_norm(scope / "q_norm", dim), head_norm(scope / "k_norm", dim)) if head_norm else None,
        gate=gate,
    )


def head_dim(config: HFConfig) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def sliding_window(config: HFConfig) -> int | None:
    return config.count("sliding_window") if config.has("sliding_window") else None


def layer_windows(config: HFConfig, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's sliding window, or None. `slides` picks the windowed layers if the config has no `layer_types`."""
    usual = [SLIDING if slides(index) else FULL for index in range(config.count("num_hidden_layers"))]
    kinds = config.choices("layer_types", usual, [FULL, SLIDING], attention=FULL)
    return [config.count("sliding_window") if kind == SLIDING else None for kind in kinds]
