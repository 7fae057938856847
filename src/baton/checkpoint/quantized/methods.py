"""The supported values of `quant_method`, and the lookup of a weight among a checkpoint's stored tensors."""

from collections.abc import Callable, Container

from baton.checkpoint.names import canonical_name
from baton.checkpoint.quantized.compressed_tensors import CompressedTensorsMethod
from baton.checkpoint.quantized.fp4 import Mxfp4Method
from baton.checkpoint.quantized.fp8 import Fp8Method
from baton.checkpoint.quantized.gptq import PackedMethod
from baton.checkpoint.quantized.module import Method, StoredModule
from baton.checkpoint.stored import PLAIN_DTYPES
from baton.checkpoint.tensors import DenseTensor, Tensor
from baton.models.config import HFConfig

# What the methods store in place of a module's `weight`, or beside it.
LEAVES = (
    *("qweight", "qzeros", "scales", "g_idx"),
    *(f"weight_{end}" for end in ("scale_inv", "packed", "scale", "zero_point", "g_idx", "global_scale")),
)
_METHODS: dict[str, Callable[[HFConfig], Method]] = {
    "awq": PackedMethod.read_awq,
    "compressed-tensors": CompressedTensorsMethod.read,
    "fp8": Fp8Method.read,
    "gptq": PackedMethod.read_gptq,
    "mxfp4": lambda settings: Mxfp4Method(),
}


def read_method(config: HFConfig) -> Method | None:
    settings = config.section("quantization_config", "quantization_config.")
    if not settings.values:
        return None
    if (name := settings.text("quant_method", "unnamed")) not in _METHODS:
        raise config.unsupported(
            "quantization_config.quant_method", name, f"plain weights, {', '.join(_METHODS)} or GGUF"
        )
    return _METHODS[name](settings)


def canonical_part_name(name: str, known: Container[str]) -> str:
    """A part of a quantized matrix is renamed as its module's `weight` would be."""
    module, _, leaf = name.rpartition(".")
    if leaf in LEAVES:
        return canonical_name(f"{module}.weight", known).removesuffix("weight") + leaf
    return canonical_name(name, known)


def find_tensor(module: StoredModule, method: Method | None) -> Tensor:
    shape, leaf = module.weight.stored_shape, module.weight.name.rpartition(".")[2]
    quantized = method.find(module) if method and len(shape) == 2 and leaf == "weight" else None
    return quantized or DenseTensor(module.find(leaf, shape, PLAIN_DTYPES))
