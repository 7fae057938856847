import pytest
import torch

from baton.backends.torch.batch import upload
from baton.backends.torch.kernels.attention import split_keys
from baton.core.step import Segment, StepPlan
from baton.layout import AttentionState, LatentState
from baton.ops.protocol import Weight
from tests.backends.kernels.comparing import DEVICE, DTYPES, Pools, assert_close, both_ops, columns, random

# The warnings are NumPy's, about lanes that are masked off.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def attention(state, query_heads, angle_count, dtype):
    """The op, and what makes its inputs."""

    def op(ops, angles, queries, keys, values, latent_queries=None):
        if angle_count:
            queries, keys = (ops.rotary(x, angles, key_dim) for x in (queries, keys))
        if latent_queries is None:
            return ops.attention(queries, keys, values, 1, key_dim**-0.5)
        return ops.latent_attention(latent_queries, queries, values, keys, 1, state.rank**-0.5)

    def inputs(rows):
        angles = random(rows, angle_count)
        return torch.cat([angles.cos(), angles.sin()], dim=1), *columns(rows, *widths, dtype=dtype)

    if isinstance(state, LatentState):
        key_dim = state.rotary_dim
        widths = [query_heads * key_dim, key_dim, state.rank, query_heads * state.rank]
    else:
        key_dim = state.head_dim
        widths = [heads * key_dim for heads in (query_heads, state.heads, state.heads)]
    return op, inputs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("state", "query_heads", "angle_count", "page_size"),
    [
        pytest.param(AttentionState(2, 24), 6, 12, 16, id="grouped"),
        pytest.param(AttentionState(1, 10), 1, 0, 1, id="no RoPE"),
        pytest.param(AttentionState(1, 16, window=20), 2, 3, 7, id="window"),
        pytest.param(LatentState(40, 6), 3, 3, 5, id="latent"),
    ],
)
def test_ragged_steps(state, query_heads, angle_count, page_size, dtype):
    pools, case = Pools(state, page_size, dtype, dtype, [160, 16, 8]), attention(state, query_heads, angle_count, dtype)
    pools.fill([90, 9, 0], *case)
    pools.compare([67, 1, 3], *case)  # a later chunk, a decode row and a first chunk
    pools.compare([1, 0, 1], *case, padding=1)
    pools.compare([0, 0, 0], *case)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("state", "query_heads"),
    [(AttentionState(1, 8), 2), (AttentionState(1, 8, window=290), 2), (LatentState(136, 4), 2)],
    ids=["full", "window", "latent"],
)
def test_decode_splits_keys_on_the_grid_of_a_graph(state, query_heads, dtype):
    pools, case = Pools(state, 256, dtype, dtype, [520, 8]), attention(state, query_heads, 2, dtype)
    pools.fill([512, 4], *case)
    pools.compare([1, 1], *case, padding=1, graph_context=900)
    pools.compare([3, 1], *case, graph_context=900)  # with drafts


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("state", "query_heads"), [(AttentionState(1, 128), 4), (LatentState(512, 64), 40)], ids=["grouped", "latent"]
)
def test_heads_of_real_sizes(state, query_heads, dtype):
    pools, case = Pools(state, 16, dtype, dtype, [48]), attention(state, query_heads, 32, dtype)
    pools.fill([40], *case)
    pools.compare([2], *case)
    pools.compare([1], *case)


@pytest.mark.parametrize(("dtype", "kv_dtype"), [(a, b) for a in DTYPES for b in DTYPES if a != b])
def test_pages_have_a_dtype_of_their_own(dtype, kv_dtype):
    state = AttentionState(1, 8)
    Pools(state, 4096, dtype, kv_dtype, [5, 1]).compare([5, 1], *attention(state, 2, 4, dtype))


def test_values_too_large_for_the_pages_stay_finite():
    def inputs(rows):
        return random(rows, 8), random(rows, 8), torch.full((rows, 8), 1e6, device=DEVICE.torch)

    pools = Pools(AttentionState(1, 8), 4, "float32", "float16", [3])
    pools.compare([3], lambda ops, *tensors: ops.attention(*tensors, 1, 1.0), inputs)


def test_rotary_stands_alone_where_no_attention_follows():
    plain, kernels = both_ops("float32")
    x, angles = random(3, 16), random(3, 6)
    assert_close(kernels.rotary(x, angles, 8) * 1, plain.rotary(x, angles, 8))


def test_sinks_and_shared_kv():
    def op(ops, queries, keys, values):
        return ops.shared_attention(ops.attention(queries, keys, values, 1, 0.3, Weight("sinks", (2,))), 1, 0.3)

    def inputs(rows):
        return columns(rows, 16, 8, 8, dtype="float32")

    pools = Pools(AttentionState(1, 8), 256, "float32", "float32", [520, 8])
    pools.fill([512, 0], op, inputs)
    pools.compare([3, 2], op, inputs)
    pools.compare([1, 1], op, inputs, padding=1, graph_context=900)


def test_a_long_context_among_many_short_ones_is_shared_out():
    segments = [Segment(99, [0], [0])] * 100 + [Segment(31_999, [0], [0]), Segment(5000, [0, 0], [0])]
    splits = split_keys(upload(StepPlan(tuple(segments), ()), DEVICE), 0, 64, 8)
    *short, long, prompt = splits.starts.diff().tolist()
    assert (set(short), prompt) == ({1}, 0) and 40 < long <= splits.most_per_row
    assert splits.starts[-1] <= splits.most


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("state", "page_size"), [(AttentionState(2, 40), 16), (AttentionState(1, 2, 5), 3), (LatentState(72, 6), 5)]
)
def test_int8_pages(state, page_size, dtype):
    pools, (op, inputs) = Pools(state, page_size, dtype, "int8", [40, 8]), attention(state, 2, 0, dtype)

    def with_outliers(rows):
        tensors = inputs(rows)
        tensors[2][:, 1] *= 30
        tensors[1][:] /= 30
        return tensors

    pools.fill([20, 0], op, with_outliers)
    pools.compare([9, 1], op, with_outliers)
    pools.compare([1, 2], op, with_outliers, padding=1, graph_context=64)
