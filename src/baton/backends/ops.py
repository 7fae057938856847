"""The ops that models are written against.

A tensor is opaque to a model. It stands for a float32 matrix with a row for each token of the step, or, after
`readout_rows`, for each readout. Weights are passed by name, so each backend keeps them in its own form.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from baton.layout import AttentionState

Tensor = TypeVar("Tensor")


class Weight(NamedTuple):
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


class Projection(NamedTuple):
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]


class Ops(Protocol[Tensor]):
    def embed(self, table: Weight) -> Tensor:
        """The table's row for each token, or the row that its segment brings."""

    def rms_norm(self, x: Tensor, scale: Weight, epsilon: float) -> Tensor:
        """x / sqrt(mean(x^2) + epsilon) * scale, in each row."""

    def linear(self, x: Tensor, *projections: Projection, add: Tensor | None = None) -> Tensor:
        """The projections of x side by side, plus `add`."""

    def gated_linear(self, x: Tensor, gate: Projection, up: Projection) -> Tensor:
        """silu(gate(x)) * up(x)."""

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Consecutive groups of columns."""

    def rotary_angles(self, frequencies: Sequence[float]) -> Tensor:
        """The cosines, then the sines, of each token's position times each frequency."""

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        """In each head, turn value i together with value i + head_dim / 2 by angle i."""

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, layer: int) -> Tensor:
        """Round keys and values into the layer's pages, then attend causally to what the pages hold."""

    def readout_rows(self, x: Tensor) -> Tensor:
        """The row of each readout."""

    def report_hidden_state(self, x: Tensor) -> None:
        """Give each readout that asks for it its row of x."""


class Model(Protocol):
    """What a backend needs of an architecture. Sampling from the logits is the backend's own last op."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def layer_states(self) -> tuple[AttentionState, ...]: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """The logits of each readout. It must call the same ops every time, as a backend may record them."""
