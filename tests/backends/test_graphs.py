"""The GPU path's steps: graphs, their padding, and no waits for the host. Without a GPU, Triton interprets."""

import random
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from baton.backends import load_runner
from baton.backends.torch.device import Device
from baton.backends.torch.graphs import CudaGraphs, bucket_sizes
from baton.backends.torch.launcher import StepLauncher
from baton.backends.torch.warm_up import peak_memory_step, varied_steps
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import LogprobOptions, SampleRow, Sampling, Segment, StepPlan, pending_token
from baton.errors import SetupError
from tests.backends.driving import GREEDY, Sketch, open_runner, options_for, requested_logprobs, run
from tests.checkpoints import write_weights

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE = 101
SIZES = {"pool_tokens": 256, "max_rows": 48, "kv_dtype": "float32", "threads": 1}
FAST = {"device": DEVICE, "uses_triton": True, "graph_rows": 4, "max_sequences": 8, "context_tokens": 64}
ALL_LOGPROBS = LogprobOptions(top=2, token_ids=tuple(range(VOCAB_SIZE)))
# One has each kind of state, and the last two have experts.
FAMILIES = {
    "gemma3": {"layer_types": ["sliding_attention", "full_attention"]},
    "deepseek_v3": {},
    "qwen3_next": {},
}


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    def write(family):
        options = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 2, **FAMILIES[family]}
        return open_checkpoint(str(write_weights(family, tmp_path_factory.mktemp(family), **options)))

    return cache(write)


def steps(batches, sample_row=lambda row, token: SampleRow(row, GREEDY, logprobs=ALL_LOGPROBS), lengths=(15, 3, 1)):
    """Three prompts, and then a step of pending tokens for each batch of them."""
    previous = range(3)

    def segment(sequence, start, tokens):
        pages = [4 * sequence + index for index in (2, 0, 3, 1)]
        return Segment(start, tokens, pages, state_pages=pages)

    prompts = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in lengths]
    yield StepPlan(
        tuple(segment(sequence, 0, prompt) for sequence, prompt in enumerate(prompts)),
        tuple(sample_row(int(end) - 1, 0) for end in np.cumsum(lengths)),
    )
    for batch in batches:
        tokens = [pending_token(previous.index(sequence)) if sequence in previous else 7 for sequence in batch]
        yield StepPlan(
            tuple(segment(sequence, lengths[sequence], [token]) for sequence, token in zip(batch, tokens, strict=True)),
            tuple(sample_row(row, token) for row, token in enumerate(tokens)),
        )
        lengths, previous = [length + (sequence in batch) for sequence, length in enumerate(lengths)], batch


def test_buckets():
    assert bucket_sizes(0) == []
    assert bucket_sizes(100) == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 100]


def test_a_graph_sees_each_step_at_the_same_addresses_and_padded():
    def forward(batch):
        seen.append((batch.rows, batch.longest_context, batch.tokens.data_ptr(), batch.tables.data_ptr()))
        return torch.cat([batch.tokens, batch.positions, batch.tables[batch.page_starts], batch.sampled_rows]).tolist()

    seen, options = [], options_for(Sketch.layer_states, **FAST | {"device": "cpu"})
    graphs = CudaGraphs(forward, Device("cpu"), options)

    def replay(count, tokens=1):
        segments = tuple(Segment(20 + row, [50 + row] * tokens, [row, 9, 9, 9]) for row in range(count))
        return graphs.replay(StepPlan(segments, (SampleRow(count - 1, GREEDY),)))

    assert replay(4) == [50, 51, 52, 53, 20, 21, 22, 23, 0, 1, 2, 3, 3, 0, 0, 0]
    assert replay(3) == [50, 51, 52, 0, 20, 21, 22, 0, 0, 1, 2, -1, 2, 0, 0, 0]
    assert seen[0] == seen[1] and seen[0][:2] == (4, 64)
    assert replay(5) is None
    assert replay(1, tokens=2) is None


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_of_changing_size_agree_with_the_plain_ops(checkpoint_of, family):
    plans, results = list(steps([(2, 0, 1), (0,)])), []
    for options in ({}, FAST):
        with open_runner("torch", checkpoint_of(family), **SIZES, **options) as runner:
            results.append(run(runner, *plans))
    assert [step.tokens for step in results[0]] == [step.tokens for step in results[1]]
    np.testing.assert_allclose(*map(requested_logprobs, results), rtol=0, atol=1e-3)


class HostReads(TorchFunctionMode):
    """Notes each call that on a GPU would make the host wait for the device."""

    VALUES = frozenset(["item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"])
    SHAPES = frozenset(["nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave"])
    COPIES = frozenset(["tensor", "as_tensor", "new_tensor"])  # from memory that is not pinned

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        indices = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        is_masked = any(
            isinstance(index, list) or getattr(index, "dtype", None) == torch.bool
            for index in (indices if isinstance(indices, tuple) else [indices])
        )
        if name in self.VALUES | self.SHAPES | self.COPIES or is_masked or (name == "where" and len(arguments) == 1):
            self.names.append(name)
        return function(*arguments, **options or {})


def hungry_sample_row(row, token):
    sampling = Sampling(top_k=50, top_p=0.9, min_p=0.01, frequency_penalty=1, logit_bias=((3, 2.0),))
    logprobs = LogprobOptions(top=3, token_ids=(1, 2), hidden_state=True)
    return SampleRow(row, sampling, 0.5, [4, token], 1, [5], b"\xf7" * 13, 6 if row == 1 else None, logprobs)


def host_reads(checkpoint, monkeypatch, **options):
    reads, launch = HostReads(), StepLauncher.launch

    def watched(*arguments):
        if DEVICE != "cpu":
            torch.cuda.set_sync_debug_mode("error")
        try:
            with reads:
                return launch(*arguments)
        finally:
            if DEVICE != "cpu":
                torch.cuda.set_sync_debug_mode("default")

    prompts, *decodes = steps([(2, 0, 1)], hungry_sample_row, lengths=(1, 1, 1))
    with open_runner("torch", checkpoint, **SIZES, **options) as runner:
        run(runner, prompts)
        monkeypatch.setattr(StepLauncher, "launch", watched)
        assert run(runner, *decodes)[0].tokens[1] == 6
    return reads.names


@pytest.mark.parametrize(("family", "graph_rows"), [("gemma3", 0), ("deepseek_v3", 4), ("qwen3_next", 4)])
def test_a_decode_step_reads_no_device_value_on_the_host(checkpoint_of, family, graph_rows, monkeypatch):
    assert host_reads(checkpoint_of(family), monkeypatch, **FAST | {"graph_rows": graph_rows}) == []


def test_that_check_catches_the_plain_ops(checkpoint_of, monkeypatch):
    assert {"where", "tensor"} <= set(host_reads(checkpoint_of("deepseek_v3"), monkeypatch))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_warm_up_steps_run_and_fill_every_row(checkpoint_of, family):
    checkpoint = checkpoint_of(family)
    options = options_for(checkpoint.layer_states, **SIZES, device=DEVICE, context_tokens=20)
    with closing(load_runner("torch", checkpoint.model, checkpoint.reader(), options)) as runner:
        result, *others = run(runner, peak_memory_step(options, VOCAB_SIZE), *varied_steps(options))
    assert [len(each.tokens) for each in others] == [1] * 4
    assert [len(logprobs.top) for logprobs in result.logprobs] == [1] * SIZES["max_rows"]


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_too_little_memory_is_an_error_at_start(checkpoint_of):
    with (
        pytest.raises(SetupError, match=r"too little memory.*--mem-fraction-static"),
        open_runner("torch", checkpoint_of("gemma3"), **SIZES | {"pool_tokens": 2**36}, **FAST),
    ):
        pass
