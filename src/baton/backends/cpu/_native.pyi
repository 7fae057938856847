from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from baton.backends.cpu.offsets import FactorsPlace, MatrixPlace
from baton.core.step import StepPlan
from baton.memory.allocation import Memory

KERNEL_VERSION: int
OVERREAD_BYTES: int

_Logprobs = tuple[float, list[tuple[int, float]], list[float], bytes]

class Codes(Enum):
    bfloat16 = 0
    float16 = 1
    rotated_int8 = 2
    uint4 = 3
    uint5 = 4
    uint6 = 5
    int8 = 6
    table = 7
    small_table = 8
    fp8 = 9

class InputForm(Enum):
    floats = 0
    rotated_int8 = 1
    int8_by_16 = 2
    int8_by_32 = 3

class FactorRole(Enum):
    scale = 0
    zero = 1
    offset = 2

class FactorType(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    e4m3 = 3
    e8m0 = 4
    int8 = 5

class WeightFormat:
    def __init__(
        self,
        codes: Codes,
        group: int = 0,
        scale: float = 1.0,
        zero: float = 0.0,
        factors: Sequence[tuple[FactorRole, FactorType, int]] = (),
        levels: Sequence[int] = (),
    ) -> None: ...
    def column_bytes(self, depth: int, /) -> int: ...
    @property
    def input_form(self) -> InputForm: ...

class StateFormat(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3

class Activation(Enum):
    silu = 0
    gelu = 1
    sigmoid = 2
    gelu_erf = 3
    relu2 = 4
    tanh = 5
    identity = 6

class Pooling(Enum):
    last = 0
    cls = 1
    mean = 2
    max = 3

class Tuning(Enum):
    usual = 0
    intel = 1

def best_tuning() -> Tuning: ...
def mark_idle(board: Memory, slot: int, /) -> None: ...
def thread_share(board: Memory, slot: int, cores: int, /) -> int: ...
def instruction_sets() -> dict[str, int]: ...
def pack(
    instruction_set: str,
    arena: Memory,
    place: MatrixPlace,
    source: NDArray[np.uint8],
    factors: Sequence[NDArray[np.uint8]],
    columns: NDArray[np.int32],
) -> None: ...
def input_floats(form: InputForm, width: int, /) -> int: ...
def unpack_fields(packed: NDArray[np.uint8], bits: int, run: int, fields: NDArray[np.uint8]) -> None: ...
def round_rows(
    weights: NDArray[np.float32],
    bits: int,
    codes: NDArray[np.uint8],
    block_scales: NDArray[np.uint16],
    group_scales: NDArray[np.int8],
    zeros: NDArray[np.int8],
) -> None: ...

class LinkShape:
    def __init__(self, members: int, lead_rounds: int, slot_floats: int) -> None: ...
    @property
    def size_bytes(self) -> int: ...
    def slot_start_bytes(self, slot: int, member: int, /) -> int: ...

class GroupLink:
    def __init__(self, memory: Memory, shape: LinkShape, member: int) -> None: ...
    def next_to_forward(self) -> tuple[int, int] | None: ...
    def finish_forward(self) -> None: ...
    def close(self) -> None: ...

class Machine:
    """Runs a recorded program. It also has one method per op in csrc/ops/ops.h, which `NativeCall.op` names."""

    def __init__(
        self,
        *,
        instruction_set: str,
        tuning: Tuning,
        threads: int,
        max_rows: int,
        vocab_size: int,
        page_size: int,
        page_count: int,
        state_count: int,
        weights: Memory,
        activations: Memory,
        pool: Memory,
        board: Memory,
        slot: int,
        cores: int,
    ) -> None: ...
    def add_adapter(self, number: int, memory: Memory, places: list[FactorsPlace], /) -> None: ...
    def remove_adapter(self, number: int, /) -> None: ...
    def submit(self, plan: StepPlan, is_timed: bool, counts_experts: bool, /) -> None: ...
    def submit_masks(self, masks: Sequence[bytes], /) -> None: ...
    def fileno(self) -> int: ...
    def collect(
        self,
    ) -> list[tuple[list[int], list[_Logprobs | None], int, list[tuple[int, int]], list[int], *tuple[int, ...]]]:
        """Each step's tokens, log probabilities and number of rows, then its ops' starts and its experts' counts.

        Any rows that are not finite follow.
        """

    def close(self) -> None: ...
