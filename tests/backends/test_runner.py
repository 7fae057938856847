"""The Exact promise at the level of a runner, and how runners start, refuse and stop."""

import random
import select
import subprocess
import sys
import time
from array import array

import pytest

from baton.backends import load_runner
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import LogprobOptions, SampleRow, Sampling, Segment, StepPlan, StepResult, pending_token
from baton.errors import SetupError
from tests.backends.driving import GREEDY, fill_with_nan, open_runner, options_for, run
from tests.checkpoints import write_tiny_llama

VOCAB_SIZE = 1001
SEQUENCES = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (300, 129, 37, 1)]
SAMPLING = Sampling(temperature=0.9, top_k=200, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.5)

either_backend = pytest.mark.parametrize("backend", ["cpu", "torch"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tiny_llama(folder, vocab_size=VOCAB_SIZE, hidden_size=78, num_attention_heads=6, head_dim=22)
    return open_checkpoint(str(folder))


def sample_row_at(row, position, history=()):
    draw = random.Random(position).random()
    return SampleRow(row, SAMPLING, draw, history, logprobs=LogprobOptions(top=3))


def score(checkpoint, steps, *, page_size=16, dirty=False, **options):
    """What is sampled at each (sequence, position). A step is a list of (sequence, token count)."""
    pages = random.Random(0).sample(range(2048 // page_size), 2048 // page_size)
    computed = [0] * len(SEQUENCES)
    plans, places = [], []
    for step in steps:
        segments, sample_rows = [], []
        for index, count in step:
            start = computed[index]
            computed[index] += count
            tokens = array("i", SEQUENCES[index][start : start + count])
            segments.append(Segment(start, tokens, array("i", pages[index :: len(SEQUENCES)])))
            for position in range(start, start + count):
                sample_rows.append(sample_row_at(len(sample_rows), position))
                places.append((index, position))
        plans.append(StepPlan(tuple(segments), tuple(sample_rows)))
    with open_runner("cpu", checkpoint, page_size=page_size, **options) as runner:
        if dirty:
            fill_with_nan(runner)
        samples = [pair for step in run(runner, *plans) for pair in zip(step.tokens, step.logprobs, strict=True)]
    return dict(zip(places, samples, strict=True))


def random_steps(seed):
    rng = random.Random(seed)
    left = {index: len(tokens) for index, tokens in enumerate(SEQUENCES)}
    while left:
        chosen = rng.sample(sorted(left), rng.randint(1, len(left)))
        step = [(index, min(left[index], rng.choice([1, 1, 2, 5, 17, 100]))) for index in chosen]
        left = {index: rest for index in left if (rest := left[index] - dict(step).get(index, 0))}
        yield step


ONE_BY_ONE = [[(index, 1)] for index, tokens in enumerate(SEQUENCES) for _ in tokens]
ALL_AT_ONCE = [[(index, len(tokens)) for index, tokens in enumerate(SEQUENCES)]]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("precision", [{}, {"kv_dtype": "float32"}, {"quantization": "int8"}], ids=str)
def test_bits_do_not_depend_on_batch_chunks_pages_threads_or_stale_memory(checkpoint, precision):
    plain = score(checkpoint, ONE_BY_ONE, threads=1, **precision)
    for page_size, threads in [(1, 2), (7, 3), (16, 1), (64, 8)]:
        for steps in (ONE_BY_ONE, ALL_AT_ONCE, random_steps(page_size), random_steps(threads)):
            found = score(checkpoint, steps, page_size=page_size, threads=threads, dirty=True, **precision)
            assert found == plain, f"with pages of {page_size} tokens and {threads} threads"


@pytest.mark.usefixtures("instruction_set", "tuning")
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_bits_do_not_depend_on_how_weights_are_read(checkpoint, quantization):
    # So many rows are multiplied alike under every tuning.
    together = score(checkpoint, ALL_AT_ONCE, quantization=quantization)
    for steps in (ONE_BY_ONE, random_steps(0)):
        assert score(checkpoint, steps, quantization=quantization) == together


@either_backend
def test_pending_tokens_equal_waiting_for_each_step(checkpoint, backend):
    def plan(sequences, position):
        segments = tuple(Segment(position, tokens[-1:], [page]) for page, tokens in enumerate(sequences))
        # Reversed, so that the order of the sampled rows is not that of the step.
        return StepPlan(segments, tuple(sample_row_at(row, position, sequences[row]) for row in (1, 0)))

    with open_runner(backend, checkpoint, page_size=32) as runner:
        sequences = [[5], [9]]
        expected = []
        for position in range(30):
            expected += run(runner, plan(sequences, position))
            sequences = [[*tokens, expected[-1].tokens[1 - row]] for row, tokens in enumerate(sequences)]
        plans = [
            plan(
                [[*tokens[:position], pending_token(1 - row)] for row, tokens in enumerate(sequences)],
                position,
            )
            for position in range(1, 30)
        ]
        assert run(runner, plan([[5], [9]], 0), *plans) == expected


def test_both_backends_read_the_same_tensors_and_so_have_one_weights_id(checkpoint):
    readers = {backend: checkpoint.reader() for backend in ("cpu", "torch")}
    for backend, reader in readers.items():
        load_runner(backend, checkpoint.model, reader, options_for(checkpoint.layer_states)).close()
    assert readers["cpu"].digests == readers["torch"].digests != {}


@pytest.mark.parametrize("receiver", ["cpu", "torch"])
def test_a_copy_of_the_pages_continues_a_sequence(checkpoint, receiver):
    prompt = StepPlan((Segment(0, SEQUENCES[2], [3, 1, 2]),), ())
    next_token = StepPlan((Segment(37, [7], [3, 1, 2]),), (SampleRow(0, GREEDY, logprobs=LogprobOptions()),))
    with open_runner("cpu", checkpoint) as first, open_runner(receiver, checkpoint) as second:
        assert run(first, prompt) == [StepResult([], [])]
        second.pool[:] = first.pool
        [expected], [found] = run(first, next_token), run(second, next_token)
    assert found.tokens == expected.tokens
    tolerance = 0 if receiver == "cpu" else 1e-3  # the new token's own KV may round the other way
    assert abs(found.logprobs[0].chosen - expected.logprobs[0].chosen) <= tolerance


def one_token(*sample_rows):
    return StepPlan((Segment(0, [1], [0]),), sample_rows)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (StepPlan((Segment(0, [1], [128]),), ()), "outside the pool"),
        (StepPlan((Segment(0, [1], [-1]),), ()), "outside the pool"),
        (StepPlan((Segment(16, [1], [0]),), ()), "too few pages"),
        (StepPlan((Segment(-1, [1], [0]),), ()), "start is out of range"),
        (StepPlan((Segment(0, [1] * 513, range(128)),), ()), "too many rows"),
        (StepPlan((Segment(0, [VOCAB_SIZE], [0]),), ()), "vocabulary"),
        (StepPlan((Segment(0, [pending_token(0)], [0]),), ()), "previous step"),
        (one_token(*[SampleRow(0, GREEDY)] * 513), "too many sample rows"),
        (one_token(SampleRow(1, GREEDY)), "outside the step"),
        (one_token(SampleRow(0, GREEDY, history=[VOCAB_SIZE])), "vocabulary"),
        (one_token(SampleRow(0, GREEDY, banned=[-1])), "vocabulary"),
        (one_token(SampleRow(0, GREEDY, given_token=VOCAB_SIZE)), "vocabulary"),
        (one_token(SampleRow(0, GREEDY, allowed=b"\xff")), "shorter than the vocabulary"),
        (one_token(SampleRow(0, GREEDY, logprobs=LogprobOptions(token_ids=(VOCAB_SIZE,)))), "vocabulary"),
        (one_token(SampleRow(0, Sampling(logit_bias=((VOCAB_SIZE, 1.0),)))), "vocabulary"),
    ],
)
def test_a_plan_out_of_bounds_is_refused_and_harms_nothing(checkpoint, plan, message):
    with open_runner("cpu", checkpoint) as runner:
        with pytest.raises(ValueError, match=message):
            runner.submit(plan)
        assert len(run(runner, one_token(SampleRow(0, GREEDY)))[0].tokens) == 1


@either_backend
def test_an_idle_runner_is_silent_and_takes_no_processor_time(checkpoint, backend):
    with open_runner(backend, checkpoint) as runner:
        assert run(runner, one_token(), StepPlan((), ())) == [StepResult([], [])] * 2
        time.sleep(0.1)
        assert runner.collect() == []
        started = time.process_time()
        assert select.select([runner], [], [], 0.3)[0] == []
        assert time.process_time() - started < 0.03


@either_backend
def test_closing_drops_queued_steps(checkpoint, backend):
    with open_runner(backend, checkpoint) as runner:
        for _ in range(50):
            runner.submit(StepPlan((Segment(0, SEQUENCES[0], range(19)),), ()))
        runner.close()
        assert len(runner.pool) == 0


def test_the_numerics_id_is_the_same_for_every_instruction_set(checkpoint, instruction_set):
    with open_runner("cpu", checkpoint) as runner:
        assert runner.numerics_id == "cpu/k3/w16/kv-float16"


def test_an_unknown_instruction_set_is_refused(checkpoint, monkeypatch):
    monkeypatch.setenv("BATON_CPU_ISA", "mmx")
    with pytest.raises(SetupError, match=r"BATON_CPU_ISA is 'mmx'.*portable"):
        load_runner("cpu", checkpoint.model, checkpoint.reader(), options_for(checkpoint.layer_states))


def test_a_pool_beyond_the_address_space_is_refused(checkpoint):
    with pytest.raises(SetupError, match="for the KV pool"):
        load_runner(
            "cpu", checkpoint.model, checkpoint.reader(), options_for(checkpoint.layer_states, pool_tokens=2**52)
        )


def test_missing_torch_gives_its_install_command(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match=r'pip install "\.\[torch\]"'):
        load_runner("torch", checkpoint.model, checkpoint.reader(), options_for(checkpoint.layer_states))


def test_the_cpu_backend_does_not_import_torch():
    code = "import sys, baton.backends.cpu.runner, baton.checkpoint.checkpoint; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
