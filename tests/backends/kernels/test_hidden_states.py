"""A draft head's hidden states, and a graph's padding beside them."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from baton.backends.torch.batch import upload
from baton.backends.torch.kernels.ops import TritonOps
from baton.backends.torch.ops import TorchOps
from baton.core.step import Segment, StepPlan
from baton.layout import HiddenState, LatentState, PageLayout, PoolLayout
from tests.backends.kernels.comparing import DEVICE, DTYPES, EMPTY, PADDING, columns, random

WIDTH = 1030


def new_pool(kv_dtype):
    layout = PoolLayout(PageLayout((LatentState(4, 2), HiddenState(WIDTH)), 4, kv_dtype), 3)
    return torch.zeros(layout.size_bytes, dtype=torch.uint8, device=DEVICE.torch), layout


def ops_for(kind, pool, layout, *segments):
    return kind(upload(StepPlan(segments, ()), DEVICE), None, pool, layout, None)


@pytest.mark.parametrize("kv_dtype", [*DTYPES, "int8"])
def test_the_kernel_stores_the_same_bytes_as_the_plain_op(kv_dtype):
    (expected, layout), (found, _) = new_pool(kv_dtype), new_pool(kv_dtype)
    segments, (x, _) = (Segment(2, [0] * 3, [2, 0]), Segment(0, [0], [1])), columns(5, WIDTH, 3, dtype="float32")
    x[0] *= 1e6
    ops_for(TorchOps, expected, layout, *segments).store_hidden_states(x[:4], 1)
    ops_for(TritonOps, found, layout, *segments, PADDING, EMPTY).store_hidden_states(x, 1)
    assert expected.any() and torch.equal(found, expected)


def test_padding_alone_undoes_no_write_of_another_stream():
    """A graph is captured on padding, and that may be while pages arrive."""
    (pool, layout), writes = new_pool("float32"), []
    values = pool.view(torch.float32)

    class OtherStream(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            writes.append(values.add_(1))
            return function(*arguments, **options or {})

    ops, x = ops_for(TritonOps, pool, layout, PADDING), random(1, WIDTH)
    with OtherStream():
        ops.store_hidden_states(x, 1)
    assert (values == len(writes)).all()
