"""The CPU backend's `Runner`: compiles a model into a native program and submits steps to it."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from baton.backends.cpu import _native
from baton.backends.cpu.activations import View
from baton.backends.cpu.adapters import PackedAdapter, pack_adapter
from baton.backends.cpu.cores import CoreShare
from baton.backends.cpu.links import LinkSpec, join_groups
from baton.backends.cpu.packing import integer_format
from baton.backends.cpu.profile import CpuProfile
from baton.backends.cpu.program import BEGIN_DRAFT_HEAD, ProgramSpec
from baton.backends.cpu.quantization import quantizing
from baton.backends.cpu.recorder import NativeCall, Recorder
from baton.backends.pool import PoolMemory
from baton.backends.runner import Profile, ProfileOptions, RunnerOptions
from baton.core.step import Logprobs, StepPlan, StepResult
from baton.errors import SetupError
from baton.ops.adapter import AdapterWeights
from baton.ops.protocol import Model, draft_pass_of
from baton.ops.weights import WeightReader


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
        calls: list[NativeCall] = []
        formats = cache(partial(integer_format, quantizing(reader, options.quantization)))

        def record(forward: Callable[[Recorder], View | None]) -> None:
            if (logits := forward(recorder := Recorder(options.pool, [], formats, options.groups))) is not None:
                recorder.sample(logits)
            calls.extend(recorder.calls)

        record(model.forward)
        if draft_pass := draft_pass_of(model):
            calls.append(BEGIN_DRAFT_HEAD)
            record(draft_pass)
        uses = [item for call in calls for item in call.arguments if isinstance(item, LinkSpec)]
        precision = options.quantization or "w16"  # a checkpoint's own formats are part of its weights id
        self.numerics_id = f"cpu/k{_native.KERNEL_VERSION}/{precision}/kv-{options.layout.dtype}"

        self._adapters: dict[int, PackedAdapter] = {}
        self._profile: CpuProfile | None = None
        self._expert_counts: NDArray[np.int64] | None = None  # of each `route` op in turn
        self._machine: _native.Machine | None = None
        self._loaded = ExitStack()  # the machine and its weights
        with ExitStack() as stack:
            self._pool = stack.enter_context(closing(PoolMemory(options, _native.OVERREAD_BYTES)))
            self._core_share = CoreShare()
            stack.callback(self._core_share.shared.close)
            self._idle_pipe = os.pipe()  # to wait on while there is no machine
            for end in self._idle_pipe:
                stack.callback(os.close, end)
            stack.callback(self.release_weights)
            links = join_groups(options.groups, uses, options.max_rows, stack)
            self._program_spec = ProgramSpec(
                calls, model.vocab_size, instruction_set, options, self._pool, self._core_share.shared, links
            )
            self.load_weights(reader)
            self._opened = stack.pop_all()
        self.pool = self._pool.memory[: options.pool.size_bytes].data
        self.pool_descriptor = self._pool.descriptor

    def submit(self, plan: StepPlan) -> None:
        if self._machine is None:
            raise ValueError("the runner is closed, or its weights are released")
        self._pool.prepare_for(plan)
        if plan.core_weight:
            self._core_share.set_weight(plan.core_weight)
        is_timed = self._profile is not None and not self._profile.is_full
        self._machine.submit(plan, is_timed, self._expert_counts is not None)
        self._core_share.sweep()

    def submit_masks(self, masks: Sequence[bytes]) -> None:
        assert self._machine is not None
        self._machine.submit_masks(masks)

    def fileno(self) -> int:
        return self._machine.fileno() if self._machine else self._idle_pipe[0]

    def collect(self) -> list[StepResult]:
        results = []
        steps = self._machine.collect() if self._machine else []
        for tokens, raws, rows, op_starts_ns, expert_counts, *non_finite_rows in steps:
            logprobs = [raw and Logprobs.pack(*raw) for raw in raws]
            results.append(StepResult(tokens, logprobs, non_finite_rows))
            if op_starts_ns and self._profile:
                self._profile.add_step(rows, op_starts_ns)
            if expert_counts and self._expert_counts is not None:
                self._expert_counts += expert_counts[: len(self._expert_counts)]
        return results

    def close(self) -> None:
        self._opened.close()
        self._adapters.clear()
        self.pool = memoryview(b"")

    def add_adapter(self, number: int, adapter: AdapterWeights) -> None:
        lanes = _native.instruction_sets()[self._program_spec.instruction_set]
        packed = pack_adapter(adapter, self._program_spec.products, lanes)
        if self._machine:
            self._machine.add_adapter(number, *packed)
        self._adapters[number] = packed

    def remove_adapter(self, number: int) -> None:
        self._adapters.pop(number, None)
        if self._machine:
            self._machine.remove_adapter(number)

    def load_weights(self, reader: WeightReader) -> None:
        """Frees the old weights only after the new ones load. It never overwrites them, as other workers share them."""
        with ExitStack() as stack:
            machine = self._program_spec.build(quantizing(reader, self._program_spec.options.quantization), stack)
            for number, packed in self._adapters.items():
                machine.add_adapter(number, *packed)
            self.release_weights()
            self._machine, self._loaded = machine, stack.pop_all()

    def release_weights(self) -> None:
        self._machine = None
        self._loaded.close()

    def release_pool(self) -> None:
        self._pool.release()

    def restore_pool(self) -> None:
        """Does nothing: the OS faults pages back in as steps touch them."""

    def start_profile(self, options: ProfileOptions) -> None:
        self._profile = CpuProfile(self._program_spec.calls, options.record_shapes) if options.has_ops else None

    def stop_profile(self) -> Profile:
        profile, self._profile = self._profile, None
        return Profile(profile.events() if profile else [])

    def start_counting_experts(self) -> None:
        self._expert_counts = np.zeros(sum(self._program_spec.experts_by_route), np.int64)

    def stop_counting_experts(self) -> list[NDArray[np.int64]]:
        counts, self._expert_counts = self._expert_counts, None
        ends = np.cumsum(self._program_spec.experts_by_route, dtype=np.int64)
        return [] if counts is None else np.split(counts, ends)[:-1]
