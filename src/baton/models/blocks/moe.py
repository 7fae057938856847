"""Mixture of experts (MoE): top-k routing, an optional shared expert, and expert parallelism."""

from dataclasses import dataclass, replace

from baton.layout.parallel import Parallelism, Shard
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
    first: int = 0  # the global index of `experts[0]`, under expert parallelism
    sizes: Parallelism = Parallelism()

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        logits, *gates = project(ops, x, self.router, *filter(None, [self.shared_gate]))
        is_partial = self.sizes.tensor > 1
        total = None if is_partial else residual
        if self.shared:
            inner = self.shared.inner(ops, x)
            # Gating before the down projection lets that GEMM fuse the residual add, as it does without a gate.
            inner = ops.gate(inner, gates[0], "sigmoid") if gates else inner
            total = ops.linear(inner, self.shared.output.projection, add=total)
        routes = ops.route(logits, self.routing)
        if self.sizes.shares_experts:
            for_all = ops.experts(ops.gather_rows(x), ops.gather_rows(routes), self.experts, None, self.first)
            routed = ops.scatter_rows(for_all, x)
            total = routed if total is None else ops.add(total, routed)
        else:
            total = ops.experts(x, routes, self.experts, total, self.first)
        return ops.all_reduce(total, residual) if is_partial else total

    def part(self, shard: Shard) -> "MoE":
        own, inner = shard.experts(len(self.experts)), shard.expert_columns(self.experts[0].up.shape[0])
        parts = tuple(
            Expert(gate.take(inner), up.take(inner), down.take(inner, axis=1))
            for gate, up, down in self.experts[own.start : own.stop]
        )
        shared = self.shared and self.shared.part(shard)
        return replace(self, experts=parts, shared=shared, first=own.start, sizes=shard.sizes)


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
