"""The Exact promise and the checks on a step, for a model with every op and every kind of state."""

import random
from contextlib import closing

import pytest

from baton.backends.cpu.runner import CpuRunner
from baton.core.step import NO_PAGE, Segment, StepPlan
from baton.layout import AttentionState, LatentState, RecurrentState
from baton.ops.protocol import Routing
from tests.backends.bench import VOCAB_SIZE, Bench, state_table
from tests.backends.driving import Sketch, fill_with_nan, options_for, read_logprobs, run

WIDTH, POSITIONS = 37, 200
WINDOWED, LATENT, RECURRENT = AttentionState(1, 22, window=21), LatentState(22, 6), RecurrentState(2, 2, 5, 19, 4)
SEQUENCES = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (170, 37, 1)]
STATE_SPACE = RecurrentState(1, values_per_head=3, key_dim=3, value_dim=173, taps=3)


def hybrid(layers):
    """Its weights are drawn as it is recorded, and so are the same for each runner."""
    bench = Bench()

    def forward(ops):
        def project(x, *widths):
            return ops.split(ops.linear(x, bench.projection(sum(widths), x.width)), widths)

        def mix(x, index):
            if layers[index] == WINDOWED:
                attended = ops.attention(*project(x, 5 * 22, 22, 22), index, 0.2, bench.weight(5))
                return ops.shared_attention(attended, index, 0.2)
            if layers[index] == STATE_SPACE:  # wide enough for its convolution to have two tiles
                x, step = project(x, STATE_SPACE.channels, 3)
                x = ops.short_convolution(
                    x, bench.weight(3, x.width, keeps_precision=True), index, bench.weight(x.width)
                )
                x = ops.selective_scan(x, step, bench.weight(3).plus(-2), bench.weight(3), bench.weight(3), index)
                return ops.rms_norm(x, None, 0.01)
            if layers[index] == LATENT:
                queries, *rest = project(x, 5 * 7, 5 * 6, 22, 6)
                queries = ops.head_linear(queries, bench.weight(5 * 22, 7, keeps_precision=True), 5)
                return ops.latent_attention(queries, *rest, index, 0.1)
            x, write, step = project(x, 2 * RECURRENT.channels, 4, 4)
            x = ops.short_convolution(x, bench.weight(4, x.width, keeps_precision=True), index)
            return ops.gated_delta(x, write, step, bench.weight(4).plus(-2), bench.weight(4), index)

        x = ops.add(ops.embed(bench.weight(VOCAB_SIZE, WIDTH)), ops.embed_positions(bench.weight(POSITIONS, WIDTH)))
        for index in range(len(layers)):
            normed = ops.layer_norm(x, bench.weight(WIDTH), bench.weight(WIDTH), 0.01)
            x = ops.add(x, ops.gate(*project(mix(normed, index), WIDTH, 1), "sigmoid"))
        routes = ops.route(*project(x, 6), Routing(3, groups=3, top_groups=2))
        x = ops.experts(x, routes, bench.experts(6, WIDTH, 21), ops.activate(x, "gelu"))
        return ops.linear(ops.sampled_rows(x), bench.projection(VOCAB_SIZE, WIDTH))

    return Sketch(forward, VOCAB_SIZE, bench.tensors, layers)


def open_hybrid(layers, **options):
    sketch = hybrid(layers)
    return closing(CpuRunner(sketch, sketch, options_for(layers, **options)))


def score(layers, chunks, *, page_size=16, snapshots=False, **options):
    """The log probabilities at each (sequence, position). Each step gives each sequence a size from `chunks`."""
    rng = random.Random(page_size)
    pages = rng.sample(range(2048 // page_size), 2048 // page_size)
    computed, plans, places = [0] * len(SEQUENCES), [], []
    while unfinished := [index for index, tokens in enumerate(SEQUENCES) if computed[index] < len(tokens)]:
        segments = []
        for index in unfinished if len(chunks) > 1 else unfinished[:1]:
            start, own = computed[index], pages[index :: len(SEQUENCES)]
            computed[index] = end = min(start + rng.choice(chunks), len(SEQUENCES[index]))
            state_pages = own if snapshots else state_table(layers, own, page_size, start, end)
            segments.append(Segment(start, SEQUENCES[index][start:end], own, state_pages=state_pages))
            places += [(index, position) for position in range(start, end)]
        plans.append(StepPlan(tuple(segments), read_logprobs(range(sum(len(each.tokens) for each in segments)), [0])))
    with open_hybrid(layers, page_size=page_size, **options) as runner:
        fill_with_nan(runner)
        return dict(zip(places, (found for step in run(runner, *plans) for found in step.logprobs), strict=True))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    "precision",
    [
        {},
        {"kv_dtype": "float32", "recurrent_dtype": "bfloat16"},
        {"quantization": "int8", "recurrent_dtype": "float16"},
    ],
    ids=str,
)
@pytest.mark.parametrize("layers", [(WINDOWED, LATENT, RECURRENT), (RECURRENT, STATE_SPACE)], ids=["all", "recurrent"])
def test_bits_do_not_depend_on_batch_chunks_pages_snapshots_or_threads(layers, precision):
    plain = score(layers, [1], threads=1, **precision)
    assert len({found.chosen for found in plain.values()}) > 200
    for page_size, threads, chunks in [(1, 2, [1, 2, 17]), (7, 8, [1, 1, 5, 100]), (16, 3, [200, 200]), (64, 8, [1])]:
        for snapshots in (False, True):
            assert (
                score(layers, chunks, page_size=page_size, snapshots=snapshots, threads=threads, **precision) == plain
            )


@pytest.mark.parametrize(
    ("layer", "start", "state_pages", "message"),
    [
        (WINDOWED, 0, [], "too few state pages"),
        (WINDOWED, 0, [128], "outside the pool"),
        (WINDOWED, 40, [-2, 1, 2], "outside the pool"),
        (WINDOWED, 35, [NO_PAGE, 1, 2], "lacks a state page"),
        (WINDOWED, 35, [0, NO_PAGE, 2], "lacks a state page"),
        (RECURRENT, 0, [NO_PAGE], "lacks a state page"),
        (RECURRENT, 32, [0, NO_PAGE, 2], "lacks a state page"),
        (LATENT, POSITIONS, [], "last position"),
    ],
)
def test_a_segment_out_of_bounds_is_refused(layer, start, state_pages, message):
    with open_hybrid((layer,)) as runner, pytest.raises(ValueError, match=message):
        runner.submit(StepPlan((Segment(start, [1], range(128), state_pages=state_pages),), ()))


@pytest.mark.usefixtures("instruction_set")
def test_rows_of_nan_still_choose_experts_that_exist():
    segment = Segment(0, [1, 2], [0], embeddings=b"\xff" * (2 * WIDTH * 4))
    with open_hybrid((LATENT,)) as runner:
        assert len(run(runner, StepPlan((segment,), read_logprobs([0, 1], [0])))[0].tokens) == 2
