"""Multi-head latent attention (MLA), with the KV up-projection absorbed.

A head's keys and values are linear maps of one latent per token. Applying those maps to the query and to the output
instead lets every head attend to the latents directly, so the KV cache holds only latents and their RoPE keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton.layout import LatentState
from baton.layout.parallel import Shard
from baton.models.blocks.linear import OutputProjection, project
from baton.models.blocks.norm import RMSNorm
from baton.models.blocks.rotary import Rotary, read_rotary
from baton.models.blocks.scope import WeightScope, head_indices, head_rows, slice_outputs
from baton.ops.elementary import power
from baton.ops.protocol import Ops, Projection, Tensor, Weight

_EPSILON = 1e-6  # the latents' norms ignore rms_norm_eps


@dataclass(frozen=True)
class LatentAttention:
    state: LatentState
    heads: int
    query_latent: tuple[Projection, RMSNorm] | None  # the query's down-projection, if q_lora_rank is set
    query: Projection
    rotary_query: Projection
    latent: Projection
    latent_norm: RMSNorm
    rotary_key: Projection
    query_to_latent: Weight
    latent_to_value: Weight
    output: OutputProjection
    scale: float
    rotary: Rotary

    def __call__(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> Tensor:
        if self.query_latent:
            compress, norm = self.query_latent
            compressed, latents, rotary_k = project(ops, x, compress, self.latent, self.rotary_key)
            q, rotary_q = project(ops, norm(ops, compressed), self.query, self.rotary_query)
        else:
            q, rotary_q, latents, rotary_k = project(
                ops, x, self.query, self.rotary_query, self.latent, self.rotary_key
            )
        rotary_q, rotary_k = (ops.rotary(y, angles[self.rotary], self.state.rotary_dim) for y in (rotary_q, rotary_k))
        q = ops.head_linear(q, self.query_to_latent, self.heads)
        attended = ops.latent_attention(q, rotary_q, self.latent_norm(ops, latents), rotary_k, layer, self.scale)
        return ops.head_linear(attended, self.latent_to_value, self.heads)

    def store(self, ops: Ops[Tensor], x: Tensor, layer: int, angles: Mapping[Rotary, Tensor]) -> None:
        """Only writes the KV."""
        latents, rotary_k = project(ops, x, self.latent, self.rotary_key)
        rotary_k = ops.rotary(rotary_k, angles[self.rotary], self.state.rotary_dim)
        ops.store_kv(rotary_k, self.latent_norm(ops, latents), layer)

    def part(self, shard: Shard) -> "LatentAttention":
        """Tensor parallelism splits the heads. Every rank computes and caches the whole latent."""
        heads = shard.heads(self.heads)

        def rows(weight: Weight) -> range:
            return head_indices(heads, weight.shape[0] // self.heads)

        return replace(
            self,
            heads=len(heads),
            query=slice_outputs(self.query, rows(self.query.weight)),
            rotary_query=slice_outputs(self.rotary_query, rows(self.rotary_query.weight)),
            query_to_latent=self.query_to_latent.take(rows(self.query_to_latent)),
            latent_to_value=self.latent_to_value.take(rows(self.latent_to_value)),
            output=self.output.part(shard),
        )


def latent_attention(layer: WeightScope, *, is_interleaved: bool) -> LatentAttention:
    config, scope = layer.config, layer / "self_attn"
    hidden, heads, rank = config.count("hidden_size"), config.count("num_attention_heads"), config.count("kv_lora_rank")
    key_dim, rotary_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    value_dim, has_bias = config.count("v_head_dim"), config.flag("attention_bias", False)
    rotary = read_rotary(config.with_aliases(head_dim="qk_rope_head_dim"), rotary_dim)

    def norm(name: str, width: int) -> RMSNorm:
        return RMSNorm(scope.weight(f"{name}.weight", width), _EPSILON)

    def rotary_rows(first: int) -> list[int]:
        """De-interleaves rows for the half-split RoPE op. Reordering query and key alike changes no score."""
        rows = range(first, first + rotary_dim)
        return [*rows[::2], *rows[1::2]] if is_interleaved else [*rows]

    if config.has("q_lora_rank"):
        query_rank = config.count("q_lora_rank")
        query_latent = scope.projection("q_a_proj", query_rank, hidden, has_bias), norm("q_a_layernorm", query_rank)
        queries = scope.projection("q_b_proj", heads * (key_dim + rotary_dim), query_rank)
    else:
        query_latent, queries = None, scope.projection("q_proj", heads * (key_dim + rotary_dim), hidden)
    compress = scope.projection("kv_a_proj_with_mqa", rank + rotary_dim, hidden, has_bias)
    expand = scope.projection("kv_b_proj", heads * (key_dim + value_dim), rank, keeps_precision=True)
    latent_to_key = head_rows(expand, heads, range(key_dim)).weight
    return LatentAttention(
        LatentState(rank, rotary_dim),
        heads,
        query_latent,
        query=head_rows(queries, heads, range(key_dim)),
        rotary_query=head_rows(queries, heads, rotary_rows(key_dim)),
        latent=head_rows(compress, 1, range(rank)),
        latent_norm=norm("kv_a_layernorm", rank),
        rotary_key=head_rows(compress, 1, rotary_rows(rank)),
        query_to_latent=latent_to_key.reshape(heads, key_dim, rank).transpose(0, 2, 1).reshape(-1, key_dim),
        latent_to_value=head_rows(expand, heads, range(key_dim, key_dim + value_dim)).weight,
        output=OutputProjection(scope.projection("o_proj", hidden, heads * value_dim, has_bias)),
        scale=power(key_dim + rotary_dim, -0.5) * rotary.latent_score_scale,
        rotary=rotary,
    )
