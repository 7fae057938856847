"""What the engine needs of a backend that holds a loaded model."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from baton.backends.groups import Groups
from baton.backends.pool_bytes import PoolBytes
from baton.core.step import StepPlan, StepResult
from baton.layout import PageLayout, PoolLayout

Quantization = Literal["int8"]


@dataclass(frozen=True)
class TorchOptions:
    device: str = "cpu"  # or such as "cuda:0"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of matrices and activations
    uses_triton: bool = False
    graph_rows: int = 0  # the most answers in a step that is replayed from a graph
    context_tokens: int = 2048  # of the longest sequence
    max_sequences: int = 1  # in one step


@dataclass(frozen=True)
class RunnerOptions:
    layout: PageLayout
    page_count: int
    max_rows: int  # of one step, which also bounds its segments and readouts
    threads: int
    quantization: Quantization | None = None
    shares_pool: bool = False  # keep the pool in a memory file, for other workers on this host to read
    tail_count: int = 0
    groups: Groups = Groups()
    torch: TorchOptions = field(default_factory=TorchOptions)

    @property
    def pool(self) -> PoolLayout:
        return PoolLayout(self.layout, self.page_count, self.tail_count)


class Runner(Protocol):
    """Runs steps in the order given, away from the caller's thread."""

    @property
    def numerics_id(self) -> str:
        """Runners with equal ids and weights give equal bits."""

    @property
    def weights_id(self) -> str:
        """A digest of the checkpoint's tensors, the same wherever and however they are stored."""

    @property
    def pool(self) -> PoolBytes:
        """The KV pool's bytes, laid out as `RunnerOptions.pool` says."""

    @property
    def pool_descriptor(self) -> int | None:
        """The memory file that starts with the pool, if it is shared."""

    def submit(self, plan: StepPlan) -> None:
        """Queue a step and return at once."""

    def fileno(self) -> int:
        """A descriptor that is readable while finished steps wait to be collected."""

    def collect(self) -> list[StepResult]:
        """The results of the steps finished since the last call, oldest first. Never blocks."""

    def close(self) -> None:
        """Stop the threads and give up the memory."""
