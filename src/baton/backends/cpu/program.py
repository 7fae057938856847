"""Builds a native `Machine` from a model's recorded ops and one set of weights."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from baton.backends.cpu import _native
from baton.backends.cpu.activations import Activations, View
from baton.backends.cpu.host_memory import HostMemory
from baton.backends.cpu.links import LinkSpec
from baton.backends.cpu.packing import Bias, Biases, InputOrders, Matrices, Matrix, WeightArena
from baton.backends.cpu.recorder import NativeCall
from baton.backends.pool import PoolMemory
from baton.backends.runner import RunnerOptions
from baton.ops.protocol import Weight
from baton.ops.weights import WeightReader
from baton.runtime.machine import usable_cores

BEGIN_DRAFT_HEAD = NativeCall("begin_draft_head", ())


@dataclass(frozen=True)
class ProgramSpec:
    """Everything but the weights that a `Machine` is built from, so a weight update keeps the pool and links."""

    calls: Sequence[NativeCall]
    vocab_size: int
    instruction_set: str
    options: RunnerOptions
    pool: PoolMemory
    core_share: HostMemory  # which of this host's workers are busy
    links: Mapping[str, _native.GroupLink]

    @property
    def products(self) -> list[Matrix]:
        """The GEMMs that LoRA adapters may change."""
        return [call.matrices[0] for call in self.calls if call.op == "reduce_for_adapters"]

    @property
    def experts_by_route(self) -> list[int]:
        """Without a draft head's."""
        calls = takewhile(lambda call: call is not BEGIN_DRAFT_HEAD, self.calls)
        logits = [call.arguments[0] for call in calls if call.op == "route"]
        return [view.width for view in logits if isinstance(view, View)]

    def build(self, reader: WeightReader, stack: ExitStack) -> _native.Machine:
        """Closing `stack` frees the machine's threads, weights and activations."""
        options = self.options
        matrices = (matrix for call in self.calls for matrix in call.matrices)
        arena = WeightArena(matrices, reader, self.instruction_set, options)
        stack.callback(arena.shared.close)
        buffers_by_op = [[item.buffer for item in call.arguments if isinstance(item, View)] for call in self.calls]
        activations = Activations(buffers_by_op, options.max_rows)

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
                case Biases():
                    return np.concatenate([arena.bias_values(bias) for bias in argument.each])
                case InputOrders():
                    return np.concatenate([reader.input_order(weight) for weight in argument.weights]).tolist()
                case LinkSpec():
                    return self.links[argument.group]
                case Weight():
                    return reader.read(argument).astype(np.float32).ravel()
            return argument

        machine = _native.Machine(
            instruction_set=self.instruction_set,
            tuning=_native.best_tuning(),
            threads=options.threads,
            max_rows=options.max_rows,
            vocab_size=self.vocab_size,
            page_size=options.layout.page_size,
            page_count=options.page_count,
            state_count=options.state_count,
            weights=arena.shared.memory,
            activations=activations.memory,
            pool=self.pool.memory,
            board=self.core_share.memory,
            slot=self.core_share.slot,
            cores=usable_cores(),
        )
        stack.callback(machine.close)
        for call in self.calls:
            getattr(machine, call.op)(*map(resolve, call.arguments))
        return machine
