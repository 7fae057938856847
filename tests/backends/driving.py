"""Drives runners directly, without the engine."""

import pickle
import select
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from baton.backends import Runner, RunnerOptions, load_runner
from baton.backends.runner import TorchOptions
from baton.checkpoint.checkpoint import Checkpoint
from baton.core.step import LogprobOptions, SampleRow, Sampling, Segment, StepPlan, StepResult
from baton.layout import AttentionState, LayerState, PageLayout, uses_state_pages
from baton.ops.formats import Format, QuantizedRows
from baton.ops.protocol import Ops, Weight

GREEDY = Sampling(temperature=0)


@dataclass
class Sketch:
    """A model made of one function, and the reader of its weights."""

    forward: Callable[[Ops[Any]], Any]
    vocab_size: int
    tensors: Mapping[str, Any]  # arrays, or quantized rows
    layer_states: tuple[LayerState, ...] = (AttentionState(1, 2),)

    def read(self, weight: Weight) -> NDArray[Any]:
        return weight.arrange(self.tensors[weight.name])

    def format_of(self, weight: Weight) -> Format | None:
        return getattr(self.tensors[weight.name], "format", None)

    def read_quantized(self, weight: Weight) -> list[QuantizedRows]:
        return [self.tensors[weight.name]]

    def note(self, weight: Weight) -> None:
        pass

    def digest(self) -> str:
        return xxh3_128_hexdigest(pickle.dumps(self.tensors))


def options_for(
    layers: tuple[LayerState, ...],
    *,
    page_size: int = 16,
    kv_dtype: Any = "float16",
    recurrent_dtype: Any = "float32",
    pool_tokens: int = 2048,
    max_rows: int = 512,
    threads: int = 2,
    quantization: Any = None,
    **torch_options: Any,
) -> RunnerOptions:
    layout, page_count = PageLayout(layers, page_size, kv_dtype, recurrent_dtype), pool_tokens // page_size
    state_count = page_count if any(map(uses_state_pages, layers)) else 0
    torch = TorchOptions(**torch_options)
    return RunnerOptions(layout, page_count, max_rows, threads, quantization, state_count=state_count, torch=torch)


@contextmanager
def open_runner(backend: Any, checkpoint: Checkpoint, **options: Any) -> Iterator[Runner]:
    with closing(
        load_runner(backend, checkpoint.model, checkpoint.reader(), options_for(checkpoint.layer_states, **options))
    ) as runner:
        yield runner


def fill_with_nan(runner: Runner) -> None:
    np.frombuffer(runner.pool, np.uint8).fill(0xFF)


def run(runner: Runner, *plans: StepPlan) -> list[StepResult]:
    """Queue all the steps at once, then wait for them."""
    for plan in plans:
        runner.submit(plan)
    results: list[StepResult] = []
    while len(results) < len(plans):
        assert select.select([runner], [], [], 120)[0], "a step did not finish"
        results += runner.collect()
    return results


def outputs_of(tensors: Mapping[str, Any], forward: Callable[[Ops[Any]], Any], *segments: Segment) -> list[Any]:
    """The cpu backend's exact floats of `forward`, for each segment as a step of its own."""

    def reported(ops: Ops[Any]) -> Any:
        ops.report_hidden_state(x := ops.sampled_rows(forward(ops)))
        return ops.split(x, [1])[0]

    sketch, options = Sketch(reported, 1, tensors), LogprobOptions(hidden_state=True)
    plans = [
        StepPlan((each,), tuple(SampleRow(row, GREEDY, logprobs=options) for row in range(len(each.tokens))))
        for each in segments
    ]
    with closing(load_runner("cpu", sketch, sketch, options_for(sketch.layer_states))) as runner:
        results = run(runner, *plans)
    return [np.array([np.frombuffer(row.hidden_state, np.float32) for row in each.logprobs]) for each in results]


def read_logprobs(rows: Sequence[int], token_ids: Sequence[int]) -> tuple[SampleRow, ...]:
    options = LogprobOptions(token_ids=tuple(token_ids))
    return tuple(SampleRow(row, GREEDY, logprobs=options) for row in rows)


def requested_logprobs(results: Sequence[StepResult]) -> NDArray[np.float64]:
    return np.array([found.requested for result in results for found in result.logprobs if found])
