"""`Runner`, the model runner interface that each backend gives the engine, and its options."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.backends.groups import Groups
from baton.core.step import StepPlan, StepResult
from baton.layout import PageLayout, PoolLayout
from baton.memory.pool_bytes import PoolBytes
from baton.ops.adapter import AdapterWeights
from baton.ops.weights import WeightReader
from baton.runtime.tracing import Event

# The torch backend attends in slices of this many scores, since with a mask PyTorch may materialize them all.
MAX_SLICE_SCORES = 2**26

Quantization = Literal["int8", "int4"]


@dataclass(frozen=True)
class TorchOptions:
    device: str = "cpu"  # or such as "cuda:0"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of matrices and activations
    uses_triton: bool = False
    graph_rows: int = 0  # of the largest step that is replayed from a CUDA graph
    context_tokens: int = 2048  # of the longest sequence
    max_sequences: int = 1  # in one step


@dataclass(frozen=True)
class RunnerOptions:
    layout: PageLayout
    page_count: int
    max_rows: int  # the most tokens in one step, which also bounds its segments and sample rows
    threads: int
    quantization: Quantization | None = None
    shares_pool: bool = False  # other workers on this host may read the pool, through `pool_descriptor`
    state_count: int = 0
    groups: Groups = Groups()
    torch: TorchOptions = field(default_factory=TorchOptions)

    @property
    def pool(self) -> PoolLayout:
        return PoolLayout(self.layout, self.page_count, self.state_count)


Activity = Literal["CPU", "GPU", "MEM"]


@dataclass(frozen=True)
class ProfileOptions:
    activities: tuple[Activity, ...] = ("CPU", "GPU")  # where there is no GPU, either records the backend's ops
    with_stack: bool = False
    record_shapes: bool = False

    @property
    def has_ops(self) -> bool:
        return bool({"CPU", "GPU"}.intersection(self.activities))


class Profile(NamedTuple):
    events: list[Event]  # on the clock of `tracing.now_us`
    memory_snapshot: dict[str, Any] | None = None  # of a GPU's allocator, for MEM


class Runner(Protocol):
    """Runs steps in the order given, away from the caller's thread."""

    @property
    def numerics_id(self) -> str:
        """Identifies the kernels and precisions. On the cpu backend, equal ids and weights give the same bits."""

    @property
    def pool(self) -> PoolBytes:
        """The KV pool's bytes, laid out as `RunnerOptions.pool` says."""

    @property
    def pool_descriptor(self) -> int | None:
        """If the pool is shared, a memory file that starts with it, or on a GPU holds its CUDA IPC handle."""

    def submit(self, plan: StepPlan) -> None:
        """Queue a step and return at once. The plan may be read later, so its arrays must not change."""

    def submit_masks(self, masks: Sequence[bytes]) -> None:
        """`StepMasks` for the next step that has pending ones. That step may be submitted later."""

    def fileno(self) -> int:
        """A descriptor that is readable while finished steps wait to be collected."""

    def collect(self) -> list[StepResult]:
        """The results of the steps finished since the last call, oldest first. Never blocks."""

    def close(self) -> None:
        """Stop the threads and give up the memory."""

    # The methods below block. Call them one at a time, with no step in flight. They may change `fileno`.

    def add_adapter(self, number: int, adapter: AdapterWeights) -> None:
        """Loads a LoRA adapter under a positive number, which segments refer to. A failure changes nothing."""

    def remove_adapter(self, number: int) -> None: ...

    def load_weights(self, reader: WeightReader) -> None:
        """Replaces the weights with others of the same shapes, or reloads released ones. Adapters stay loaded."""

    def release_weights(self) -> None:
        """Frees the weights' memory. No step may run before `load_weights`."""

    def release_pool(self) -> None:
        """Frees the KV pool's memory, and loses its contents. No step may run before `restore_pool`."""

    def restore_pool(self) -> None:
        """Reallocates the KV pool. On a GPU, this may change `pool`."""

    def start_profile(self, options: ProfileOptions) -> None: ...

    def stop_profile(self) -> Profile:
        """What has run since `start_profile`."""

    def start_counting_experts(self) -> None: ...

    def stop_counting_experts(self) -> list[NDArray[np.int64]]:
        """For each `route` op in order, how many of this rank's rows have chosen each expert since the start.

        The list may be empty if no step has run.
        """
