"""Products with packed weights. A tile is dequantized in registers, and multiplies activations that stay floats."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.packed import Matrix, PackedMatrix

_GATHERED_INPUTS = tl.constexpr(256)


def matrix_arguments(matrix: Matrix) -> dict[str, Any]:
    """What a kernel passes on to `load_weights`. A role's factors are pairs of the numbers and their span."""
    if not isinstance(matrix, PackedMatrix):
        return {"matrix": (matrix, None, (), (), ()), "CODES": "dense", "SCALE": 1.0, "ZERO": 0.0}
    own = matrix.format
    pairs = list(zip(own.factors, matrix.factors, strict=True))
    by_role = [
        tuple((numbers, tl.constexpr(factor.span)) for factor, numbers in pairs if factor.role == role)
        for role in ("scale", "zero", "offset")
    ]
    return {
        "matrix": (matrix.codes, matrix.levels, *by_role),
        "CODES": "nibbles" if own.codes_per_byte == 2 else "fp8" if own.codes == "fp8" else "bytes",
        "SCALE": float(own.scale),
        "ZERO": float(own.zero),
    }


def multiply(x: Tensor, matrix: PackedMatrix) -> Tensor:
    if matrix.input_order is not None:
        x = x.index_select(1, matrix.input_order)
    outputs, y = matrix.shape[0], x.new_empty((len(x), matrix.shape[0]))
    # With few rows the time goes to reading weights, which many narrow tiles do best.
    block_rows, block_outputs, block_inputs = (16, 32, 128) if len(x) <= 32 else (128, 64, 64)
    _multiply_packed[triton.cdiv(len(x), block_rows), triton.cdiv(outputs, block_outputs)](
        x, y, len(x), x.stride(0), **matrix_arguments(matrix), INPUTS=matrix.inputs, OUTPUTS=outputs,
        BLOCK_ROWS=block_rows, BLOCK_OUTPUTS=block_outputs, BLOCK_INPUTS=block_inputs, num_stages=2,
    )  # fmt: skip
    return y


def gather(table: PackedMatrix, rows: Tensor, output: Tensor) -> Tensor:
    """Dequantizes these rows of an embedding table into `output`."""
    _gather_packed[len(rows), triton.cdiv(table.inputs, _GATHERED_INPUTS.value)](
        rows, table.input_order, output, **matrix_arguments(table), INPUTS=table.inputs
    )
    return output


@triton.jit
def load_weights(
    matrix: tl.tuple, rows: tl.tensor, inputs: tl.tensor, mask: tl.tensor, INPUTS: tl.constexpr, CODES: tl.constexpr,
    SCALE: tl.constexpr, ZERO: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights at these rows and inputs, which broadcast. Those outside `mask` are 0."""
    codes = matrix[0]
    if CODES == "dense":
        weights = tl.load(codes + rows * INPUTS + inputs, mask, 0.0)
    else:
        if CODES == "nibbles":
            code = tl.load(codes + rows * ((INPUTS + 1) // 2) + inputs // 2, mask, 0).to(tl.int32)
            code = (code >> (inputs % 2 * 4)) & 15
        else:
            code = tl.load(codes + rows * INPUTS + inputs, mask, 0).to(tl.int32)
        if matrix[1] is not None:
            level = tl.load(matrix[1] + code)
        elif CODES == "fp8":  # E4M3's bits are those of a float16 that is 256 times smaller
            level = ((code & 128) << 8 | (code & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(
                tl.float32
            ) * 256
        else:
            level = ((code ^ 128) - 128).to(tl.float32)
        if ZERO != 0:
            level -= _product(matrix[3], rows, inputs, mask, INPUTS) * ZERO
        weights = level * (_product(matrix[2], rows, inputs, mask, INPUTS) * SCALE)
        if len(matrix[4]) > 0:
            weights -= _product(matrix[4], rows, inputs, mask, INPUTS)
    return weights


@triton.jit
def _product(factors: tl.tuple, rows: tl.tensor, inputs: tl.tensor, mask: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    product = tl.where(mask, 1.0, 0.0)
    for index in tl.static_range(len(factors)):
        places = rows * ((INPUTS + factors[index][1] - 1) // factors[index][1]) + inputs // factors[index][1]
        product *= tl.load(factors[index][0] + places, mask, 0).to(tl.float32)
    return product


@triton.jit(do_not_specialize=["row_count"])
def _multiply_packed(
    x: tl.tensor, y: tl.tensor, row_count: tl.tensor, x_stride: tl.tensor, matrix: tl.tuple, CODES: tl.constexpr,
    SCALE: tl.constexpr, ZERO: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)).to(tl.int64)[None, :]
    product = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0, tl.float32)
    for first_input in range(0, INPUTS, BLOCK_INPUTS):
        depths = first_input + tl.arange(0, BLOCK_INPUTS)
        inputs = tl.load(x + rows * x_stride + depths[None, :], (rows < row_count) & (depths < INPUTS)[None, :], 0.0)
        is_weight = (depths < INPUTS)[:, None] & (columns < OUTPUTS)
        weights = load_weights(matrix, columns, depths[:, None], is_weight, INPUTS, CODES, SCALE, ZERO)
        product = tl.dot(inputs, weights.to(inputs.dtype), product, input_precision="ieee")
    tl.store(y + rows * OUTPUTS + columns, product, (rows < row_count) & (columns < OUTPUTS))


@triton.jit
def _gather_packed(
    rows: tl.tensor, input_order: tl.tensor, output: tl.tensor, matrix: tl.tuple, CODES: tl.constexpr,
    SCALE: tl.constexpr, ZERO: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    index, depths = tl.program_id(0).to(tl.int64), tl.program_id(1) * _GATHERED_INPUTS + tl.arange(0, _GATHERED_INPUTS)
    is_input = depths < INPUTS
    weights = load_weights(matrix, tl.load(rows + index).to(tl.int64), depths, is_input, INPUTS, CODES, SCALE, ZERO)
    if input_order is not None:
        depths = tl.load(input_order + depths, is_input, 0)
    tl.store(output + index * INPUTS + depths, weights, is_input)
