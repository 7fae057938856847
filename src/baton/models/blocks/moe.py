"""Mixture of experts (MoE): top-k routing, an optional shared expert, and expert parallelism."""

from dataclasses import dataclass, replace

from baton.layout.parallel import ExpertShards, Shard
from baton.models.blocks.linear import project
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.scope import WeightScope
from baton.ops.protocol import Expert, Ops, Projection, Routing, Tensor


@dataclass(frozen=True)
class MoE:
    router: Projection
    routing: Routing
    experts: tuple[Expert, ...]
    shared: MLP | None  # the shared expert, which every token passes through
    shared_gate: Projection | None
    shards: ExpertShards | None = None
    serves_all_replicas: bool = False  # DP attention

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        logits, *gates = project(ops, x, self.router, *filter(None, [self.shared_gate]))
        if self.shared:
            inner = self.shared.inner(ops, x)
            # Gating before the down projection lets that GEMM fuse the residual add, as it does without a gate.
            residual = self.shared.output(ops, ops.gate(inner, gates[0], "sigmoid") if gates else inner, residual)
        routes = ops.route(logits, self.routing)
        if self.serves_all_replicas:
            x, routes = ops.gather_rows(x), ops.gather_rows(routes)
        return ops.experts(x, routes, self.experts, residual, self.shards)

    def part(self, shard: Shard) -> "MoE":
        if shard.sizes.expert_ranks == 1:
            return self
        shards = shard.experts(len(self.experts), *self.experts[0].up.shape)
        own, inner, hidden = shards.own
        parts = tuple(
            Expert(gate.take(inner), up.take(inner), down.take(hidden))
            for gate, up, down in self.experts[own.start : own.stop]
        )
        shared = self.shared and self.shared.part(shard)
        return replace(
            self, experts=parts, shared=shared, shards=shards, serves_all_replicas=shard.sizes.shares_experts
        )


def experts(
    layer: WeightScope, routing: Routing, *, inner: int, shared: MLP | None = None, gates_shared: bool = False
) -> MoE:
    config, scope = layer.config, layer / "mlp"
    read_activation(config, "hidden_act", "silu")
    hidden, count = config.count("hidden_size"), config.count("num_experts")
    if routing.top_k > (eligible := count // routing.groups * routing.top_groups):
        raise config.invalid("num_experts_per_tok", f"at most {eligible}, the experts that a token may choose from")

    def expert(own: WeightScope) -> Expert:
        return Expert(
            gate=own.weight("gate_proj.weight", inner, hidden),
            up=own.weight("up_proj.weight", inner, hidden),
            down=own.weight("down_proj.weight", hidden, inner),
        )

    return MoE(
        router=scope.projection("gate", count, hidden, keeps_precision=True),
        routing=routing,
        experts=tuple(expert(scope / "experts" / index) for index in range(count)),
        shared=shared,
        shared_gate=scope.projection("shared_expert_gate", 1, hidden, keeps_precision=True) if gates_shared else None,
    )
