"""Mixture of experts (MoE): top-k routing, an optional shared expert, and expert parallelism."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from baton.layout.parallel import ExpertShards, Shard
from baton.models.blocks.linear import OutputProjection, project
from baton.models.blocks.mlp import MLP, read_activation
from baton.models.blocks.scope import WeightScope, slice_outputs
from baton.models.config import HFConfig
from baton.ops.protocol import Expert, Gating, Ops, Projection, Routing, Tensor


@dataclass(frozen=True)
class MoE:
    router: Projection
    routing: Routing
    experts: tuple[Expert, ...]
    activation: Gating
    shared: MLP | None  # the shared expert, which every token passes through
    shared_gate: Projection | None
    latent: tuple[Projection, OutputProjection] | None = None  # into and out of a narrower space for the experts
    shards: ExpertShards | None = None
    serves_all_replicas: bool = False  # DP attention

    def __call__(self, ops: Ops[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        logits, *gates = project(ops, x, self.router, *filter(None, [self.shared_gate]))
        if self.shared:
            inner = self.shared.inner(ops, x)
            # Gating before the down projection lets that GEMM fuse the residual add, as it does without a gate.
            residual = self.shared.output(ops, ops.gate(inner, gates[0], "sigmoid") if gates else inner, residual)
        if not self.latent:
            return self.apply_experts(ops, x, logits, residual)
        x = ops.linear(x, self.latent[0])
        return self.latent[1].project(ops, self.apply_experts(ops, x, logits, ops.scale(x, 0)), residual)

    def apply_experts(self, ops: Ops[Tensor], x: Tensor, logits: Tensor, add: Tensor) -> Tensor:
        routes = ops.route(logits, self.routing)
        if self.serves_all_replicas:
            x, routes = ops.gather_rows(x), ops.gather_rows(routes)
        return ops.experts(x, routes, self.experts, add, self.shards, self.activation)

    def part(self, shard: Shard) -> "MoE":
        if shard.sizes.expert_ranks == 1:
            return self
        shards = shard.experts(len(self.experts), *self.experts[0].up.weight.shape)
        own, inner, hidden = shards.own
        parts = tuple(
            Expert(gate and slice_outputs(gate, inner), slice_outputs(up, inner), slice_outputs(down, hidden))
            for gate, up, down in self.experts[own.start : own.stop]
        )
        return replace(
            self,
            experts=parts,
            shared=self.shared and self.shared.part(shard),
            latent=self.latent and (self.latent[0], self.latent[1].part(shard)),
            shards=shards,
            serves_all_replicas=shard.sizes.shares_experts,
        )


def experts(
    layer: WeightScope,
    routing: Routing,
    *,
    inner: int,
    shared: MLP | None = None,
    gates_shared: bool = False,
    activation: Gating | None = None,
    has_router_bias: bool = False,
    make_expert: Callable[[WeightScope], Expert] | None = None,  # defaults to three matrices with no biases
) -> MoE:
    config, scope = layer.config, layer / "mlp"
    hidden, count = config.count("hidden_size"), config.count("num_experts")
    if routing.top_k > (eligible := count // routing.groups * routing.top_groups):
        raise config.invalid("num_experts_per_tok", f"at most {eligible}, the experts that a token may choose from")

    def gated_expert(own: WeightScope) -> Expert:
        gate, up = (own.projection(name, inner, hidden) for name in ("gate_proj", "up_proj"))
        return Expert(gate, up, own.projection("down_proj", hidden, inner))

    return MoE(
        router=scope.projection("gate", count, hidden, has_router_bias, keeps_precision=True),
        routing=routing,
        experts=tuple((make_expert or gated_expert)(scope / "experts" / index) for index in range(count)),
        activation=activation or read_activation(config, "hidden_act", "silu"),
        shared=shared,
        shared_gate=scope.projection("shared_expert_gate", 1, hidden, keeps_precision=True) if gates_shared else None,
    )


def biased_sigmoid_routing(layer: WeightScope) -> Routing:
    """DeepSeek-V3's router, whose bias balances the experts' load."""
    config = layer.config
    routing = Routing(
        config.count("num_experts_per_tok"),
        scoring="sigmoid",
        normalizes=config.flag("norm_topk_prob", False),
        scale=config.positive("routed_scaling_factor"),
        bias=(layer / "mlp" / "gate").weight("e_score_correction_bias", config.count("num_experts")),
        scores_per_group=2,
    )
    return within_groups(routing, config)


def within_groups(routing: Routing, config: HFConfig) -> Routing:
    groups, top_groups = config.divisor("n_group", "num_experts"), config.count("topk_group")
    if config.count("num_experts") < groups * routing.scores_per_group:
        raise config.invalid("n_group", f"small enough for {routing.scores_per_group} experts in each group")
    if top_groups > groups:
        raise config.invalid("topk_group", "at most n_group")
    return routing._replace(groups=groups, top_groups=top_groups)
