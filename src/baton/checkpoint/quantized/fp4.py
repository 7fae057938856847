"""FP4 matrices, as MXFP4 or NVFP4, and the `mxfp4` method in which gpt-oss publishes its experts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.quantized.module import GroupedTensor, ScaleGroup, StoredModule, unpack_bits
from baton.checkpoint.stored import StoredTensor
from baton.checkpoint.tensors import Arrays, Rows, Tensor, TransposedTensor
from baton.ops.formats import BLOCK_DEPTH, FP4_LEVELS, Factor, Format

_MXFP4_GROUP = 32


class Mxfp4Method:
    def find(self, module: StoredModule) -> Tensor | None:
        """Only the experts are quantized. Their blocks go along the inputs, though plain ones are stored transposed."""
        if module.get("weight_packed") is None:
            return None
        inputs, outputs = module.weight.stored_shape
        grid = (outputs, inputs // _MXFP4_GROUP)
        blocks = module.find("weight_packed", (*grid, _MXFP4_GROUP // 2), ["U8"])
        scales = module.find("weight_scale", grid, ["U8"])
        return TransposedTensor(fp4_tensor(module, blocks._replace(shape=(outputs, inputs // 2)), scales))


def fp4_tensor(module: StoredModule, codes: StoredTensor, scales: StoredTensor) -> Tensor:
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    parts, group = {".codes": codes, ".scales": scales}, ScaleGroup(1, inputs // scales.shape[1])
    factors = [group.factor((outputs, inputs), scales)]
    if group.columns == 16:
        parts[".divisor"] = module.find("weight_global_scale", None, ["F32"])
        factors.append(Factor("scale", "float32", BLOCK_DEPTH))
    name = "NVFP4" if group.columns == 16 else "MXFP4"
    return _Fp4Tensor(
        parts, (outputs, inputs), Format(name, "small_table", tuple(factors), 0.5, levels=FP4_LEVELS), group
    )


class _Fp4Tensor(GroupedTensor):
    def _codes(self, arrays: Arrays, rows: Rows) -> NDArray[np.uint8]:
        return unpack_bits(arrays[".codes"][rows], 4, self.shape[1])

    def _by_group(self, arrays: Arrays, rows: Rows) -> list[NDArray[Any]]:
        factors = [arrays[".scales"][rows]]
        if ".divisor" in arrays:
            with np.errstate(divide="ignore"):  # a factor that is not finite is refused
                factors.append(np.full((len(rows), 1), 1 / arrays[".divisor"].flat[0]))
        return factors
