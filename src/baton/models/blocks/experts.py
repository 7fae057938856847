"""A mixture of experts, of which each token passes through a few."""

from dataclasses import dataclass

from baton.backends.ops import Expert, Ops, Projection, Routing, Tensor
from baton.models.blocks.linear import project
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.scope import Scope


@dataclass(frozen=True)
class Experts:
    router: Projection
    routing: Routing
    experts: tuple[Expert, ...]
    shared: MLP | None  # for every token
    shared_gate: Projection | None

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        logits, *gates = project(ops, x, self.router, *filter(None, [self.shared_gate]))
        if self.shared:
            inner = self.shared.inner(ops, x)
            # Gating before the last projection lets that add to the residual, as it does without a gate.
            residual = self.shared.output(ops, ops.gate(inner, gates[0], "sigmoid") if gates else inner, residual)
        return ops.experts(x, ops.route(logits, self.routing), self.experts, residual)


def experts(
    layer: Scope, routing: Routing, *, inner: int, shared: MLP | None = None, gates_shared: bool = False
) -> Experts:
    config, scope = layer.config, layer / "mlp"
    read_activation(config, "hidden_act", "silu")
    hidden, count = config.count("hidden_size"), config.count("num_experts")
    if routing.top_k > (eligible := count // routing.groups * routing.top_groups):
        raise config.invalid("num_experts_per_tok", f"at most {eligible}, the experts that a token may choose from")

    def expert(own: Scope) -> Expert:
        return Expert(
            gate=own.weight("gate_proj.weight", inner, hidden),
            up=own.weight("up_proj.weight", inner, hidden),
            down=own.weight("down_proj.weight", hidden, inner),
        )

    return Experts(
        router=scope.projection("gate", count, hidden, keeps_precision=True),
        routing=routing,
        experts=tuple(expert(scope / "experts" / index) for index in range(count)),
        shared=shared,
        shared_gate=scope.projection("shared_expert_gate", 1, hidden, keeps_precision=True) if gates_shared else None,
    )
