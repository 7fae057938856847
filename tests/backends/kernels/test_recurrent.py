import pytest

from baton.layout import RecurrentState
from baton.ops.protocol import Weight
from tests.backends.kernels.comparing import DTYPES, Pools, columns


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("taps", "page_size"), [(4, 2), (2, 16)])
def test_short_convolution(taps, page_size, dtype):
    state = RecurrentState(heads=2, values_per_head=2, key_dim=6, value_dim=7, taps=taps)
    width = state.heads * state.channels

    def op(ops, x):
        others = (Weight("bias", (width,)), "identity") if taps == 2 else ()
        return ops.short_convolution(x, Weight("taps", (taps, width)), 1, *others)

    def inputs(rows):
        return columns(rows, width, 3, dtype=dtype)[:1]

    pools = Pools(state, page_size, dtype, "float32", [48, 8, 8])
    pools.fill([3, 3, 0], op, inputs)
    pools.compare([35 if page_size > 2 else 6, 2, 1], op, inputs)
    pools.compare([1, 0, 1], op, inputs, padding=1)
    pools.compare([0, 0, 0], op, inputs)
    pools.compare([4, 1, 0], op, inputs, padding=1, graph_context=64, drafts=3)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "heads", "value_dim"),
    [("float32", "float32", 2, 5), *((dtype, each, 1, 19) for dtype in DTYPES[1:] for each in ("float32", dtype))],
)
@pytest.mark.parametrize("is_delta", [True, False], ids=["delta rule", "Mamba-2"])
def test_scan(is_delta, dtype, state_dtype, heads, value_dim):
    state = RecurrentState(heads, values_per_head=2, key_dim=6, value_dim=value_dim, taps=3)

    def op(ops, x, write, step):
        rate, bias, skip = (Weight(name, (2 * heads,)) for name in ("rate", "bias", "skip"))
        return (
            ops.gated_delta(x, write, step, rate, bias, 1)
            if is_delta
            else ops.selective_scan(x, step, rate, bias, skip, 1)
        )

    def inputs(rows):
        return columns(rows, state.heads * state.channels, 2 * heads, 2 * heads, dtype=dtype)

    pools = Pools(state, 2, dtype, state_dtype, [12, 4])
    pools.fill([1, 0], op, inputs)
    pools.compare([6, 1], op, inputs)
    pools.compare([1, 1], op, inputs, padding=1)
    pools.compare([0, 0], op, inputs)
    pools.compare([3, 1], op, inputs, graph_context=64, drafts=2)
