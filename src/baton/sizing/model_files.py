"""Opens the served model's files, and refuses a model that cannot be served before its weights are downloaded."""

import logging
import shutil
from functools import partial
from pathlib import Path

from baton.checkpoint.checkpoint import Checkpoint, open_checkpoint
from baton.checkpoint.hub import find_tokenizer
from baton.config import EngineConfig
from baton.errors import SetupError
from baton.runtime import machine
from baton.sizing.devices import gpu_support_for, resolve
from baton.text.template import ChatTemplate
from baton.text.template_file import read_template
from baton.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# The least memory that weights take, against their size at 16 bits, or for quantized ones against their files.
_SHARE_BY_QUANTIZATION = {None: 1.0, "int8": 0.5, "int4": 0.25}
_LOADED_SHARE_OF_FILES = 0.9


def open_served_checkpoint(
    config: EngineConfig, stored_quantization: str | None = None, *, is_served_here: bool = True
) -> Checkpoint:
    """`stored_quantization` is a method that the launch line expects the checkpoint to have."""
    if config.chat_template:
        read_template(config.chat_template)
    if config.tokenizer_path:
        find_tokenizer(config.tokenizer_path, config.download_dir)
    check = partial(_check_before_download, config, stored_quantization, is_served_here)
    source = config.model_path, config.load_format, config.revision, config.context_length
    checkpoint = open_checkpoint(*source, download_dir=config.download_dir, before_weights=check)
    if stored_quantization:
        _check_quantized(config, stored_quantization, checkpoint)
        logger.warning("--quantization %s has no effect: a checkpoint names its own method", stored_quantization)
    return checkpoint


def generates(config: EngineConfig, checkpoint: Checkpoint) -> bool:
    """False if the worker only embeds or scores."""
    return not (config.is_embedding or checkpoint.pooling_model)


def load_tokenizer(config: EngineConfig, model_path: Path) -> Tokenizer:
    path = find_tokenizer(config.tokenizer_path, config.download_dir) if config.tokenizer_path else model_path
    return Tokenizer(path, read_template(config.chat_template) if config.chat_template else None)


def _check_quantized(config: EngineConfig, method: str, checkpoint: Checkpoint) -> None:
    if checkpoint.method is None and checkpoint.path.is_dir():
        raise SetupError(
            f"--quantization {method} is not supported at load, and {config.model_path} is not quantized; "
            "pass --quantization int8 or int4, or serve a checkpoint that is"
        )


def _check_before_download(
    config: EngineConfig,
    stored_quantization: str | None,
    is_served_here: bool,
    folder: Path,
    files: list[str],
    size_bytes: int,
) -> None:
    """The bounds are low, so that no model which would fit is refused. Sizing has the last word."""
    needed_bytes = _LOADED_SHARE_OF_FILES * size_bytes
    if files[0].endswith(".safetensors"):  # a GGUF file holds its own config and tokenizer
        ChatTemplate(load_tokenizer(config, folder))
        shapes = open_checkpoint(str(folder), "dummy", context_tokens=config.context_length)
        if stored_quantization:
            _check_quantized(config, stored_quantization, shapes)
        if shapes.method is None:
            needed_bytes = _SHARE_BY_QUANTIZATION[config.quantization] * shapes.weight_bytes
    if is_served_here and needed_bytes > (memory_bytes := config.nnodes * _memory_bytes(config)):
        raise SetupError(
            f"{config.model_path} needs over {needed_bytes / 1e9:.1f} GB of memory and {memory_bytes / 1e9:.1f} GB is "
            "available, so it was not downloaded; choose a smaller model or one with fewer bits, such as a Q4_K_M GGUF"
        )
    free_bytes = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    fetched_bytes = sum(path.stat().st_size for path in folder.parents[1].glob("blobs/*.incomplete"))
    if size_bytes - fetched_bytes > free_bytes:
        raise SetupError(
            f"{config.model_path} needs {size_bytes / 1e9:.1f} GB of disk and {folder.parents[2]} has "
            f"{free_bytes / 1e9:.1f} GB free; make room, or pass another --download-dir"
        )


def _memory_bytes(config: EngineConfig) -> int:
    """Of the GPUs that the ranks will take, or else of the host."""
    gpu_support = gpu_support_for(config)
    if resolve(config, "bfloat16", gpu_support, is_quiet=True).device == "cpu":
        return machine.available_memory_bytes()
    return sum(gpu.total_bytes for gpu in gpu_support.gpus[config.base_gpu_id :][: config.rank_count])
