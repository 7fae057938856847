"""Runs a few ops on both backends, and compares what comes out."""

from contextlib import closing

import numpy as np
from ml_dtypes import bfloat16

from baton.backends.cpu.runner import CpuRunner
from baton.backends.torch.runner import TorchRunner
from baton.core.step import NO_PAGE, Segment, StepPlan
from baton.layout import RecurrentState, reach_tokens
from baton.ops.protocol import Expert, Projection, Weight
from tests.backends.driving import Sketch, fill_with_nan, options_for, read_logprobs, requested_logprobs, run

VOCAB_SIZE = 301


class Bench:
    """Puts an op between a random embedding and a head that passes its output on unchanged."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.tensors = {}

    def constant(self, values, keeps_precision=False):
        weight = Weight(f"weight{len(self.tensors)}", values.shape, keeps_precision)
        self.tensors[weight.name] = values
        return weight

    def weight(self, *shape, scale=1.0, dtype=bfloat16, keeps_precision=False):
        return self.constant(self.random.normal(0, scale, shape).astype(dtype), keeps_precision)

    def projection(self, outputs, inputs, *, bias=False, dtype=bfloat16):
        weight = self.weight(outputs, inputs, scale=inputs**-0.5, dtype=dtype)
        return Projection(weight, self.weight(outputs) if bias else None)

    def experts(self, count, width, inner, *, is_gated=True, bias=False):
        def expert():
            gate = self.projection(inner, width, bias=bias) if is_gated else None
            return Expert(gate, self.projection(inner, width, bias=bias), self.projection(width, inner, bias=bias))

        return [expert() for _ in range(count)]

    def segment(self, start, length, pages=range(128), state_pages=()):
        return Segment(
            start, self.random.integers(VOCAB_SIZE, size=length).tolist(), list(pages), state_pages=state_pages
        )

    def check(self, forward, width, steps=None, layer=None, **options):
        """Both backends must agree on `forward`'s output and on the bytes that it leaves in the pool."""
        head = Projection(self.constant(np.eye(VOCAB_SIZE, width, dtype=bfloat16)))
        sketch = Sketch(lambda ops: ops.linear(ops.sampled_rows(forward(ops)), head), VOCAB_SIZE, self.tensors)
        # The last logit is 0, so subtracting its log probability gives back the others.
        self.compare(sketch, [*range(width), VOCAB_SIZE - 1], steps, layer, **options)

    def check_int8(self, forward, steps=None):
        """`forward` gives the logits itself: a head would round them, and two near numbers may round apart."""
        self.compare(Sketch(forward, VOCAB_SIZE, self.tensors), range(VOCAB_SIZE), steps, None, quantization="int8")

    def compare(
        self, sketch, columns, steps, layer, tolerance=1e-5, compare_pools=np.testing.assert_array_equal, **options
    ):
        plans = [
            StepPlan(tuple(step), read_logprobs(range(sum(len(each.tokens) for each in step))[::-1], columns))
            for step in steps or [[self.segment(0, 19)]]
        ]
        outputs, pools = [], []
        for runner_type, threads in ((CpuRunner, 2), (TorchRunner, 1)):  # on such small tensors, more only slow torch
            runner_options = options_for((layer,) if layer else sketch.layer_states, threads=threads, **options)
            with closing(runner_type(sketch, sketch, runner_options)) as runner:
                fill_with_nan(runner)
                logprobs = requested_logprobs(run(runner, *plans))
                outputs.append(logprobs[:, :-1] - logprobs[:, -1:])
                pools.append(np.array(runner.pool))
        assert np.abs(outputs[1]).max() > 0.1
        np.testing.assert_allclose(*outputs, rtol=tolerance, atol=tolerance, equal_nan=False)
        compare_pools(*pools)


def state_table(layers, pages, page_size, start, end):
    """`pages`, less all that a step from `start` to `end` can do without."""
    kept = set()
    for layer in layers:
        if (reach := reach_tokens(layer)) is not None:
            seen = range(max(start - reach, 0), start if isinstance(layer, RecurrentState) else end)
            kept |= {position // page_size for position in (*seen, end - 1)}
    return [page if index in kept else NO_PAGE for index, page in enumerate(pages)]
