"""The GPU path's steps: graphs, their padding, and no waits for the host. Without a GPU, Triton interprets."""

import random
import threading
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from baton.backends import load_runner
from baton.backends.torch.device import Device
from baton.backends.torch.graphs import CudaGraphs, bucket_sizes
from baton.backends.torch.launcher import StepLauncher
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.warm_up import draft_head_step, warm_up_steps
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import LogprobOptions, SampleRow, Sampling, Segment, StepPlan, pending_token
from baton.errors import SetupError
from baton.layout.parallel import Parallelism
from tests.backends.driving import GREEDY, Sketch, open_runner, options_for, read_logprobs, requested_logprobs, run
from tests.backends.random_adapters import RandomAdapter
from tests.backends.ranks import open_ranks, run_ranks
from tests.checkpoints import write_weights
from tests.draft_heads import PlainHead
from tests.pooling_models import write_pooling_model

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
# These add sinks and clamped experts, shared KV and per-layer embeddings, Mamba-2, and layers that only convolve.
FURTHER_FAMILIES = "gpt_oss", "gemma4", "nemotron_h", "lfm2"


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    def write(family):
        options = {"vocab_size": VOCAB_SIZE} | (
            {"num_hidden_layers": 2} | FAMILIES[family] if family in FAMILIES else {}
        )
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
    def forward(batch, adapters):
        seen.append((batch.rows, batch.longest_context, batch.tokens.data_ptr(), batch.tables.data_ptr()))
        first_pages = batch.tables[batch.page_starts[batch.row_segments]]
        return torch.cat([batch.tokens, batch.positions, first_pages, batch.sampled_rows]).tolist()

    seen, options = [], options_for(Sketch.layer_states, **FAST | {"device": "cpu"})
    graphs = CudaGraphs(forward, lambda number: 0, Device("cpu"), options)

    def replay(count, tokens=1):
        segments = tuple(Segment(20 + row, [50 + row] * tokens, [row, 9, 9, 9]) for row in range(count))
        prepared = graphs.prepare(StepPlan(segments, (SampleRow(count - 1, GREEDY),)))
        return prepared and prepared()

    assert replay(4) == [50, 51, 52, 53, 20, 21, 22, 23, 0, 1, 2, 3, 3, 0, 0, 0]
    assert replay(3) == [50, 51, 52, 0, 20, 21, 22, 0, 0, 1, 2, -1, 2, 0, 0, 0]
    assert replay(1, tokens=3) == [50, 50, 50, 0, 20, 21, 22, 0, 0, 0, 0, -1, 0, 0, 0, 0]
    assert seen[0] == seen[1] == seen[2] and seen[0][:2] == (4, 64)
    assert replay(5) is None
    assert replay(1, tokens=5) is None


def assert_agree(expected, found):
    assert [step.tokens for step in expected] == [step.tokens for step in found]
    np.testing.assert_allclose(*map(requested_logprobs, (found, expected)), rtol=0, atol=1e-3)


def captured(runner):
    """For each kind of graph, whether it is the draft head's, and whether it has adapters."""
    return {key[1:] for key in runner._device_state._launcher._graphs._replays}


@pytest.mark.parametrize("family", [*FAMILIES, *FURTHER_FAMILIES])
def test_graphs_of_changing_size_agree_with_the_plain_ops(checkpoint_of, family):
    plans, results = list(steps([(2, 0, 1), (0,)]) if family in FAMILIES else steps([(2,)], lengths=(3, 1, 1))), []
    for options in ({}, FAST):
        with open_runner("torch", checkpoint_of(family), **SIZES, **options) as runner:
            runner.start_counting_experts()
            results.append((run(runner, *plans), [each.tolist() for each in runner.stop_counting_experts()]))
    assert_agree(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]  # padding is not counted


def test_one_graph_serves_any_adapters(checkpoint_of):
    adapters = {1: RandomAdapter(1, {"_proj": 20, "lm_head": 3}), 2: RandomAdapter(2, {"v_proj": 70})}
    plans, results = list(steps([(2, 0, 1), (1, 2, 0)], lengths=(3, 1, 1))), []
    for index, plan in enumerate(plans):
        numbers = [(1, 0, 2)[segment.pages[1] // 4] for segment in plan.segments]
        segments = (replace(each, adapter=number) for each, number in zip(plan.segments, numbers, strict=True))
        plans[index] = replace(plan, segments=tuple(segments), sample_rows=plan.sample_rows[: 3 - index // 2])
    for options in ({}, FAST):
        with open_runner("torch", checkpoint_of("gemma3"), **SIZES, **options) as runner:
            for number, adapter in adapters.items():
                runner.add_adapter(number, adapter)
            results.append(run(runner, *plans))
            assert ((False, True) in captured(runner)) == bool(options)
    assert_agree(*results)


def test_drafts_are_checked_in_a_graph_and_leave_their_states(checkpoint_of):
    def step(start, tokens, state_pages, **drafts):
        rows = tuple(SampleRow(row, GREEDY, logprobs=ALL_LOGPROBS) for row in range(len(tokens)))
        return StepPlan((Segment(start, tokens, [0], state_pages=state_pages, **drafts),), rows)

    plans, results = [step(0, [5, 6, 7], [0], draft_state_pages=[4, 5]), step(2, [9], [4]), step(1, [8], [0])], []
    for options in ({}, FAST):
        with open_runner("torch", checkpoint_of("qwen3_next"), **SIZES, **options) as runner:
            results.append(run(runner, plans[0]))
            assert captured(runner) == ({(False, False)} if options else set())
            results[-1] += run(runner, *plans[1:])
    assert_agree(*results)


def test_a_draft_head_has_graphs_of_its_own(tmp_path):
    file = write_weights("deepseek_v3", tmp_path, vocab_size=VOCAB_SIZE) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    save_file(tensors | PlainHead("deepseek_v3").published_tensors(), file, {"format": "pt"})
    checkpoint, results = open_checkpoint(str(tmp_path)).with_draft_head(), []
    draft = draft_head_step(options_for(checkpoint.layer_states))
    plans = StepPlan((Segment(0, [5], [0]),), ()), replace(draft, sample_rows=read_logprobs([0], range(VOCAB_SIZE)))
    for options in ({}, FAST):
        with open_runner("torch", checkpoint, **SIZES, **options) as runner:
            results.append(run(runner, *plans))
            assert ((True, False) in captured(runner)) == bool(options)
    assert_agree(*results)


@pytest.mark.skipif(DEVICE != "cpu", reason="NCCL needs a GPU for each rank; tests/gpu has such a case")
def test_ranks_replay_graphs_together(checkpoint_of, monkeypatch):
    """Three rows are padded to four. Only the first tensor rank counts experts, as in a worker."""
    from triton.runtime.interpreter import InterpretedFunction

    lock, interpret = threading.Lock(), InterpretedFunction.run

    def one_at_a_time(*arguments, **options):
        with lock:  # the interpreter's state is global
            return interpret(*arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", one_at_a_time)
    checkpoint, sizes = checkpoint_of("mixtral"), Parallelism(tensor=2, pipeline=2, expert=2)
    plans = [
        StepPlan((Segment(start, tokens, [0]),), read_logprobs(range(len(tokens)), range(VOCAB_SIZE)))
        for start, tokens in ((0, [5, 60, 7]), (3, [9]))
    ]
    with open_ranks("torch", checkpoint, sizes, **SIZES, **FAST) as runners:
        next(iter(runners.values())).start_counting_experts()
        [results] = run_ranks(runners, plans)
        assert all(map(captured, runners.values()))
    with open_runner("torch", checkpoint, **SIZES) as alone:
        np.testing.assert_allclose(*map(requested_logprobs, (results, run(alone, *plans))), rtol=0, atol=2e-4)


def test_a_router_s_logits_are_float32(checkpoint_of, monkeypatch):
    seen, route = [], TorchOps.route
    monkeypatch.setattr(TorchOps, "route", lambda ops, x, routing: seen.append(x) or route(ops, x, routing))
    with open_runner("torch", checkpoint_of("qwen3_next"), **SIZES, dtype="bfloat16") as runner:
        run(runner, *steps([]))
    assert seen and all(x.dtype == torch.float32 and (x != x.bfloat16()).any() for x in seen)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_rounded_weights_stay_packed(checkpoint_of, quantization):
    """The reference's int8 rounds the inputs too, so there the model itself is the reference."""
    plans, results = list(steps([], lengths=(3, 1, 1))), []
    for options in (
        {"quantization": "int4" if quantization == "int4" else None},
        FAST | {"quantization": quantization},
    ):
        with open_runner("torch", checkpoint_of("gemma3"), **SIZES, **options) as runner:
            results.append(requested_logprobs(run(runner, *plans)))
            matrices = [each for run_of in runner._device_state._weights._matrices.values() for each in run_of]
            assert all(hasattr(each, "codes") == ("uses_triton" in options) for each in matrices)
    assert np.abs(results[0] - results[1]).mean() < (1e-4 if quantization == "int4" else 0.05)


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
    with open_runner("torch", checkpoint, **SIZES | options) as runner:
        run(runner, prompts)
        monkeypatch.setattr(StepLauncher, "launch", watched)
        assert run(runner, *decodes)[0].tokens[1] == 6
    return reads.names


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma3", {"graph_rows": 0}), ("deepseek_v3", {"kv_dtype": "int8", "quantization": "int4"}), ("qwen3_next", {})],
)
def test_a_decode_step_reads_no_device_value_on_the_host(checkpoint_of, family, options, monkeypatch):
    assert host_reads(checkpoint_of(family), monkeypatch, **FAST | options) == []


def test_that_check_catches_the_plain_ops(checkpoint_of, monkeypatch):
    assert {"where", "tensor"} <= set(host_reads(checkpoint_of("deepseek_v3"), monkeypatch))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_warm_up_steps_run_and_fill_every_row(checkpoint_of, family):
    checkpoint = checkpoint_of(family)
    options = options_for(checkpoint.layer_states, **SIZES, device=DEVICE, context_tokens=20)
    with closing(load_runner("torch", checkpoint.model, checkpoint.reader(), options)) as runner:
        *others, result = run(runner, *warm_up_steps(checkpoint.model, options))
    assert [len(each.tokens) for each in others] == [1] * 4
    assert [len(logprobs.top) for logprobs in result.logprobs] == [1] * SIZES["max_rows"]


@pytest.mark.skipif(DEVICE != "cpu", reason="its tokenizer is a download, and a GPU's host may be offline")
@pytest.mark.parametrize(("model_type", "pooling"), [("bert", "cls"), ("xlm-roberta", "mean"), ("modernbert", "cls")])
def test_an_encoder_warms_up_on_whole_prompts(tmp_path, model_type, pooling):
    write_pooling_model(model_type, tmp_path, pooling=pooling)
    checkpoint = open_checkpoint(str(tmp_path))
    longest = checkpoint.context_length
    options = options_for(checkpoint.layer_states, max_rows=longest + 8, context_tokens=longest)
    with closing(load_runner("torch", checkpoint.model, checkpoint.reader(), options)) as runner:
        *others, result = run(runner, *warm_up_steps(checkpoint.model, options))
    assert others and len(result.tokens) == options.max_rows


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_too_little_memory_is_an_error_at_start(checkpoint_of):
    with (
        pytest.raises(SetupError, match=r"too little memory.*--mem-fraction-static"),
        open_runner("torch", checkpoint_of("gemma3"), **SIZES | {"pool_tokens": 2**36}, **FAST),
    ):
        pass
