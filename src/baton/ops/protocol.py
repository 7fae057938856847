"""The ops that models are written against.

A tensor is opaque to a model. It stands for a float32 matrix with a row for each token of the step, or, after
`sampled_rows`, for each readout. Weights are passed by name, so each backend keeps them in its own form. An op that
takes a `layer` reads and writes that layer's state in the pool, and so needs a row for each token.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from baton.layout import LayerState
from baton.ops.weights import Projection as Projection
from baton.ops.weights import Weight as Weight

Tensor = TypeVar("Tensor")

Activation = Literal["silu", "gelu", "sigmoid"]  # gelu is the tanh form


class Routing(NamedTuple):
    """How a row's logits become a choice of experts. Among equals the lowest index wins."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True  # the chosen experts' scores, to a sum of 1
    scale: float = 1.0  # of those weights, after that
    bias: Weight | None = None  # added to the scores for choosing, and not for weighing
    # Only experts of the `top_groups` best of `groups` equal runs count. A run's merit is its best scores' sum.
    groups: int = 1
    top_groups: int = 1
    scores_per_group: int = 1


class Expert(NamedTuple):
    """down(silu(gate(x)) * up(x))."""

    gate: Weight
    up: Weight
    down: Weight


class Ops(Protocol[Tensor]):
    def embed(self, table: Weight, scale: float = 1.0, first_token: int = 0) -> Tensor:
        """The table's row for each token times `scale`, or the row that its segment brings.

        The table may be a part of the vocabulary, from `first_token` on. Other tokens then get zeros, and so do rows
        that a segment brings, unless it is the first part.
        """

    def embed_positions(self, table: Weight) -> Tensor:
        """The table's row for each token's position."""

    def rms_norm(self, x: Tensor, scale: Weight, epsilon: float) -> Tensor:
        """x / sqrt(mean(x^2) + epsilon) * scale, in each run of as many columns as `scale` has."""

    def layer_norm(self, x: Tensor, scale: Weight, bias: Weight, epsilon: float) -> Tensor:
        """(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias, in each row."""

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        """The projections of x side by side, plus `add`. They agree in `keeps_precision`."""

    def gated_linear(self, x: Tensor, gate: Projection, up: Projection, activation: Activation = "silu") -> Tensor:
        """activation(gate(x)) * up(x)."""

    def head_linear(self, x: Tensor, weight: Weight, heads: int) -> Tensor:
        """Each head of x times its own rows of `weight`, which is [heads * outputs, inputs] and keeps precision."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """x * activation(gates), where `gates` is as wide as x or is one column."""

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Consecutive groups of columns."""

    def rotary_angles(self, frequencies: Sequence[float], scale: float = 1.0) -> Tensor:
        """The cosines, then the sines, of each token's position times each frequency, all times `scale`."""

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        """With n angles, turn values i and i + n of each head together by angle i. Values from 2n on stay."""

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float) -> Tensor:
        """Round keys and values into the layer's pages, then attend causally to what the pages hold.

        Scores are multiplied by `scale`. A layer with a window reads nothing behind it.
        """

    def bidirectional_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float
    ) -> Tensor:
        """The same, where each token sees all of its segment. That starts at position 0, in a layer with no window."""

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, latents: Tensor, rotary_keys: Tensor, layer: int, scale: float
    ) -> Tensor:
        """The same, where all heads share one key, a latent and its rotary key, and one value, the latent."""

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        """The chosen experts' indices in rising order, then their weights."""

    def experts(
        self, x: Tensor, routes: Tensor, experts: Sequence[Expert], add: Tensor | None, first: int = 0
    ) -> Tensor:
        """`add` if given, plus each chosen expert's weighted output in turn.

        `experts` starts with number `first`, and a chosen expert that is not among them adds nothing.
        """

    def short_convolution(self, x: Tensor, weight: Weight, layer: int) -> Tensor:
        """silu of each column's latest values times `weight`, which is [taps, columns], oldest first.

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

    def sampled_rows(self, x: Tensor) -> Tensor:
        """The row of each readout. Any row of x that is not finite is reported in the step's result."""

    def report_hidden_state(self, x: Tensor) -> None:
        """Give each readout that asks for it its row of x."""

    # Between ranks, over their `Groups`. A sum is taken in the order of the members, so all get the same bits.

    def all_reduce(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """The sum of the tensor group's x, plus `add`."""

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """The tensor group's x, which have these widths, side by side."""

    def gather_rows(self, x: Tensor) -> Tensor:
        """The data group's rows of x, in the order of the members. Each has its own number of them, or none."""

    def scatter_rows(self, x: Tensor, own: Tensor) -> Tensor:
        """The sum of the data group's x, in the rows that this rank's `own` went to when it was gathered."""

    def send(self, x: Tensor) -> None:
        """Give each token's row to the next stage, which may still be busy with earlier steps."""

    def receive(self, width: int) -> Tensor:
        """What the stage before has sent."""


class Model(Protocol):
    """What a backend needs of an architecture. Sampling from the logits is the backend's own last op."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def layer_states(self) -> tuple[LayerState, ...]: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor | None:
        """The logits of each readout, in the last stage. Backends may record its ops, so they never vary."""
