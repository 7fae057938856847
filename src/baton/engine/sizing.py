"""Turn the options that the user left open into sizes that suit the model and the machine."""

from dataclasses import dataclass

from baton import machine
from baton.backends.memory import can_share_huge_pages
from baton.config import EngineConfig
from baton.errors import SetupError
from baton.layout import PageLayout
from baton.models.checkpoint import Checkpoint

_PROCESS_BYTES = 200 * 10**6  # Python, the tokenizer and a step's activations
# The prefix cache fills the pool in time, and the machine has other work. One whole context may take more.
_POOL_SHARE, _MOST_POOL_SHARE = 0.3, 0.8
_INT8_SHARE = 34 / 64  # of 16-bit weights: 32 bytes and a scale for 64
_MAX_RUNNING_REQUESTS = 256
# Long enough to run at full speed, and no longer: streams pause for the length of a chunk.
_CHUNK_TOKENS_PER_THREAD, _LEAST_CHUNK_TOKENS, _MOST_CHUNK_TOKENS = 96, 192, 2048


@dataclass(frozen=True)
class Sizes:
    layout: PageLayout
    threads: int
    context_length: int
    page_count: int
    max_running_requests: int
    chunk_tokens: int

    @property
    def pool_tokens(self) -> int:
        return self.page_count * self.layout.page_size


def work_out_sizes(
    config: EngineConfig, checkpoint: Checkpoint, workers: int = 1, *, memory_is_allotted: bool = False
) -> Sizes:
    """The sizes for each of `workers` that start together. Their own look at memory would count siblings twice."""
    context_length = config.context_length or checkpoint.context_length
    if context_length > checkpoint.context_length:
        raise SetupError(
            f"--context-length {context_length} is beyond the {checkpoint.context_length} tokens "
            "that the model was made for; pass that or less"
        )
    if config.chunked_prefill_size == 0:
        raise SetupError("--chunked-prefill-size 0 would compute nothing; pass a positive size, or -1")
    layout = PageLayout(checkpoint.layer_states, config.page_size, config.kv_cache_dtype)
    # Native workers lend each other their cores, so each has threads for all of them.
    threads = config.threads or max(machine.usable_cores() // (1 if config.backend == "cpu" else workers), 1)
    if memory_is_allotted and config.max_total_tokens:
        page_count = config.max_total_tokens // layout.page_size
    else:
        page_count = _page_count(config, checkpoint, layout, context_length, workers)
    chunk_tokens = config.chunked_prefill_size or min(
        max(_CHUNK_TOKENS_PER_THREAD * threads, _LEAST_CHUNK_TOKENS), _MOST_CHUNK_TOKENS
    )
    return Sizes(
        layout=layout,
        threads=threads,
        context_length=context_length,
        page_count=page_count,
        max_running_requests=config.max_running_requests or min(_MAX_RUNNING_REQUESTS, page_count),
        chunk_tokens=min(context_length if chunk_tokens == -1 else chunk_tokens, page_count * config.page_size),
    )


def _weight_bytes(config: EngineConfig, checkpoint: Checkpoint, workers: int) -> int:
    if config.backend == "torch":
        return 2 * workers * checkpoint.weight_bytes  # it keeps float32
    copies = 1 if can_share_huge_pages() else workers
    return int(copies * checkpoint.weight_bytes * (_INT8_SHARE if config.quantization else 1))


def _page_count(
    config: EngineConfig, checkpoint: Checkpoint, layout: PageLayout, context_length: int, workers: int
) -> int:
    available_bytes = machine.available_memory_bytes()
    needed_bytes = _weight_bytes(config, checkpoint, workers) + workers * _PROCESS_BYTES
    spare_pages = (available_bytes - needed_bytes) // workers // layout.page_stride_bytes
    if spare_pages < 1:
        raise SetupError(
            f"the model needs {needed_bytes / 1e9:.1f} GB of memory and {available_bytes / 1e9:.1f} GB is "
            f"available; choose a smaller model{', run fewer workers' * (workers > 1)} or free some memory"
        )
    if config.max_total_tokens is None:
        context_pages = -(-context_length // layout.page_size)
        wanted_pages = max(_POOL_SHARE * spare_pages, min(context_pages, _MOST_POOL_SHARE * spare_pages), 1)
        return min(int(wanted_pages), context_pages * (config.max_running_requests or _MAX_RUNNING_REQUESTS))
    page_count = config.max_total_tokens // layout.page_size
    if page_count == 0:
        raise SetupError(
            f"--max-total-tokens {config.max_total_tokens} is less than one page; pass at least {layout.page_size}"
        )
    if page_count > spare_pages:
        raise SetupError(
            f"--max-total-tokens {config.max_total_tokens} needs {page_count * layout.page_stride_bytes / 1e9:.1f} "
            f"GB of memory, more than is available; pass at most {spare_pages * layout.page_size}"
        )
    return page_count
