"""Each native op that keeps state in the pool, against its torch reference."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from baton.layout import AttentionState, LatentState, RecurrentState
from baton.ops.protocol import Projection
from tests.backends.bench import VOCAB_SIZE, state_table
from tests.backends.driving import options_for

pytestmark = pytest.mark.usefixtures("instruction_set")


def two_sequences(bench, layer, page_size, lengths=((1, 121), (270, 11), (1, 1))):
    """Steps with these counts of tokens, on shuffled pages, and with no state page that they can do without."""
    pages = bench.random.permutation(2048 // page_size).tolist()
    ends, steps = [0, 0], []
    for counts in lengths:
        steps.append([])
        for index, count in enumerate(counts):
            start, own = ends[index], pages[index::2]
            ends[index] += count
            steps[-1].append(bench.segment(start, count, own, state_table([layer], own, page_size, start, ends[index])))
    return steps


@pytest.mark.parametrize("kv_dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "page_size"),
    [(1, 1, 2, 1), (2, 3, 22, 7), (3, 1, 64, 16), (1, 2, 130, 48), (1, 13, 6, 200)],
)
def test_attention(bench, kv_heads, group, head_dim, page_size, kv_dtype):
    widths = [kv_heads * group * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    table = bench.weight(VOCAB_SIZE, sum(widths), dtype=np.float16)

    def forward(ops):
        return ops.attention(*ops.split(ops.embed(table), widths), 0, head_dim**-0.5)

    layer = AttentionState(kv_heads, head_dim)
    bench.check(
        forward, widths[0], two_sequences(bench, layer, page_size), layer, page_size=page_size, kv_dtype=kv_dtype
    )


@pytest.mark.parametrize(("window", "page_size"), [(37, 7), (130, 16)])
def test_windowed_attention_in_int8(bench, window, page_size):
    table, layer = bench.weight(VOCAB_SIZE, 3 * 40, dtype=np.float16), AttentionState(1, 40, window)

    def forward(ops):
        return ops.attention(*ops.split(ops.embed(table), [40] * 3), 0, 0.2)

    bench.check(forward, 40, two_sequences(bench, layer, page_size), layer, page_size=page_size, kv_dtype="int8")


def test_keys_round_to_the_nearest_finite_float16(bench):
    # A product of two 16-bit values is exact in float32, so both backends round the same numbers.
    table = bench.weight(VOCAB_SIZE, 1, dtype=np.float16)
    sizes = bench.constant(np.geomspace(1e-7, 6e4, 50)[:, None].astype(np.float16))
    zeros, values = bench.constant(np.zeros((50, 1), np.float16)), bench.weight(50, 1)

    def forward(ops):
        q, k, v = (ops.linear(ops.embed(table), Projection(weight)) for weight in (zeros, sizes, values))
        return ops.attention(q, k, v, 0, 1.0)

    bench.check(forward, 50, [[bench.segment(0, 300)]], AttentionState(1, 50))


@pytest.mark.parametrize(("window", "page_size"), [(1, 16), (5, 1), (37, 7), (130, 16), (100, 48), (1000, 16)])
def test_windowed_attention(bench, window, page_size):
    widths, layer = [6 * 22, 2 * 22, 2 * 22], AttentionState(2, 22, window)
    table = bench.weight(VOCAB_SIZE, sum(widths), dtype=np.float16)
    steps = two_sequences(bench, layer, page_size)
    bench.check(
        lambda ops: ops.attention(*ops.split(ops.embed(table), widths), 0, 0.3),
        widths[0],
        steps,
        layer,
        page_size=page_size,
    )


@pytest.mark.parametrize("page_size", [7, 16, 200])
def test_what_lies_behind_the_window_is_not_read(bench, page_size):
    """The step starts in the middle of a sequence, and its window of one leaves all earlier slots as NaN."""
    table, layer = bench.weight(VOCAB_SIZE, 3 * 22), AttentionState(1, 22, window=1)
    steps = [[bench.segment(149, 20, range(30), state_table([layer], range(30), page_size, 149, 169))]]
    bench.check(
        lambda ops: ops.attention(*ops.split(ops.embed(table), [22] * 3), 0, 0.3), 22, steps, layer, page_size=page_size
    )


@pytest.mark.parametrize("kv_dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize(("heads", "rank", "rotary_dim", "page_size"), [(1, 3, 2, 1), (13, 22, 6, 7), (2, 128, 40, 16)])
def test_latent_attention(bench, heads, rank, rotary_dim, page_size, kv_dtype):
    widths, layer = [heads * rank, heads * rotary_dim, rank, rotary_dim], LatentState(rank, rotary_dim)
    table = bench.weight(VOCAB_SIZE, sum(widths), dtype=np.float16)

    def forward(ops):
        return ops.latent_attention(*ops.split(ops.embed(table), widths), 0, 0.1)

    steps = two_sequences(bench, layer, page_size)
    bench.check(forward, widths[0], steps, layer, page_size=page_size, kv_dtype=kv_dtype)


@pytest.mark.parametrize(("taps", "page_size"), [(2, 1), (4, 1), (4, 7), (5, 16)])
def test_short_convolution(bench, taps, page_size):
    layer = RecurrentState(2, 3, 5, 9, taps)
    width = layer.heads * layer.channels
    table, weight = bench.weight(VOCAB_SIZE, width), bench.weight(width, taps, keeps_precision=True).transpose(1, 0)
    steps = two_sequences(bench, layer, page_size, [(1, 2), (1, 30), (40, 2)])
    steps.append(
        [bench.segment(42, 20, range(100, 200), [*steps[-1][0].state_pages[: 41 // page_size + 1], *range(50)])]
    )
    bench.check(
        lambda ops: ops.short_convolution(ops.embed(table), weight, 0), width, steps, layer, page_size=page_size
    )


@pytest.mark.parametrize(
    # Two states that differ in float32's last bit may round a whole step apart.
    ("recurrent_dtype", "dtype", "tolerance"),
    [("float32", np.float32, 1e-5), ("float16", np.float16, 2**-10), ("bfloat16", bfloat16, 2**-7)],
)
@pytest.mark.parametrize(
    ("layer", "page_size"), [(RecurrentState(2, 3, 5, 9, 4), 7), (RecurrentState(1, 2, 33, 80, 4), 64)]
)
def test_gated_delta(bench, layer, page_size, recurrent_dtype, dtype, tolerance):
    value_heads = layer.heads * layer.values_per_head
    widths = [layer.heads * layer.channels, value_heads, value_heads]
    table, rate, bias = (
        bench.weight(VOCAB_SIZE, sum(widths)),
        bench.weight(value_heads).plus(-2),
        bench.weight(value_heads),
    )
    options = {"page_size": page_size, "recurrent_dtype": recurrent_dtype}
    pool = options_for((layer,), **options).pool

    def matrices(memory):
        pages = memory[pool.start_bytes(0, is_state=True) :].reshape(pool.state_count, -1)[:, : pool.pages.state_bytes]
        heads = pages.reshape(pool.state_count, layer.heads, -1)[:, :, layer.convolution_bytes :]
        return heads.view(dtype)[:, :, : layer.values_per_head * layer.key_dim * layer.value_dim].astype(np.float32)

    def compare_pools(found, expected):
        np.testing.assert_allclose(matrices(found), matrices(expected), rtol=tolerance, atol=tolerance)
        assert recurrent_dtype == "float32" or np.mean(found == expected) > 0.9999

    bench.check(
        lambda ops: ops.gated_delta(*ops.split(ops.embed(table), widths), rate, bias, 0),
        value_heads * layer.value_dim,
        two_sequences(bench, layer, page_size, [(1, 2), (1, 30), (70, 2), (1, 1)]),
        layer,
        tolerance=tolerance,
        compare_pools=compare_pools,
        **options,
    )
