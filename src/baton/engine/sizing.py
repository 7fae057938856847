"""Turn the options that the user left open into sizes that suit the model and the machine."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from baton import machine
from baton.backends.memory import can_share_huge_pages
from baton.backends.survey import weights_of
from baton.config import EngineConfig, flag_name
from baton.core.tails import TailShape
from baton.engine.parallelism import work_out_parallelism
from baton.engine.tier_settings import check_tiers, host_tier_bytes
from baton.errors import SetupError
from baton.layout import PageLayout, PoolLayout, RecurrentState, reach_tokens
from baton.layout.parallel import Parallelism, Shard
from baton.models.checkpoint import Checkpoint, loaded_bytes

_PROCESS_BYTES = 200 * 10**6  # Python, the tokenizer and a step's activations
# The prefix cache fills the pool in time, and the machine has other work. One whole context may take more.
_POOL_SHARE, _MOST_POOL_SHARE = 0.3, 0.8
_INT8_SHARE = 34 / 64  # of 16-bit weights: 32 bytes and a scale for 64
_MAX_RUNNING_REQUESTS = 256
# Long enough to run at full speed, and no longer: streams pause for the length of a chunk.
_CHUNK_TOKENS_PER_THREAD, _LEAST_CHUNK_TOKENS, _MOST_CHUNK_TOKENS = 96, 192, 2048
_ROWS_PER_EXPERT = 32  # with fewer, a prompt waits for memory as an answer does
_WINDOW_PAGES_PER_PAGE, _LEAST_WINDOWS, _FIRST_CONTEXT_WEIGHT = 0.5, 4, 0.25
_RECURRENT_BYTES_PER_PAGE_BYTE, _LEAST_RECURRENT_STATES = 0.9, 8
_EMPTY_PAGES_PER_TAIL_PAGE = 4


@dataclass(frozen=True)
class Sizes:
    parallelism: Parallelism
    pool: PoolLayout  # of a replica, as if it had one rank
    tail_shape: TailShape | None
    pool_tokens: int  # what --max-total-tokens is, or would be
    threads: int
    context_length: int
    max_running_requests: int
    chunk_tokens: int

    @property
    def layout(self) -> PageLayout:
        return self.pool.pages

    @property
    def max_rows(self) -> int:
        return self.chunk_tokens + self.max_running_requests

    @property
    def sequence_tokens(self) -> int:
        """The most tokens of one sequence that the pool can compute."""
        pool, tail = self.pool, self.tail_shape
        tokens = pool.page_count * self.layout.page_size
        if tail and tail.most_pages(tokens, self.chunk_tokens) > pool.tail_count:
            return pool.tail_count * self.layout.page_size
        return tokens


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
    page_size, layout = config.page_size, page_layout(config, checkpoint)
    check_tiers(config)
    parallelism = work_out_parallelism(config, checkpoint)
    local_shards = parallelism.shards()[: parallelism.rank_count // config.nnodes]
    tail_shape = _tail_shape(config, layout)
    processes = workers * len(local_shards)
    # Native workers lend each other their cores, so each has threads for all of them.
    threads = config.threads or max(machine.usable_cores() // (1 if config.backend == "cpu" else processes), 1)
    least_chunk_tokens = max(_LEAST_CHUNK_TOKENS, _ROWS_PER_EXPERT * checkpoint.model.experts_per_choice)
    chunk_tokens = config.chunked_prefill_size or min(
        max(_CHUNK_TOKENS_PER_THREAD * threads, least_chunk_tokens), _MOST_CHUNK_TOKENS
    )
    chunk_tokens = context_length if chunk_tokens == -1 else chunk_tokens
    pool_of = partial(_pool_of, config, layout, tail_shape, context_length, chunk_tokens)
    if memory_is_allotted and config.max_total_tokens:
        page_count = config.max_total_tokens // page_size
    else:
        sequence_pages = -(-context_length // page_size)
        if tail_shape and not layout.page_bytes:
            sequence_pages = tail_shape.most_pages(context_length, chunk_tokens)
        page_count = _page_count(config, checkpoint, pool_of, context_length, sequence_pages, workers, local_shards)
    pool = pool_of(page_count)
    if (
        tail_shape
        and not tail_shape.is_recurrent
        and (room_tokens := tail_shape.longest_step(pool.tail_count)) >= page_size
    ):
        chunk_tokens = min(chunk_tokens, room_tokens)  # so that the window can slide within the pool
    return Sizes(
        parallelism=parallelism,
        pool=pool,
        tail_shape=tail_shape,
        pool_tokens=page_count * page_size,
        threads=threads,
        context_length=context_length,
        max_running_requests=config.max_running_requests or min(_MAX_RUNNING_REQUESTS, page_count),
        chunk_tokens=min(chunk_tokens, page_count * page_size),
    )


def page_layout(config: EngineConfig, checkpoint: Checkpoint) -> PageLayout:
    recurrent_dtype = config.mamba_ssm_dtype or "float32"
    return PageLayout(checkpoint.layer_states, config.page_size, config.kv_cache_dtype, recurrent_dtype)


def _tail_shape(config: EngineConfig, layout: PageLayout) -> TailShape | None:
    reaches = [reach for state in layout.layers if (reach := reach_tokens(state)) is not None]
    recurrent_layers = sum(isinstance(state, RecurrentState) for state in layout.layers)
    for field, applies, layers in (
        ("mamba_ssm_dtype", recurrent_layers, "recurrent layers"),
        ("max_mamba_cache_size", recurrent_layers, "recurrent layers"),
        ("swa_full_tokens_ratio", recurrent_layers < len(reaches) < len(layout.layers), "windowed and full layers"),
    ):
        if getattr(config, field) is not None and not applies:
            raise SetupError(f"{flag_name(field)} does nothing for this model; it is for those with {layers}")
    return TailShape(layout.page_size, max(reaches), recurrent_layers == len(reaches)) if reaches else None


def _pool_of(
    config: EngineConfig, layout: PageLayout, tail: TailShape | None, context_length: int, chunk_tokens: int, pages: int
) -> PoolLayout:
    """The pool that `--max-total-tokens` of this many pages stands for."""
    if tail is None:
        return PoolLayout(layout, pages)
    # Where memory is short, room for one whole context comes before room for many requests.
    context_pages = context_length // layout.page_size
    ample_pages = pages - min(pages, context_pages) * (1 - _FIRST_CONTEXT_WEIGHT)
    if tail.is_recurrent:
        even_share = int(_RECURRENT_BYTES_PER_PAGE_BYTE * ample_pages * layout.page_bytes / layout.tail_bytes)
        wanted = config.max_mamba_cache_size or max(even_share, _LEAST_RECURRENT_STATES)
    elif layout.page_bytes:
        ratio, one_window = config.swa_full_tokens_ratio, tail.most_pages(context_length, chunk_tokens)
        share = ratio * pages if ratio else max(_WINDOW_PAGES_PER_PAGE * ample_pages, _LEAST_WINDOWS * one_window)
        wanted = max(int(share), one_window)
    else:  # every layer has a window, so pages are empty, and only stand for their tokens in the prefix tree
        return PoolLayout(layout, _EMPTY_PAGES_PER_TAIL_PAGE * pages + context_pages + 1, pages)
    return PoolLayout(layout, pages, min(wanted, pages))


def _weight_bytes(config: EngineConfig, checkpoint: Checkpoint, workers: int, shards: list[Shard]) -> int:
    """For these shards of each worker. Whole copies are shared on the cpu backend, where the host allows."""
    sizes = shards[0].sizes
    shard_bytes = (
        checkpoint.weight_bytes if sizes.rank_count == 1 else loaded_bytes(weights_of(checkpoint.model.part(shards[0])))
    )
    if config.backend == "torch":
        return 2 * workers * len(shards) * shard_bytes  # it keeps float32
    is_one_copy = can_share_huge_pages() and sizes.rank_count == 1
    return int(
        (1 if is_one_copy else workers * len(shards)) * shard_bytes * (_INT8_SHARE if config.quantization else 1)
    )


def _page_count(
    config: EngineConfig,
    checkpoint: Checkpoint,
    pool_of: Callable[[int], PoolLayout],
    context_length: int,
    sequence_pages: int,
    workers: int,
    shards: list[Shard],
) -> int:
    """What this host has room for. Any other nodes are taken to be like it."""
    available_bytes, page_size = machine.available_memory_bytes(), config.page_size
    needed_bytes = _weight_bytes(config, checkpoint, workers, shards) + workers * len(shards) * _PROCESS_BYTES
    needed_bytes += workers * host_tier_bytes(config, 0, 1 / config.nnodes)
    spare_bytes = (available_bytes - needed_bytes) // workers
    layouts = [shard.layout(pool_of(1).pages) for shard in shards]

    def bytes_for(pages: int) -> int:
        pool = pool_of(pages)
        pool_bytes = sum(replace(pool, pages=layout).size_bytes for layout in layouts)
        return pool_bytes + (0 if config.hicache_size else host_tier_bytes(config, pool_bytes, 1))

    def pages_within(size_bytes: float) -> int:
        return bisect_right(range(1, 2**31), size_bytes, key=bytes_for)

    if not pages_within(spare_bytes):
        raise SetupError(
            f"the model needs {needed_bytes / 1e9:.1f} GB of memory and {available_bytes / 1e9:.1f} GB is "
            f"available; choose a smaller model{', run fewer workers' * (workers > 1)}"
            f"{', a smaller --hicache-size' * bool(config.hicache_size)} or free some memory"
        )
    if config.max_total_tokens is None:
        context_pages = -(-context_length // page_size)
        for_one_context = min(sequence_pages, pages_within(_MOST_POOL_SHARE * spare_bytes))
        wanted_pages = max(pages_within(_POOL_SHARE * spare_bytes), for_one_context, 1)
        # Tail pages are a share of the pool, which for so few requests would be too small a number.
        requests = config.max_running_requests if not pool_of(1).tail_count else None
        return min(wanted_pages, context_pages * (requests or _MAX_RUNNING_REQUESTS))
    page_count = config.max_total_tokens // page_size
    if page_count == 0:
        raise SetupError(
            f"--max-total-tokens {config.max_total_tokens} is less than one page; pass at least {page_size}"
        )
    if page_count > pages_within(spare_bytes):
        raise SetupError(
            f"--max-total-tokens {config.max_total_tokens} needs {bytes_for(page_count) / 1e9:.1f} "
            f"GB of memory, more than is available; pass at most {pages_within(spare_bytes) * page_size}"
        )
    return page_count
