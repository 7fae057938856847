"""Turns a model into a native program, and passes steps to it."""

import os
from collections import defaultdict
from contextlib import ExitStack, closing

from baton.backends.cpu import _native
from baton.backends.cpu.blueprint import Blueprint
from baton.backends.cpu.cores import CoreBoard
from baton.backends.cpu.links import Via, join_groups
from baton.backends.cpu.recorder import Call, Recorder
from baton.backends.ops import Model
from baton.backends.pool import PoolMemory
from baton.backends.runner import RunnerOptions
from baton.core.step import Logprobs, StepPlan, StepResult
from baton.errors import SetupError
from baton.models.tensors import WeightReader


def choose_instruction_set() -> str:
    """The fastest that this processor runs, unless BATON_CPU_ISA names another."""
    supported = list(_native.instruction_sets())
    name = os.environ.get("BATON_CPU_ISA") or supported[0]
    if name not in supported:
        raise SetupError(
            f"BATON_CPU_ISA is {name!r}, which this processor does not run. "
            f"Unset it, or choose from {', '.join(supported)}."
        )
    return name


class CpuRunner:
    def __init__(self, model: Model, reader: WeightReader, options: RunnerOptions) -> None:
        instruction_set = choose_instruction_set()
        precision = options.quantization or "w16"
        self.numerics_id = f"cpu/{instruction_set}/k{_native.KERNEL_VERSION}/{precision}/kv-{options.layout.dtype}"

        self._calls: list[Call] = []
        recorder = Recorder(options.pool, self._calls, options.quantization == "int8", options.groups)
        if (logits := model.forward(recorder)) is not None:
            recorder.sample(logits)
        uses = [item for call in self._calls for item in call.arguments if isinstance(item, Via)]

        self._machine: _native.Machine | None = None
        self._loaded = ExitStack()  # the machine and its weights
        with ExitStack() as stack:
            self._pool = stack.enter_context(closing(PoolMemory(options, _native.OVERREAD_BYTES)))
            self._board = CoreBoard()
            stack.callback(self._board.shared.close)
            self._silent_pipe = os.pipe()  # to wait on while there is no machine
            for end in self._silent_pipe:
                stack.callback(os.close, end)
            stack.callback(self.release_weights)
            links = join_groups(options.groups, uses, options.max_rows, stack)
            self._blueprint = Blueprint(
                self._calls, model.vocab_size, instruction_set, options, self._pool, self._board.shared, links
            )
            self.load_weights(reader)
            self._opened = stack.pop_all()
        self.pool = self._pool.memory[: options.pool.size_bytes].data
        self.pool_descriptor = self._pool.descriptor

    def submit(self, plan: StepPlan) -> None:
        if self._machine is None:
            raise ValueError("the runner is closed, or its weights are released")
        self._pool.prepare_for(plan)
        self._machine.submit(plan)
        self._board.sweep()

    def fileno(self) -> int:
        return self._machine.fileno() if self._machine else self._silent_pipe[0]

    def collect(self) -> list[StepResult]:
        return [
            StepResult(tokens, [raw and Logprobs(raw[0], tuple(raw[1]), tuple(raw[2]), raw[3]) for raw in logprobs])
            for tokens, logprobs in (self._machine.collect() if self._machine else ())
        ]

    def close(self) -> None:
        self._opened.close()
        self.pool = memoryview(b"")

    def load_weights(self, reader: WeightReader) -> None:
        """The old weights go only once the new are whole, and are never written to: other workers may share them."""
        with ExitStack() as stack:
            machine = self._blueprint.build(reader, stack)
            self.weights_id = reader.digest()
            self.release_weights()
            self._machine, self._loaded = machine, stack.pop_all()

    def release_weights(self) -> None:
        self._machine = None
        self._loaded.close()

    def release_pool(self) -> None:
        self._pool.release()

    def restore_pool(self) -> None:
        """Pages come back as steps touch them."""

    def start_timing(self) -> None:
        self._machine.start_timing()

    def op_seconds(self) -> dict[str, float]:
        """The wall time in each kind of op since `start_timing`. Products are told apart by shape."""
        totals: defaultdict[str, float] = defaultdict(float)
        for call, seconds in zip(self._calls, self._machine.op_seconds(), strict=True):
            shapes = [f"{item.depth}x{item.outputs}" for item in call.matrices[:1]]
            totals[" ".join([call.op, *shapes])] += seconds
        return dict(totals)
