"""The layers of a vision transformer (ViT), which all vision encoders share."""

from dataclasses import dataclass

from baton.layout import AttentionState
from baton.models.blocks.linear import OutputProjection, project
from baton.models.blocks.mlp import MLP
from baton.models.blocks.norm import LayerNorm
from baton.ops.elementary import power
from baton.ops.protocol import Ops, Projection, Tensor


@dataclass(frozen=True)
class VisionLayer:
    state: AttentionState
    attention_norm: LayerNorm
    query_key_value: tuple[Projection, ...]
    output: OutputProjection
    mlp_norm: LayerNorm
    mlp: MLP

    def forward(self, ops: Ops[Tensor], x: Tensor, angles: Tensor | None = None) -> Tensor:
        """No later step reads a layer's KV, so all layers reuse the pages of layer 0."""
        q, k, v = project(ops, self.attention_norm(ops, x), *self.query_key_value)
        head_dim = self.state.head_dim
        if angles is not None:
            q, k = ops.rotary(q, angles, head_dim), ops.rotary(k, angles, head_dim)
        x = self.output(ops, ops.bidirectional_attention(q, k, v, 0, power(head_dim, -0.5)), residual=x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


def project_inputs(ops: Ops[Tensor], projection: Projection) -> Tensor:
    return ops.linear(ops.given_embeddings(0, projection.weight.shape[1]), projection)


def output_hidden_states(ops: Ops[Tensor], x: Tensor) -> Tensor:
    """Outputs x as hidden states. The runner also samples from the returned tensor, and those tokens are ignored."""
    x = ops.sampled_rows(x)
    ops.report_hidden_state(x)
    return x
