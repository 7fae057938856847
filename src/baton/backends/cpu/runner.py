"""Turns a model into a native program, and passes steps to it."""

import os
from collections import defaultdict
from contextlib import ExitStack

import numpy as np

from baton.backends.cpu import _native
from baton.backends.cpu.activations import Activations, View
from baton.backends.cpu.cores import CoreBoard
from baton.backends.cpu.links import Via, join_groups
from baton.backends.cpu.packing import Arena, Bias, Matrices, Matrix
from baton.backends.cpu.recorder import Call, Recorder
from baton.backends.ops import Model, Weight
from baton.backends.pool import PoolMemory
from baton.backends.runner import RunnerOptions
from baton.core.step import Logprobs, StepPlan, StepResult
from baton.errors import SetupError
from baton.machine import usable_cores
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
        layout = options.layout
        self._pool = PoolMemory(options, _native.OVERREAD_BYTES)

        self._calls: list[Call] = []
        recorder = Recorder(options.pool, self._calls, options.quantization == "int8", options.groups)
        if (logits := model.forward(recorder)) is not None:
            recorder.sample(logits)
        matrices = (matrix for call in self._calls for matrix in call.matrices)
        arena = Arena(matrices, reader, instruction_set, options)
        self._board = CoreBoard()
        self._shared = [arena.shared, self._board.shared]
        buffers_by_op = [[item.buffer for item in call.arguments if isinstance(item, View)] for call in self._calls]
        activations = Activations(buffers_by_op, options.max_rows)
        uses = [item for call in self._calls for item in call.arguments if isinstance(item, Via)]
        with ExitStack() as relays:
            links = join_groups(options.groups, uses, options.max_rows, relays)
            self._relays = relays.pop_all()

        def resolve(argument: object) -> object:
            match argument:
                case View():
                    return activations.place(argument)
                case Matrix():
                    return arena.places[argument]
                case Matrices():
                    return [arena.places[matrix] for matrix in argument.each]
                case Bias():
                    return arena.bias_values(argument)
                case Via():
                    return links[argument.group]
                case Weight():
                    return reader.read(argument).astype(np.float32).ravel()
            return argument

        self._machine = _native.Machine(
            instruction_set=instruction_set,
            threads=options.threads,
            max_rows=options.max_rows,
            vocab_size=model.vocab_size,
            page_size=layout.page_size,
            page_count=options.page_count,
            tail_count=options.tail_count,
            weights=arena.shared.memory,
            activations=activations.memory,
            pool=self._pool.memory,
            board=self._board.shared.memory,
            slot=self._board.shared.slot,
            cores=usable_cores(),
        )
        for call in self._calls:
            getattr(self._machine, call.op)(*map(resolve, call.arguments))

        self.pool = self._pool.memory[: options.pool.size_bytes].data
        self.pool_descriptor = self._pool.descriptor
        precision = options.quantization or "w16"
        self.numerics_id = f"cpu/{instruction_set}/k{_native.KERNEL_VERSION}/{precision}/kv-{layout.dtype}"
        self.weights_id = reader.digest()

    def submit(self, plan: StepPlan) -> None:
        self._pool.prepare_for(plan)
        self._machine.submit(plan)
        self._board.sweep()

    def fileno(self) -> int:
        return self._machine.fileno()

    def collect(self) -> list[StepResult]:
        return [
            StepResult(tokens, [raw and Logprobs(raw[0], tuple(raw[1]), tuple(raw[2]), raw[3]) for raw in logprobs])
            for tokens, logprobs in self._machine.collect()
        ]

    def close(self) -> None:
        self._machine.close()
        self._relays.close()
        while self._shared:
            self._shared.pop().close()
        self._pool.close()
        self.pool = memoryview(b"")

    def start_timing(self) -> None:
        self._machine.start_timing()

    def op_seconds(self) -> dict[str, float]:
        """The wall time in each kind of op since `start_timing`. Products are told apart by shape."""
        totals: defaultdict[str, float] = defaultdict(float)
        for call, seconds in zip(self._calls, self._machine.op_seconds(), strict=True):
            shapes = [f"{item.depth}x{item.outputs}" for item in call.matrices[:1]]
            totals[" ".join([call.op, *shapes])] += seconds
        return dict(totals)
