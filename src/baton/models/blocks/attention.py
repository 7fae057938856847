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
from baton.ops.protocol import Ops, Projection, Tensor

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Attention:
    state: AttentionState
    query: Projection
    key: Projection
    value: Projection
    output: OutputProjection
    scale: float
    rotary: Rotary | None = None
    head_norms: tuple[Norm, Norm] | None = None  # QK norm: one for queries, one for keys
    gate: Projection | None = None

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        q, k, v, *gates = project(ops, x, self.query, self.key, self.value, *filter(None, [self.gate]))
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        if self.rotary:
            q, k = (ops.rotary(heads, angles[self.rotary], self.state.head_dim) for heads in (q, k))
        attended = ops.attention(q, k, v, layer, self.scale)
        return ops.gate(attended, gates[0], "sigmoid") if gates else attended

    def part(self, shard: Shard) -> "Attention":
        """Tensor parallelism splits by head. KV heads are replicated if there are fewer of them than ranks."""
        dim, kv_heads = self.state.head_dim, shard.heads_of(self.state)
        query_rows, kv_rows = head_indices(shard.heads(self.query.outputs // dim), dim), head_indices(kv_heads, dim)
        return replace(
            self,
            state=replace(self.state, heads=len(kv_heads)),
            query=slice_outputs(self.query, query_rows),
            key=slice_outputs(self.key, kv_rows),
            value=slice_outputs(self.value, kv_rows),
            gate=self.gate and slice_outputs(self.gate, query_rows),
            output=self.output.part(shard),
        )


def attention(
    layer: WeightScope,
    *,
    window: int | None = None,
    has_bias: bool = False,
    has_output_bias: bool | None = None,  # defaults to `has_bias`
    head_norm: NormKind | None = None,
    output_norm: Norm | None = None,
    is_gated: bool = False,  # q_proj also holds an output gate for each head
    scale: float | None = None,
    rotary: Rotary | None = None,
) -> Attention:
    config, scope = layer.config, layer / "self_attn"
    config.refuse("attn_logit_softcapping", "dual_chunk_attention_config", "use_bidirectional_attention")
    hidden, heads, dim = config.count("hidden_size"), config.count("num_attention_heads"), head_dim(config)
    kv_heads = config.divisor("num_key_value_heads", "num_attention_heads", heads)
    query, gate = scope.projection("q_proj", heads * dim * (2 if is_gated else 1), hidden, has_bias), None
    if is_gated:
        query, gate = head_rows(query, heads, range(dim)), head_rows(query, heads, range(dim, 2 * dim))
    output = scope.projection("o_proj", hidden, heads * dim, has_bias if has_output_bias is None else has_output_bias)
    return Attention(
        AttentionState(kv_heads, dim, window),
        query,
        key=scope.projection("k_proj", kv_heads * dim, hidden, has_bias),
        value=scope.projection("v_proj", kv_heads * dim, hidden, has_bias),
        output=OutputProjection(output, output_norm),
        scale=scale or power(dim, -0.5),
        rotary=rotary or read_rotary(config, dim),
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
