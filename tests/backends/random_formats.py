"""Random matrices in quantized formats."""

import numpy as np

from baton.checkpoint.gguf.types import TYPES_BY_NAME
from baton.checkpoint.quantized.module import integer_format
from baton.ops.formats import FACTOR_DTYPES, Factor, Format, QuantizedRows

# Between them, these have every kernel, every type of factor, and each way to make an offset.
FORMATS = {
    **{
        name: TYPES_BY_NAME[name].format
        for name in ("Q4_0", "Q4_K", "Q2_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "IQ2_S", "MXFP4", "NVFP4")
    },
    "AWQ": integer_format("AWQ", 4, Factor("scale", "bfloat16", 128), has_zeros=True),
    "int8": integer_format("int8", 8, Factor("scale", "float32", 256), has_zeros=True),
    "FP8": Format("FP8", "fp8", (Factor("scale", "float32", 64),)),
}
CODE_COUNTS = {"uint5": 32, "uint6": 64, "int8": 256, "fp8": 256}


def random_rows(random, weight_format, outputs, inputs):
    codes = random.integers(CODE_COUNTS.get(weight_format.codes, 16), size=(outputs, inputs), dtype=np.uint8)
    if weight_format.codes == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    factors = []
    for factor in weight_format.factors:
        numbers = random.uniform(
            *((-128, 128) if factor.type == "int8" else (0.1, 1)), (outputs, -(-inputs // factor.span))
        )
        factors.append(numbers.astype(FACTOR_DTYPES[factor.type]))
    return QuantizedRows(weight_format, codes, factors)
