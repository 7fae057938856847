"""Each GGUF type unpacks to the `gguf` package's values, and keeps its size."""

import gguf
import numpy as np
import pytest

from baton.backends.cpu.packing import native_format
from baton.checkpoint.gguf.tensors import as_tensor
from baton.checkpoint.gguf.types import TYPES, TYPES_BY_NAME
from baton.checkpoint.stored import StoredTensor
from baton.errors import SetupError
from tests.gguf_files import COMMON_TYPES, QUANTIZED_TYPES, random_blocks

pytestmark = pytest.mark.fast

SHAPE = (37, 768)


def values_of(blocks, kind, path):
    blocks.tofile(path)
    return as_tensor(StoredTensor("weight", path, 0, blocks.size, kind, SHAPE)).values()


def test_numbers_and_sizes_are_the_packages():
    for known in gguf.GGMLQuantizationType:
        if kind := TYPES.get(known.value):
            assert (kind.name, (kind.block_values, kind.block.itemsize)) == (known.name, gguf.GGML_QUANT_SIZES[known])


@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
def test_values(kind, tmp_path):
    blocks = random_blocks("weight", kind, SHAPE, 0.1)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert 0.05 < expected.std() < 0.2
    np.testing.assert_array_equal(values_of(blocks, kind, tmp_path / "blocks"), expected)


@pytest.mark.parametrize("kind", COMMON_TYPES)
def test_a_common_type_stays_within_5_percent_of_its_size(kind):
    own = TYPES_BY_NAME[kind]
    for depth in (256, 2304, *([576] * (own.block_values == 32))):
        assert native_format(own.format).column_bytes(depth) <= 1.05 * depth / own.block_values * own.block.itemsize


@pytest.mark.parametrize(("kind", "place"), [("Q4_0", 1), ("Q4_K", 3), ("Q6_K", 209), ("MXFP4", 0)])
def test_a_scale_that_is_not_finite_is_refused(kind, place, tmp_path):
    blocks = random_blocks("weight", kind, SHAPE, 0.1)
    blocks[-1, place] = 0xFF
    with pytest.raises(SetupError, match="weight has values that are not finite"):
        values_of(blocks, kind, tmp_path / "blocks")
