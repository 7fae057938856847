"""Resolves `auto` in the flags to a backend, a device and precisions. Resolving twice changes nothing."""

import logging
from importlib.metadata import version
from importlib.util import find_spec

from msgspec.structs import replace

from baton.config import EngineConfig, flag_name
from baton.errors import SetupError, install_hint
from baton.layout import FloatDtype
from baton.sizing import gpus
from baton.sizing.gpus import GpuSupport

logger = logging.getLogger(__name__)

_INSTALL = install_hint("torch")
_NO_GPU = "no NVIDIA GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
_MIN_COMPUTE_CAPABILITY = 8  # Ampere, the first with bfloat16
_MEMORY_FRACTION = 0.9
# Long enough to hide the launches of a step's kernels. A small card lacks room for the logits of a longer one.
_SMALL_CARD_BYTES, _SMALL_CHUNK_TOKENS, _CHUNK_TOKENS = 40 * 10**9, 2048, 4096


def gpu_support_for(config: EngineConfig) -> GpuSupport:
    """Probe this host's GPUs. The driver is left alone if the flags rule GPUs out."""
    if config.attention_backend == "triton" and find_spec("triton") is None:
        raise SetupError(f"--attention-backend triton needs Triton, which is made for Linux; {_INSTALL}")
    return gpus.find_gpu_support() if may_use_gpus(config) else GpuSupport()


def may_use_gpus(config: EngineConfig) -> bool:
    return config.backend != "cpu" and config.device != "cpu"


def asks_for_torch(config: EngineConfig) -> bool:
    return config.backend == "torch" or config.attention_backend is not None


def needs_gpus(config: EngineConfig) -> bool:
    """Triton needs a GPU unless --device cpu is given, since its interpreter is too slow for a fallback."""
    return config.device == "cuda" or (config.device == "auto" and config.attention_backend == "triton")


def resolve(
    config: EngineConfig, stored_dtype: FloatDtype, gpu_support: GpuSupport, *, is_quiet: bool = False
) -> EngineConfig:
    """`stored_dtype` is the 16-bit type that suits the checkpoint."""
    _check_conflicts(config)
    obstacle = _gpu_obstacle(config, gpu_support)
    if obstacle and needs_gpus(config):
        flag = "--device cuda" if config.device == "cuda" else "--attention-backend triton without --device cpu"
        raise SetupError(f"{flag} needs a GPU, but {obstacle}")
    if may_use_gpus(config) and not obstacle:
        config = _on_gpus(config, stored_dtype, gpu_support)
    else:
        if may_use_gpus(config) and obstacle != _NO_GPU and not is_quiet:
            logger.warning("serving on the CPU, because %s", obstacle)
        is_torch = asks_for_torch(config)
        attention = config.attention_backend or ("torch" if is_torch else None)
        config = replace(config, backend="torch" if is_torch else "cpu", device="cpu", attention_backend=attention)
    config, notes = _without_unused(config)
    for note in [] if is_quiet else notes:
        logger.warning("%s", note)
    config = replace(config, dtype=config.compute_dtype, kv_cache_dtype=config.kv_dtype)
    _check_resolved(config)
    return config


def _gpu_obstacle(config: EngineConfig, gpu_support: GpuSupport) -> str | None:
    """Why this host cannot serve on its GPUs, with the remedy."""
    if not gpu_support.gpus:
        return gpu_support.driver_fault or _NO_GPU
    gpu = gpu_support.gpus[min(config.base_gpu_id, len(gpu_support.gpus) - 1)]
    if gpu.generation < _MIN_COMPUTE_CAPABILITY:
        return f"the {gpu.name} is too old; use a GPU of compute capability {_MIN_COMPUTE_CAPABILITY}.0 or later"
    if not gpu_support.has_torch:
        return f"the {gpu.name} needs PyTorch; {_INSTALL}"
    if gpu_support.torch_cuda is None:
        return f"this PyTorch is not built for the {gpu.name}; install a CUDA build of torch in its place"
    if gpu_support.torch_cuda > gpu_support.driver_cuda:
        return (
            f"PyTorch is built for CUDA {gpu_support.torch_cuda} and the driver for CUDA {gpu_support.driver_cuda}; "
            "update the driver, or install a build of torch that matches it"
        )
    if not gpu_support.has_triton and config.attention_backend != "torch":
        return f"the {gpu.name} needs Triton; {_INSTALL}"
    return None


def _on_gpus(config: EngineConfig, stored_dtype: FloatDtype, gpu_support: GpuSupport) -> EngineConfig:
    cards, first, count = gpu_support.gpus, config.base_gpu_id, -(-config.rank_count // config.nnodes)
    if first + count > len(cards):
        raise SetupError(
            f"each rank takes a GPU, which makes {count} from --base-gpu-id {first} on, and this host shows "
            f"{len(cards)}; pass fewer ranks, a lower --base-gpu-id, or --device cpu"
        )
    is_small = min(gpu.total_bytes for gpu in cards[first : first + count]) < _SMALL_CARD_BYTES
    chunk_tokens = _SMALL_CHUNK_TOKENS if is_small else _CHUNK_TOKENS
    return replace(
        config,
        backend="torch",
        device="cuda",
        dtype=stored_dtype if config.dtype == "auto" else config.dtype,
        attention_backend=config.attention_backend or "triton",
        mem_fraction_static=config.mem_fraction_static or _MEMORY_FRACTION,
        chunked_prefill_size=chunk_tokens if config.chunked_prefill_size is None else config.chunked_prefill_size,
    )


def _check_conflicts(config: EngineConfig) -> None:
    if config.backend == "cpu" and (config.device == "cuda" or config.attention_backend):
        flag = "--device cuda" if config.device == "cuda" else "--attention-backend"
        raise SetupError(f"{flag} is for the torch backend; leave it out, or pass --backend torch")


def _without_unused(config: EngineConfig) -> tuple[EngineConfig, list[str]]:
    """Unsets the flags that mean nothing on the resolved device, so that one launch line serves on any. Says why."""
    reasons: dict[str, str] = {}
    graph_fields = ("disable_cuda_graph", "cuda_graph_max_bs")
    if config.device == "cpu":
        reasons |= dict.fromkeys(("mem_fraction_static", "base_gpu_id"), "this worker computes on the CPU")
    if config.attention_backend != "triton":
        reasons |= dict.fromkeys(graph_fields, "only Triton's kernels run in graphs")
    elif config.enable_dp_attention:
        reasons |= dict.fromkeys(graph_fields, "replicas that share their experts use no graphs")
    elif config.disable_cuda_graph:
        reasons["cuda_graph_max_bs"] = "--disable-cuda-graph turns graphs off"
    if config.backend == "cpu" and config.compute_dtype != "float32":
        reasons["dtype"] = "the cpu backend computes in float32"
    unset = EngineConfig(model_path="")
    given = {name: getattr(unset, name) for name in reasons if getattr(config, name) != getattr(unset, name)}
    return replace(config, **given), [f"{flag_name(name)} has no effect: {reasons[name]}" for name in given]


def _check_resolved(config: EngineConfig) -> None:
    """Refuse flags that do not work in a resolved config."""
    lacks_kernels = config.device == "cuda" and config.attention_backend == "torch"
    for field in ("quantization", "speculative_draft_model_quantization"):
        if lacks_kernels and getattr(config, field) in ("int8", "int4"):
            raise SetupError(f"{flag_name(field)} on a GPU needs Triton; leave out --attention-backend torch")
    if config.quantization and config.dtype != "float32" and config.attention_backend != "triton":
        raise SetupError(f"--quantization {config.quantization} computes in float32; leave out --dtype {config.dtype}")
    if config.backend == "cpu" and config.kv_cache_dtype == "bfloat16":
        raise SetupError("the cpu backend has no --kv-cache-dtype bfloat16; pass float16, which is as small")
    if config.device == "cpu" and config.attention_backend == "triton":
        if _release_of("triton") < (3, 7) and _release_of("numpy") >= (2, 4):
            raise SetupError('Triton 3.6\'s interpreter fails under NumPy 2.4 and later; run: pip install "numpy<2.4"')
        for field in ("dtype", "kv_cache_dtype", "mamba_ssm_dtype"):
            if getattr(config, field) == "bfloat16":
                raise SetupError(f"Triton's interpreter gets {flag_name(field)} bfloat16 wrong; pass float16")


def _release_of(package: str) -> tuple[int, ...]:
    return tuple(map(int, version(package).split(".")[:2]))
