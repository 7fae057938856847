from enum import Enum

import numpy as np
from numpy.typing import NDArray

from baton.backends.cpu.places import LayerPlace, MatrixPlace, TensorPlace
from baton.backends.memory import Memory
from baton.core.step import StepPlan

KERNEL_VERSION: int
OVERREAD_BYTES: int
INT8_BLOCK: int
INT8_WEIGHT_BLOCK_BYTES: int
INT8_INPUT_BLOCK_FLOATS: int

class WeightFormat(Enum):
    bfloat16 = 0
    float16 = 1
    int8 = 2

def mark_idle(board: Memory, slot: int, /) -> None: ...
def instruction_sets() -> dict[str, int]: ...
def pack(
    instruction_set: str,
    arena: Memory,
    place: MatrixPlace,
    source: NDArray[np.uint8],
    columns: NDArray[np.int32],
) -> None: ...

class Machine:
    def __init__(
        self,
        *,
        instruction_set: str,
        threads: int,
        max_rows: int,
        vocab_size: int,
        page_size: int,
        page_count: int,
        page_stride_bytes: int,
        kv_is_float16: bool,
        weights: Memory,
        activations: Memory,
        pool: Memory,
        board: Memory,
        slot: int,
        cores: int,
    ) -> None: ...
    def embed(self, table: MatrixPlace, output: TensorPlace, /) -> None: ...
    def rms_norm(
        self, input: TensorPlace, scale: NDArray[np.float32], epsilon: float, output: TensorPlace, /
    ) -> None: ...
    def quantize(self, input: TensorPlace, output: TensorPlace, /) -> None: ...
    def linear(
        self,
        input: TensorPlace,
        matrix: MatrixPlace,
        bias: NDArray[np.float32],
        gated: bool,
        add: TensorPlace | None,
        output: TensorPlace,
    ) -> None: ...
    def rotary_angles(self, frequencies: NDArray[np.float32], output: TensorPlace, /) -> None: ...
    def rotary(self, input: TensorPlace, angles: TensorPlace, output: TensorPlace, /) -> None: ...
    def store_kv(self, keys: TensorPlace, values: TensorPlace, layer: LayerPlace, /) -> None: ...
    def attend(self, queries: TensorPlace, layer: LayerPlace, output: TensorPlace, /) -> None: ...
    def readout_rows(self, input: TensorPlace, output: TensorPlace, /) -> None: ...
    def report_hidden_state(self, input: TensorPlace, /) -> None: ...
    def sample(self, logits: TensorPlace, /) -> None: ...
    def submit(self, plan: StepPlan, /) -> None: ...
    def fileno(self) -> int: ...
    def collect(
        self,
    ) -> list[tuple[list[int], list[tuple[float, list[tuple[int, float]], list[float], bytes] | None]]]: ...
    def close(self) -> None: ...
    def start_timing(self) -> None: ...
    def op_seconds(self) -> list[float]: ...
