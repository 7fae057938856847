"""The ops that models are written against and that each backend implements.

A tensor is opaque to a model. It stands for a float32 matrix with one row per token of the step, or, after
`sampled_rows`, one per sample row. Weights are passed by name, so each backend keeps them in its own format. An op that
takes a `layer` reads and writes that layer's KV cache or recurrent state, so it needs a row for every token.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from baton.layout import LayerState
from baton.layout.parallel import ExpertShards
from baton.ops.weights import Projection as Projection
from baton.ops.weights import Weight as Weight

Tensor = TypeVar("Tensor")

# gelu is the tanh form, and relu2 is ReLU squared.
Activation = Literal["silu", "gelu", "sigmoid", "gelu_erf", "relu2", "tanh", "identity"]


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's gating: g * sigmoid(alpha * g) * (u + 1), with the gate g at most `limit` and u within it."""

    alpha: float
    limit: float


Gating = Activation | ClampedSwiGLU
Pooling = Literal["last", "cls", "mean", "max"]


class Routing(NamedTuple):
    """MoE routing: how a token's router logits select its experts. Ties go to the lowest index."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True  # the selected experts' scores are rescaled to sum to 1
    scale: float = 1.0  # multiplies the routing weights, after normalization
    bias: Weight | None = None  # affects which experts are selected, but not their weights
    # Group-limited routing: experts form `groups` equal groups, of which only the best `top_groups` are eligible. A
    # group's score is the sum of its best `scores_per_group` scores.
    groups: int = 1
    top_groups: int = 1
    scores_per_group: int = 1
    expert_scales: Weight | None = None  # multiply each expert's routing weight


class Expert(NamedTuple):
    """One expert: down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it has no gate."""

    gate: Projection | None
    up: Projection
    down: Projection

    @property
    def inputs(self) -> tuple[Projection, ...]:
        return (self.gate, self.up) if self.gate else (self.up,)


class Ops(Protocol[Tensor]):
    def embed(self, table: Weight, scale: float = 1.0, first_token: int = 0, takes_given: bool = True) -> Tensor:
        """Each token's row of the table times `scale`, or if `takes_given`, an embedding that its segment supplies.

        The table may be a vocabulary shard that starts at `first_token`. Tokens outside it get zeros. Supplied
        embeddings appear only in the first shard, so the all-reduce counts them once.
        """

    def given_embeddings(self, first_column: int, width: int) -> Tensor:
        """These columns of the embeddings that the segments supply. Zeros for a token whose embedding lacks them."""

    def concatenate(self, x: Tensor, y: Tensor) -> Tensor:
        """The columns of x, then those of y."""

    def embed_positions(self, table: Weight) -> Tensor:
        """The table's row for each token's position."""

    def embed_token_types(self, table: Weight) -> Tensor:
        """The table's row for each token's type."""

    def rms_norm(self, x: Tensor, scale: Weight | None, epsilon: float, group: int | None = None) -> Tensor:
        """x / sqrt(mean(x^2) + epsilon) * scale, separately in each `group` of columns.

        The scale repeats along a row, and its size is the default group.
        """

    def layer_norm(self, x: Tensor, scale: Weight, bias: Weight | None, epsilon: float) -> Tensor:
        """(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias, in each row."""

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        """One fused GEMM: the projections of x, concatenated, plus `add`. All must agree in `keeps_precision`."""

    def gated_linear(self, x: Tensor, gate: Projection, up: Projection, activation: Activation = "silu") -> Tensor:
        """activation(gate(x)) * up(x): SwiGLU or GeGLU."""

    def head_linear(self, x: Tensor, weight: Weight, heads: int) -> Tensor:
        """Each head of x times its own rows of `weight`, which is [heads * outputs, inputs] and keeps precision."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """x + y * scale."""

    def scale(self, x: Tensor, factor: Weight | float) -> Tensor:
        """x times one number."""

    def scale_by_position(self, x: Tensor, growth: float, period: int) -> Tensor:
        """x * (1 + growth * log(1 + position // period))."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gate(self, x: Tensor, gates: Tensor, activation: Gating) -> Tensor:
        """x * activation(gates), where `gates` is as wide as x or is one column."""

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Consecutive groups of columns."""

    def rotary_angles(self, frequencies: Sequence[float], scale: float = 1.0, axes: Sequence[int] = ()) -> Tensor:
        """The cosines, then the sines, of each token's position times each frequency, all times `scale`.

        With `axes` (M-RoPE), each frequency takes that axis of the token's rotary position.
        """

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        """RoPE, NeoX style: with n angles, rotate values i and i + n of each head by angle i. The rest stay."""

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float, sinks: Weight | None = None
    ) -> Tensor:
        """Paged attention: round keys and values into the layer's pages, then attend causally to those pages.

        Consecutive query heads share a KV head (GQA). Scores are multiplied by `scale`. A sliding-window layer reads
        nothing behind its window. A head's attention sink is one more score in its softmax, with a value of zeros.
        """

    def shared_attention(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        """`attention` to the keys and values that an earlier op of this step has stored for `layer`."""

    def bidirectional_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float, radius: int | None = None
    ) -> Tensor:
        """Non-causal `attention` within each segment, which must start at position 0.

        A query sees the keys that are at most `radius` positions away. The layer's state has no window.
        """

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, latents: Tensor, rotary_keys: Tensor, layer: int, scale: float
    ) -> Tensor:
        """MLA: `attention` where all heads share one key (a latent and its RoPE key) and one value (the latent)."""

    def store_kv(self, keys: Tensor, values: Tensor, layer: int) -> None:
        """The first half of `attention`. For an MLA layer, these are the RoPE keys and the latents."""

    def store_hidden_states(self, x: Tensor, layer: int) -> None:
        """Rounds each token's row into the layer's pages."""

    def previous_hidden_states(self, layer: int) -> Tensor:
        """For each token, the row that is stored for the position before it. Zeros at position 0."""

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        """MoE routing: the selected experts' indices in ascending order, then their weights."""

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        experts: Sequence[Expert],
        add: Tensor,
        shards: ExpertShards | None = None,
        activation: Gating = "silu",
    ) -> Tensor:
        """Fused MoE: `add`, plus each selected expert's weighted output, in index order.

        With `shards`, `experts` is this rank's part, and the op exchanges what it needs over the expert group. If x and
        the routes are from `gather_rows`, the result has only this replica's rows, as `add` does.
        """

    def short_convolution(
        self, x: Tensor, weight: Weight, layer: int, bias: Weight | None = None, activation: Activation = "silu"
    ) -> Tensor:
        """Causal depthwise convolution, then the activation. `weight` is [taps, columns], oldest tap first.

        The columns are the layer's heads, each with its `channels`. Before position 0 lie zeros. The weight keeps
        precision.
        """

    def gated_delta(self, x: Tensor, write: Tensor, step: Tensor, rate: Weight, bias: Weight, layer: int) -> Tensor:
        """The gated delta rule, on the columns of `short_convolution`. The rest have a column for each value head.

        Each query and key is divided by sqrt(its sum of squares + 1e-6), and the query by sqrt(key_dim) too. Then,
        from a matrix S of zeros, for each token:

            S *= exp(-exp(rate) * softplus(step + bias))
            S += outer(key, (value - key @ S) * sigmoid(write))
            S is rounded to the layout's recurrent dtype
            the output is query @ S
        """

    def selective_scan(self, x: Tensor, step: Tensor, rate: Weight, bias: Weight, skip: Weight, layer: int) -> Tensor:
        """Mamba-2's state space model, with the layout of `gated_delta`. C is the query, and B the key.

        dt = softplus(step + bias)
        S = S * exp(-exp(rate) * dt) + outer(key, value * dt), rounded to the layout's recurrent dtype
        the output is query @ S + value * skip
        """

    def sampled_rows(self, x: Tensor, pooling: Pooling = "last") -> Tensor:
        """Selects the sample rows of x. Any row of x that is not finite is reported in the step's result.

        Any other pooling is over a segment's rows. The segment must start at position 0, and end in its sample row.
        """

    def report_hidden_state(self, x: Tensor) -> None:
        """Returns x's rows as hidden states, to the sample rows that ask for them."""

    # Collectives, over the rank's `Groups`.

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of x over the tensor-parallel group. It equals one worker's bits if all terms but one are zeros."""

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """All-gather along columns over the tensor-parallel group, whose ranks' x have these widths."""

    def gather_rows(self, x: Tensor) -> Tensor:
        """All-gather along rows over the data-parallel group, in rank order. Ranks may have any number of rows."""

    def send(self, x: Tensor) -> None:
        """Sends each token's row to the next pipeline stage, which may still be busy with earlier steps."""

    def receive(self, width: int) -> Tensor:
        """Receives what the previous pipeline stage sent."""


class Model(Protocol):
    """What a backend needs of an architecture. Sampling from the logits is the backend's own last op."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def layer_states(self) -> tuple[LayerState, ...]: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor | None:
        """Each sample row's logits, on the last pipeline stage. It must always call the same ops, for replay."""


def draft_pass_of(model: Model) -> Callable[[Ops[Tensor]], Tensor] | None:
    """If this rank has a draft head, what its steps run in place of `forward`."""
    return getattr(model, "draft", None) if getattr(model, "draft_head", None) else None


def logit_count(model: Model) -> int:
    """The columns that `forward` returns. A pooling model's are not a vocabulary."""
    count: int = getattr(model, "output_size", model.vocab_size)
    return count
